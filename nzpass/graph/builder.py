"""Adds nodes to a graph, with their fake values and the user's line."""

import functools
import operator
from collections.abc import Iterable, Sequence
from typing import Any

import sympy
import torch
from torch import fx

from nzpass import ops
from nzpass._torch.fakes import fake_call, fake_mode_of
from nzpass._torch.inductor import force_stride_order
from nzpass._torch.nodes import (
    keep_out_of_backward,
    location,
    may_mutate,
    named_arguments,
    read_scalar,
)
from nzpass._torch.symbols import bind_symbol, bound_symbols, expression, new_size, symbols_of
from nzpass.graph.sizes import (
    Size,
    find_size,
    is_contiguous,
    memory_order,
    same_shape,
    same_size,
    value,
)
from nzpass.ops.checks import DEVICE_ASSERT
from nzpass.ops.move import packed_shape

aten = torch.ops.aten

_OPERATORS = {
    **{
        "Add": operator.add,
        "Mul": operator.mul,
        "Pow": operator.pow,
        "FloorDiv": operator.floordiv,
    },
    **{"Max": torch.sym_max, "Min": torch.sym_min},
}
_PROVENANCE = (
    *("stack_trace", "nn_module_stack", "source_fn_stack", "torch_fn"),
    *("custom", "seq_nr", "partitioner_tag"),
)
# Activation checkpointing may recompute a gather, but a selection is small and is saved.
_CHECKPOINTING = ("recompute", "ac_graph_id")


class Builder:
    """Inserts nodes that stand for `origin`, before it unless another place is given.

    Unless it `measures`, it computes every size from its symbols, and reads none off a tensor.
    """

    def __init__(
        self, origin: fx.Node, before: fx.Node | None = None, measures: bool = True
    ) -> None:
        self.origin, self.before, self.measures = origin, before or origin, measures

    def call(self, op: Any, *args: Any, **kwargs: Any) -> fx.Node:
        """A call of `op`. A SymInt argument is taken from a node that already has it."""
        args = fx.node.map_aggregate(args, self.size)
        with fake_mode_of(self.origin.graph):  # a factory has no argument to take it from
            fake = fake_call(op, *fx.map_arg(args, value), **fx.map_arg(kwargs, value))
        return self.insert(op, args, kwargs, fake)

    def insert(self, op: Any, args: Any, kwargs: Any, fake: Any) -> fx.Node:
        """A call whose fake result is given."""
        with self.origin.graph.inserting_before(self.before):
            node = self.origin.graph.call_function(op, args, kwargs)
        saved = op in (*ops.SCANS, ops.CHECK, aten.select.int, read_scalar)
        keys = _PROVENANCE if saved else (*_PROVENANCE, *_CHECKPOINTING)
        node.meta = {key: self.origin.meta[key] for key in keys if key in self.origin.meta}
        node.meta["val"] = fake
        return node

    def arguments(self) -> dict[str, Any]:
        """The origin's arguments, by name."""
        return named_arguments(self.origin.target, self.origin.args, self.origin.kwargs)

    def size(self, size: Any) -> Any:
        if not isinstance(size, torch.SymInt):
            return size
        return self.expression(expression(size))

    def expression(self, size: sympy.Expr) -> Any:
        """A size as a number, or as a node: one that has it already, or else its parts."""
        if size.is_number:
            return int(size)
        op = _OPERATORS.get(type(size).__name__)
        # A tensor of a data-dependent size should not have to be built only to be measured.
        parts = (
            op
            and (symbols_of(size) or not self.measures)
            and _is_plain(size)
            and all(find_size(s, self.before) for s in size.free_symbols)
        )
        if not parts and (found := find_size(size, self.before)):
            node, dim = found
            return node if dim is None else self.call(aten.sym_size.int, node, dim)
        assert op is not None, f"no node before {self.before} has the size {size}"
        return functools.reduce(functools.partial(self.call, op), map(self.expression, size.args))

    def replace(self, new: fx.Node | Sequence[fx.Node]) -> None:
        """Puts `new` in the origin's place; or several nodes in that of its several results."""
        if isinstance(new, fx.Node):
            self.origin.replace_all_uses_with(new)
        else:
            for item in list(self.origin.users):
                Builder(item).replace(new[item.args[1]])  # type: ignore[index]
        self.origin.graph.erase_node(self.origin)

    def replace_by_number(self, size: Any) -> None:
        """Puts a node or an integer in the place of an origin that is a size."""
        for user in list(self.origin.users):
            user.args, user.kwargs = fx.map_arg(
                (user.args, user.kwargs), lambda node: size if node is self.origin else node
            )
        self.origin.graph.erase_node(self.origin)

    def count(self, numbers: fx.Node, size: Size, place: int = -1) -> Any:
        """The count in a selection, or in other numbers. If the origin defined `size`, the new
        node does instead."""
        if not (symbols := bound_symbols(self.origin)):
            return self.size(size)
        return self._read(numbers, place, size, *symbols)

    def new_count(self, selection: fx.Node) -> fx.Node:
        """The count of a selection, which no symbol stands for yet."""
        size = new_size(selection)
        return self._read(selection, -1, size, expression(size))

    def _read(self, numbers: fx.Node, place: int, size: Size, symbol: Any) -> fx.Node:
        count = self.insert(read_scalar, (self.call(aten.select.int, numbers, 0, place),), {}, size)
        bind_symbol(count, symbol)
        return count

    def arithmetic(self, op: Any, *sizes: Any) -> Any:
        """An operator on sizes: a number if they all are, and otherwise a node."""
        sizes = tuple(map(self.size, sizes))
        return self.call(op, *sizes) if any(isinstance(s, fx.Node) for s in sizes) else op(*sizes)

    def product(self, sizes: Iterable[Any]) -> Any:
        factors = [size for size in sizes if not same_size(value(size), 1)] or [1]
        return self.size(
            functools.reduce(functools.partial(self.arithmetic, operator.mul), factors)
        )

    def check(
        self,
        numbers: fx.Node,
        place: int,
        least: Any,
        most: Any,
        cause: str,
        in_kernel: bool = False,
    ) -> fx.Node:
        """`numbers`, once the one at `place` is known to lie from `least` to `most`.

        `in_kernel` says that on a GPU, eager makes this check on the device.
        """
        cause += f" {DEVICE_ASSERT}" * (in_kernel and not value(numbers).is_cpu)
        message = f"{cause}\n\n{location(self.origin).quote()}"
        checked = self.call(ops.CHECK, numbers, place, least, most, message)
        keep_out_of_backward(checked)
        return checked

    def reshape(self, node: fx.Node, shape: Iterable[Any]) -> fx.Node:
        """A contiguous view, after a copy that Inductor drops where it is not needed."""
        shape = list(shape)
        if same_shape(value(node).shape, list(map(value, shape))):
            return node
        return self.call(aten.view.default, self.contiguous(node), shape)

    def flat(self, node: fx.Node) -> fx.Node:
        return self.reshape(node, [self.product(value(node).shape)])

    def contiguous(self, node: fx.Node) -> fx.Node:
        if is_contiguous(value(node)):
            return node
        return self.call(aten.clone.default, node, memory_format=torch.contiguous_format)

    def stored(self, node: fx.Node) -> fx.Node:
        """Has Inductor keep a vector in memory, by an op that an exported program may hold."""
        return self.call(force_stride_order, node, [1]) if value(node).dim() == 1 else node

    def stored_as_traced(self, node: fx.Node) -> fx.Node:
        """Has Inductor keep a tensor in memory, with its strides in their traced order."""
        return self.call(ops.STORED, node, memory_order(value(node).stride()))

    def cast(self, node: fx.Node, dtype: torch.dtype) -> fx.Node:
        unchanged = value(node).dtype == dtype
        return (
            node
            if unchanged
            else self.call(torch.ops.prims.convert_element_type.default, node, dtype)
        )

    def full(self, shape: Iterable[Any], number: Any, dtype: torch.dtype, like: fx.Node) -> fx.Node:
        return self.call(
            aten.full.default, list(shape), number, dtype=dtype, device=value(like).device
        )

    def numbers(self, count: Any, like: fx.Node) -> fx.Node:
        """0, 1, ... up to `count`."""
        settings = {"dtype": torch.int64, "device": value(like).device, "requires_grad": False}
        return self.call(torch.ops.prims.iota.default, count, start=0, step=1, **settings)

    def laid_out(self, node: fx.Node, strides: Sequence[Size]) -> fx.Node:
        """The values of `node`, with their dimensions in memory as `strides` orders them."""
        order = memory_order(strides)
        if order == memory_order(value(node).stride()):
            return node
        dense = self.contiguous(self.permute(node, order))
        return self.permute(dense, [order.index(d) for d in range(len(order))])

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

    def total(self, selection: fx.Node) -> fx.Node:
        """The count as a 0-d tensor of its own. Torch would see through a clone, and take a
        user's read of it for the count's, whose bounds change how a slice by it is traced."""
        return self.call(aten.sum.default, self.call(aten.slice.Tensor, selection, 0, -1))

    def saved_mask(self, selection: fx.Node, shape: Iterable[Size]) -> fx.Node:
        """The mask again, for a backward. With the forward's shape, the partitioner would merge it
        with an unpack there, and save that."""
        return self.call(aten.squeeze.dim, self.call(ops.UNPACK, selection, [1, *shape]), 0)

    def repeat(
        self, summary: Any, counts: Any, source: fx.Node | None, dim: int, total: Any
    ) -> fx.Node:
        if source is None:
            return self.call(ops.REPEAT, summary, counts, None, 0, total)
        return self.like(
            self.call(ops.REPEAT, summary, counts, self.real(source), dim, total), source
        )

    def compress(
        self,
        selection: fx.Node,
        source: fx.Node,
        dim: int,
        ndim: int,
        count: Any,
        strides: Sequence[Size],
        op: Any = ops.COMPRESS,
    ) -> fx.Node:
        """The selected part of `source`, with its dimensions in memory as `strides` orders them."""
        order = memory_order(strides)
        source_dims = packed_shape([[d] for d in range(value(source).dim())], dim, ndim, None)
        source_dims[dim] = list(range(dim, dim + ndim))
        permuted = self.permute(source, [d for place in order for d in source_dims[place]])
        packed = self.call(op, selection, self.real(permuted), order.index(dim), ndim, count)
        return self.permute(self.like(packed, source), [order.index(d) for d in range(len(order))])

    def expand(
        self,
        selection: fx.Node,
        values: fx.Node,
        base: fx.Node,
        dim: int,
        ndim: int,
        accumulate: bool,
        op: Any = ops.EXPAND,
    ) -> fx.Node:
        """`base` with `values` written, or added, to its selected part."""
        if accumulate and not _is_zeros(base):
            count, strides = self.size(value(values).shape[dim]), [0] * value(values).dim()
            read = ops.COMPRESS if op is ops.EXPAND else ops.COMPRESS_STATIC
            old = self.compress(selection, base, dim, ndim, count, strides, read)
            values = self.call(aten.add.Tensor, old, values)
        result = self.call(op, selection, self.real(values), self.real(base), dim, ndim)
        return self.like(result, base)


def _is_plain(size: sympy.Expr) -> bool:
    """Whether `Builder.expression` has an operator for every part of a size."""
    parts = sympy.preorder_traversal(size)
    return all(part.is_Atom or type(part).__name__ in _OPERATORS for part in parts)


def _is_zeros(node: fx.Node) -> bool:
    # Any other kind of user might have changed the tensor.
    unchanged = all(user.target is aten.index_put.default for user in node.users)
    return node.target is aten.full.default and bool(node.args[1] == 0) and unchanged


def erase_unused(nodes: Iterable[fx.Node]) -> None:
    """Erases those of `nodes` that nothing uses, and what only they used."""
    pending = set(nodes)
    while pending:
        node = max(pending)
        pending.remove(node)
        if not (node.users or node.is_impure() or may_mutate(node) or bound_symbols(node)):
            pending.update(node.all_input_nodes)
            node.graph.erase_node(node)
