"""Estimates the times of the dense, the bitmap and the compress form, and chooses among them."""

import math
from collections.abc import Iterable
from dataclasses import dataclass

import networkx
import torch
from torch import fx

from nzpass import ops
from nzpass._torch.nodes import in_backward
from nzpass.graph.expressions import Expression
from nzpass.graph.sizes import is_contiguous, value
from nzpass.kernels.interface import Costs
from nzpass.passes import saved_tensors
from nzpass.passes.costs import DENSITIES, nbytes, no_slower, numel, work
from nzpass.rows.masked import Masked

aten = torch.ops.aten


@dataclass
class Estimates:
    """Nanoseconds at each of DENSITIES. There is no bitmap where it cannot do the work."""

    compress: list[float]
    dense: list[float]
    bitmap: list[float] | None

    def best(self, must_remove: bool) -> str:
        rewrites = {"dense": self.dense} | ({"bitmap": self.bitmap} if self.bitmap else {})
        safe = [
            name
            for name, times in rewrites.items()
            if must_remove or no_slower(times, self.compress)
        ]
        return min(safe, key=lambda name: math.prod(rewrites[name]), default="compress")

    def __str__(self) -> str:
        named = {"dense": self.dense, "bitmap": self.bitmap, "compress": self.compress}
        parts = (
            f"{name} {'/'.join(f'{t / 1000:.0f}' for t in times)}"
            for name, times in named.items()
            if times
        )
        densities = "/".join(f"{density:.0%}" for density in DENSITIES)
        return f"estimated µs at {densities} selected: {', '.join(parts)}"


def _kept_for_backward(draft: Masked) -> set[fx.Node]:
    """The inputs that have to be copied whole, where compress would save their selected rows."""
    if not any(map(in_backward, draft.region.tensors)):
        return set()
    rows = [node for node in draft.region.tensors if draft.dims(node)]
    flow = networkx.DiGraph((node, source) for node in rows for source in node.all_input_nodes)
    later = [node for node in flow if in_backward(node) and node.target is not aten.sym_size.int]
    read = {node for layer in networkx.bfs_layers(flow, later) for node in layer}
    sources = (node.all_input_nodes[1] for node in read if node.target is ops.COMPRESS)
    return set(filter(saved_tensors.needs_copy, sources))


def estimate(
    draft: Masked, formulas: list[Expression] | None, direct: bool, fused: bool, ns: Costs
) -> Estimates:
    """`direct` says that the dense form needs no scan, and `fused` that it is a kernel of ours."""
    length, tested, added = numel(draft.mask), draft.predicate.operands, draft.added()
    sources = dict(draft.sources.values())
    results = [exit.result for exit in draft.exits]
    writes = [exit.result for exit in draft.exits if exit.base is not None]
    # The draft's own selects of the padding are not work that compress would do.
    own = {new for new in draft.new.values() if isinstance(new, fx.Node)}
    computing = sum(work(ns, node) for node in own.union(results).intersection(added))

    def moving(nodes: Iterable[fx.Node], density: float, pack: float) -> float:
        """To move the selected rows of some tensors, by vectors or one by one."""
        costs = ((nbytes([n]) * ns.byte, numel(n) * pack) for n in nodes)
        return sum(
            min(read + packed, density * (length * ns.gather + read)) for read, packed in costs
        )

    common = ns.graph + nbytes(writes) * ns.byte
    copies = 2 * nbytes(_kept_for_backward(draft)) * ns.byte
    scan = common + ns.scan + nbytes(tested) * ns.byte + length * ns.cheap
    moved = [*sources, *writes]
    calls = (len(moved) + len(results)) * ns.call + ns.read
    compress = [
        scan + calls + moving(moved, d, ns.pack) + d * (computing + 2 * nbytes(moved) * ns.byte)
        for d in DENSITIES
    ]

    dense = common + nbytes(tested) * ns.byte if direct else scan + ns.call + 2 * length * ns.byte
    unread = [source for source in sources if not (direct and source in tested)]
    passes = max(len(results) + draft.other_exits, 1)
    dense += (
        ns.call + copies + nbytes(unread) * ns.byte * passes + nbytes(writes) * ns.byte + computing
    )
    dense += 0 if fused else sum(numel(n) * ns.select for n in added if n.target is aten.where.self)
    dense += sum(
        numel(s) * ns.indirect for s, n in sources.items() if n != 1 and not is_contiguous(value(s))
    )
    if formulas is None:
        return Estimates(compress, [dense] * len(DENSITIES), None)

    read = [*(o for formula in formulas for o in formula.operands if numel(o) >= length), *writes]
    again = sum(work(ns, node) for node in (*results, *(n for f in formulas for n in f.absorbed)))
    unpacked = again + nbytes(read) * ns.byte if all(numel(n) == length for n in read) else math.inf
    bitmap = [
        scan
        + copies
        + len(formulas) * ns.call
        + min(moving(read, d, ns.pack) + d * again, unpacked)
        for d in DENSITIES
    ]
    return Estimates(compress, [dense] * len(DENSITIES), bitmap)
