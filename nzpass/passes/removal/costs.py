"""The cost model that chooses among dense, bitmap and compress.

It estimates each one's nanoseconds from the back end's tuning table. The density is not known, so
a rewrite has to be no slower than compress at every one of DENSITIES.
"""

import math
from collections.abc import Iterable
from dataclasses import dataclass

import networkx
import torch
from torch import fx

from nzpass import ops
from nzpass._torch.fakes import tree_leaves
from nzpass._torch.nodes import in_backward, label
from nzpass._torch.symbols import typical_size
from nzpass.graph.expressions import Expression
from nzpass.graph.sizes import is_contiguous, value
from nzpass.graph.values import is_view
from nzpass.kernels.interface import Costs
from nzpass.passes import saved_tensors
from nzpass.rows.masked import Masked
from nzpass.rows.table import Kind, is_pointwise, kind_of

aten = torch.ops.aten

DENSITIES = (0.01, 0.5, 0.9)

SLACK = 1.05  # how much slower than compress a rewrite may seem
UNKNOWN_SIZE = 2**16

_COSTLY = ("exp", "log", "pow", "sin", "cos", "tan", "erf", "sigmoid", "gamma", "remainder", "fmod")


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
            if must_remove or all(a <= SLACK * b for a, b in zip(times, self.compress, strict=True))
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


def _numel(node: fx.Node) -> int:
    sizes = (size for size in getattr(tree_leaves(value(node))[0], "shape", ()))
    return math.prod(UNKNOWN_SIZE if (n := typical_size(size)) is None else n for size in sizes)


def _bytes(nodes: Iterable[fx.Node]) -> float:
    return sum(
        _numel(n) * value(n).dtype.itemsize for n in nodes if isinstance(value(n), torch.Tensor)
    )


def _work(ns: Costs, node: fx.Node) -> float:
    """To compute a node over all the rows."""
    name, inputs = label(node), node.all_input_nodes
    if is_view(node) or not name or name in ("full", "clone", "_unpack", "convert_element_type"):
        return 0
    if kind_of(node) is Kind.PRODUCT:
        convolves = name.startswith("convolution")
        depth = _numel(inputs[1]) if convolves else value(inputs[-2:][0]).shape[-1]
        return _numel(node) * (typical_size(depth) or UNKNOWN_SIZE) * ns.multiply_add
    size = max(map(_numel, (node, *inputs)))
    if is_pointwise(node):
        square = name == "pow" and node.args[1] in (1, 2)
        costly = any(part in name for part in _COSTLY) and not square and "logical" not in name
        return size * (
            ns.costly if costly else ns.cheap * (4 if name in ("div", "sqrt", "rsqrt") else 1)
        )
    return size * (ns.cheap if name in ("sum", "amax", "amin", "_largest") else ns.indirect)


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
    length, tested, added = _numel(draft.mask), draft.predicate.operands, draft.added()
    sources = dict(draft.sources.values())
    results = [exit.result for exit in draft.exits]
    writes = [exit.result for exit in draft.exits if exit.base is not None]
    # The draft's own selects of the padding are not work that compress would do.
    own = {new for new in draft.new.values() if isinstance(new, fx.Node)}
    work = sum(_work(ns, node) for node in own.union(results).intersection(added))

    def moving(nodes: Iterable[fx.Node], density: float, pack: float) -> float:
        """To move the selected rows of some tensors, by vectors or one by one."""
        costs = ((_bytes([n]) * ns.byte, _numel(n) * pack) for n in nodes)
        return sum(
            min(read + packed, density * (length * ns.gather + read)) for read, packed in costs
        )

    common = ns.graph + _bytes(writes) * ns.byte
    copies = 2 * _bytes(_kept_for_backward(draft)) * ns.byte
    scan = common + ns.scan + _bytes(tested) * ns.byte + length * ns.cheap
    moved = [*sources, *writes]
    calls = (len(moved) + len(results)) * ns.call + ns.read
    compress = [
        scan + calls + moving(moved, d, ns.pack) + d * (work + 2 * _bytes(moved) * ns.byte)
        for d in DENSITIES
    ]

    dense = common + _bytes(tested) * ns.byte if direct else scan + ns.call + 2 * length * ns.byte
    unread = [source for source in sources if not (direct and source in tested)]
    passes = max(len(results) + draft.other_exits, 1)
    dense += ns.call + copies + _bytes(unread) * ns.byte * passes + _bytes(writes) * ns.byte + work
    dense += (
        0 if fused else sum(_numel(n) * ns.select for n in added if n.target is aten.where.self)
    )
    dense += sum(
        _numel(s) * ns.indirect
        for s, n in sources.items()
        if n != 1 and not is_contiguous(value(s))
    )
    if formulas is None:
        return Estimates(compress, [dense] * len(DENSITIES), None)

    read = [*(o for formula in formulas for o in formula.operands if _numel(o) >= length), *writes]
    again = sum(_work(ns, node) for node in (*results, *(n for f in formulas for n in f.absorbed)))
    unpacked = (
        again + _bytes(read) * ns.byte if all(_numel(n) == length for n in read) else math.inf
    )
    bitmap = [
        scan
        + copies
        + len(formulas) * ns.call
        + min(moving(read, d, ns.pack) + d * again, unpacked)
        for d in DENSITIES
    ]
    return Estimates(compress, [dense] * len(DENSITIES), bitmap)
