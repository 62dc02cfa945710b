"""Adds nodes to a graph, with their fake values and the user's line."""

from __future__ import annotations

from collections.abc import Iterable, Sequence
from typing import Any

import torch
from torch import fx

from nzpass import ops
from nzpass._torch.graphs import (
    bind_symbol,
    bound_symbols,
    expression,
    fake_call,
    may_mutate,
    read_scalar,
)
from nzpass.analysis.sizes import Size, find_size, memory_order, same_shape, value
from nzpass.ops.move import packed_shape

aten = torch.ops.aten

_PROVENANCE = (
    *("stack_trace", "nn_module_stack", "source_fn_stack", "torch_fn"),
    *("custom", "seq_nr", "partitioner_tag"),
)
# Activation checkpointing may recompute a gather, but a selection is small and is saved.
_CHECKPOINTING = ("recompute", "ac_graph_id")


class Builder:
    """Inserts nodes that stand for `origin`, before it unless another place is given."""

    def __init__(self, origin: fx.Node, before: fx.Node | None = None) -> None:
        self.origin, self.before = origin, before or origin

    def call(self, op: Any, *args: Any, **kwargs: Any) -> fx.Node:
        """A call of `op`. A SymInt argument is taken from a node that already has it."""
        args = fx.node.map_aggregate(args, self.size)
        return self._insert(op, args, kwargs, fake_call(op, *fx.map_arg(args, value), **kwargs))

    def _insert(self, op: Any, args: Any, kwargs: Any, fake: Any) -> fx.Node:
        with self.origin.graph.inserting_before(self.before):
            node = self.origin.graph.call_function(op, args, kwargs)
        saved = op in (ops.SCAN, ops.FUSED_SCAN, aten.select.int, read_scalar)
        keys = _PROVENANCE if saved else (*_PROVENANCE, *_CHECKPOINTING)
        node.meta = {key: self.origin.meta[key] for key in keys if key in self.origin.meta}
        node.meta["val"] = fake
        return node

    def size(self, size: Any) -> Any:
        if not isinstance(size, torch.SymInt):
            return size
        if expression(size).is_number:
            return int(expression(size))
        found = find_size(size, self.before)
        assert found is not None, f"no node before {self.before} has the size {size}"
        node, dim = found
        return node if dim is None else self.call(aten.sym_size.int, node, dim)

    def replace(self, new: fx.Node) -> None:
        self.origin.replace_all_uses_with(new)
        self.origin.graph.erase_node(self.origin)

    def count(self, selection: fx.Node, size: Size) -> Any:
        """The count of `selection`. If the origin defined `size`, the new node does instead."""
        if not (symbols := bound_symbols(self.origin)):
            return self.size(size)
        total = self.call(aten.select.int, selection, 0, -1)
        count = self._insert(read_scalar, (total,), {}, size)
        bind_symbol(count, *symbols)
        return count

    def permute(self, node: fx.Node, order: Sequence[int]) -> fx.Node:
        unchanged = list(order) == sorted(order)
        return node if unchanged else self.call(aten.permute.default, node, list(order))

    def broadcast(self, node: Any, shape: Iterable[Size]) -> fx.Node:
        shape = list(shape)
        unchanged = same_shape(value(node).shape, shape)
        return node if unchanged else self.call(aten.expand.default, node, shape)

    def columns(self, coordinates: fx.Node) -> list[fx.Node]:
        rank = value(coordinates).shape[1]
        return [self.call(aten.select.int, coordinates, 1, d) for d in range(rank)]

    def real(self, node: fx.Node) -> fx.Node:
        """Inductor has no complex numbers, so kernels see them as a last dimension of two."""
        if not value(node).is_complex():
            return node
        if value(node).is_conj():
            node = self.call(aten.resolve_conj.default, node)
        return self.call(aten.view_as_real.default, node)

    def like(self, node: fx.Node, original: fx.Node) -> fx.Node:
        """Undoes `real(original)` on a tensor made from it."""
        is_complex = value(original).is_complex()
        return self.call(aten.view_as_complex.default, node) if is_complex else node

    def scan(self, mask: fx.Node) -> fx.Node:
        if value(mask).is_complex():
            parts = self.real(mask)
            real, imaginary = (self.call(aten.select.int, parts, -1, i) for i in (0, 1))
            mask = self.call(aten.logical_or.default, real, imaginary)
        return self.call(ops.SCAN, mask)

    def compress(
        self,
        selection: fx.Node,
        source: fx.Node,
        dim: int,
        ndim: int,
        count: Any,
        strides: Sequence[Size],
    ) -> fx.Node:
        """The selected part of `source`, with its dimensions in memory as `strides` orders them."""
        order = memory_order(strides)
        source_dims = packed_shape([[d] for d in range(value(source).dim())], dim, ndim, None)
        source_dims[dim] = list(range(dim, dim + ndim))
        permuted = self.permute(source, [d for place in order for d in source_dims[place]])
        packed = self.call(
            ops.COMPRESS, selection, self.real(permuted), order.index(dim), ndim, count
        )
        return self.permute(self.like(packed, source), [order.index(d) for d in range(len(order))])

    def expand(
        self,
        selection: fx.Node,
        values: fx.Node,
        base: fx.Node,
        dim: int,
        ndim: int,
        accumulate: bool,
    ) -> fx.Node:
        """`base` with `values` written, or added, to its selected part."""
        if accumulate and not _is_zeros(base):
            count = self.size(value(values).shape[dim])
            old = self.compress(selection, base, dim, ndim, count, [0] * value(values).dim())
            values = self.call(aten.add.Tensor, old, values)
        result = self.call(ops.EXPAND, selection, self.real(values), self.real(base), dim, ndim)
        return self.like(result, base)


def _is_zeros(node: fx.Node) -> bool:
    # Any other kind of user might have changed the tensor.
    unchanged = all(user.target is aten.index_put.default for user in node.users)
    return node.target is aten.full.default and bool(node.args[1] == 0) and unchanged


def accumulates(index_put: fx.Node) -> bool:
    return bool(
        index_put.args[3] if len(index_put.args) > 3 else index_put.kwargs.get("accumulate")
    )


def erase_unused(nodes: Iterable[fx.Node]) -> None:
    """Erases those of `nodes` that nothing uses, and what only they used."""
    pending = set(nodes)
    while pending:
        node = max(pending)
        pending.remove(node)
        if not (node.users or node.is_impure() or may_mutate(node) or bound_symbols(node)):
            pending.update(node.all_input_nodes)
            node.graph.erase_node(node)
