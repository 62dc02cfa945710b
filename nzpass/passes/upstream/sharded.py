"""Moves a selection on DTensors. The layout passes then keep its rows ragged."""

import operator
from collections.abc import Sequence
from typing import Any

import torch
from torch import Tensor, fx

from nzpass._torch.dtensors import is_dtensor, is_regular, is_supported
from nzpass._torch.fakes import fake_call, tree_leaves
from nzpass._torch.symbols import bind_size, bound_symbols, expression, is_sized, new_size
from nzpass.distributed import moves
from nzpass.distributed.description import replicated_result
from nzpass.distributed.shards import layout_of
from nzpass.graph.builder import Builder
from nzpass.graph.notes import fake_of, notes, tensors_of
from nzpass.graph.sizes import Size, value
from nzpass.passes.upstream import emission
from nzpass.passes.upstream.analysis import Upstream, readers
from nzpass.passes.upstream.uses import Broadcast, Gather
from nzpass.rows.places import Place, joined
from nzpass.sites.dtensor_dispatch import SHARDED, on_replicas

aten = torch.ops.aten
_OF_A_RESULT = aten.sym_size.int, operator.getitem


def obstacle(upstream: Upstream) -> str:
    """Why the moved selection would send rows or weights, or could not be traced."""
    use, calls = upstream.uses[0], upstream.moves
    own = joined([digit for place in use.demand.places for digit in place])
    tensors = tensors_of(*(n for call in (*calls, use.node) for n in (call, *call.all_input_nodes)))
    if not all(is_dtensor(t) and is_supported(t) and is_regular(t) for t in tensors):
        return "some of its tensors are not DTensors in a layout that nzpass knows"
    if isinstance(use, (Gather, Broadcast)) or any(map(is_sized, tensors_of(*calls))):
        return "on DTensors only a mask of whole rows moves"
    for call, move in calls.items():
        if any(user not in readers(call) for user in call.users):
            return "the program reads the sizes of a DTensor that would not be built"
        if any(layout.flow.indices for layout, _ in move.layouts.values()):
            return "its indices would have to be checked on every rank"
        for source, wanted in move.sources.items():
            if source in calls or not isinstance(fake := fake_of(source), Tensor):
                continue
            demand, layout = wanted and wanted[0], layout_of(fake)
            dims = demand.dims if demand else []
            if demand and joined([d for place in demand.places for d in place]) != own:
                return "a shift or a broadcast of sharded rows would send them"
            if layout.partial or any(a for d, a in enumerate(layout.dims) if d not in dims[:1]):
                return "a weight or a column is sharded"
    return ""


class _Builder(Builder):
    def call(self, op: Any, *args: Any, **kwargs: Any) -> fx.Node:
        """DTensor cannot trace many ops on a count, so those are traced on replicas."""
        fakes = tree_leaves(fx.map_arg(args, value))
        if any(is_dtensor(f) and is_sized(f) for f in fakes) and op not in _OF_A_RESULT:
            op = on_replicas(op, op.__name__.partition(".")[0])
        return super().call(op, *args, **kwargs)


class Emitter(emission.Emitter):
    """`columns` holds the mask itself, since no rank has the coordinates of the others' rows."""

    builder = _Builder

    def select(self, mask: fx.Node, count: Size = None) -> None:
        if not self.columns:
            self._defined = bound_symbols(self.use.node)[:1] if count is not None else []
            if count is None:
                self._defined = [expression(count := new_size(mask))]
            self.columns, self.count = [mask], count

    def take(self, source: fx.Node, dim: int, places: list[Place]) -> fx.Node:
        (mask,), shape = self.columns, value(source).shape
        before, after = shape[:dim], shape[dim + len(places) :]
        source = self.build.reshape(source, [*before, *value(mask).shape, *after])
        local = fake_call(
            Tensor.new_empty, value(source)._local_tensor, [*before, self.count, *after]
        )
        local.requires_grad_(value(source).requires_grad and torch.is_grad_enabled())
        fake = fake_call(replicated_result, value(source), local)
        bindings = self._defined and bind_size(self._defined.pop(), dim, sharded=True)
        node = self.build.insert(
            SHARDED["getitem"], (source, (*[slice(None)] * dim, mask)), {}, fake
        )
        node.meta |= {"unbacked_bindings": bindings} if bindings else {}
        notes(node).site, notes(node).mask = True, mask
        return node

    def put(self, rows: fx.Node, shape: Sequence[Size]) -> fx.Node:
        (mask,), build = self.columns, self.build
        wide = build.reshape(mask, [*value(mask).shape, *[1] * (len(shape) - value(mask).dim())])
        zeros = build.call(
            aten.zeros_like.default,
            build.broadcast(wide, shape),
            dtype=value(rows).dtype,
            memory_format=torch.contiguous_format,
        )
        notes(build.insert(SHARDED["setitem"], (zeros, mask, rows), {}, None)).mask = mask
        return zeros

    def like(self, new: fx.Node, old: fx.Node) -> fx.Node:
        layout = layout_of(fake_of(old))
        if not is_sized(fake_of(old)):
            new = self.build.call(moves.arranged, new, layout.dims, layout.partial)
        new.meta["val"] = fake_of(old)
        return new
