"""The primitives as mask, prefix sum and scatter, from Inductor's ordinary operations."""

from __future__ import annotations

from collections.abc import Sequence
from typing import Any

import sympy
import torch

from nzpass._torch import ir
from nzpass._torch.ir import Value, ops
from nzpass.lowering.layouts import Shape, simplified
from nzpass.ops.move import packed_shape
from nzpass.ops.predicate import HALF_DTYPES, Predicate
from nzpass.ops.selection import BLOCK, BLOCK_WORDS, WORD

aten, int64 = torch.ops.aten, torch.int64


def _flat(index: Sequence[Any], shape: Shape) -> sympy.Expr:
    return sympy.Add(*(i * sympy.Mul(*shape[d + 1 :]) for d, i in enumerate(index)))


def _unflat(position: sympy.Expr, shape: Shape) -> list[sympy.Expr]:
    if 0 in shape:
        return [sympy.S.Zero] * len(shape)
    insides = [sympy.Mul(*shape[d + 1 :]) for d in range(len(shape))]
    return [ir.ModularIndexing(position, *pair) for pair in zip(insides, shape, strict=True)]


def _bit(words: Value, position: sympy.Expr) -> Any:
    """The bit at `position`, as int64."""
    word = words.make_loader()([ir.FloorDiv(position, WORD)])
    shift = ops.index_expr(ir.ModularIndexing(position, 1, WORD), int64)
    return ops.bitwise_and(ops.bitwise_right_shift(word, shift), ops.constant(1, int64))


def _holds(predicate: Predicate, tensors: Sequence[Value], index: Sequence[sympy.Expr]) -> Any:
    """A predicate at one index. Left to itself, Inductor would not round as eager does."""
    values: list[Any] = []
    for op, dtype, args in predicate:
        lane = torch.float32 if dtype in HALF_DTYPES else dtype
        if op == "load":
            shape = simplified(tensors[args[0]].get_size())
            pairs = zip(index[len(index) - len(shape) :], shape, strict=True)
            value = tensors[args[0]].make_loader()(
                [sympy.S.Zero if n == 1 else i for i, n in pairs]
            )
        elif op == "constant":
            value = ops.constant(args[0], lane)
        elif op == "cast":
            value = ops.to_dtype(values[args[0]], dtype, use_compute_types=False)
        else:
            name = op.replace("bitwise", "logical") if dtype == torch.bool else op
            value = getattr(ops, "truediv" if op == "div" else name)(*(values[i] for i in args))
        values.append(ops.to_dtype(value, lane))
    return values[-1]


def scan(tensors: Sequence[Value], predicate: Predicate, shape: Shape) -> Value:
    mask = ir.pointwise(tensors[0], torch.bool, shape, lambda i: _holds(predicate, tensors, i))
    length = sympy.Mul(*shape)
    blocks = ir.ceil_div(length, BLOCK)
    zero = ir.pointwise(mask, int64, [1], lambda _: ops.constant(0, int64))
    if length == 0:
        return zero
    load = mask.make_loader()

    def shifted_bit(index: Sequence[sympy.Expr]) -> Any:
        position = index[0] * WORD + index[1]
        inside = ops.lt(ops.index_expr(position, int64), ops.index_expr(length, int64))
        bit = ops.masked(inside, lambda: ops.to_dtype(load(_unflat(position, shape)), int64), 0)
        return ops.bitwise_left_shift(bit, ops.index_expr(index[1], int64))

    shifted = ir.pointwise(mask, int64, [blocks * BLOCK_WORDS, WORD], shifted_bit)
    words = ir.stored(ir.lower(aten.sum.dim_IntList, shifted, [1]))
    bits = ir.pointwise(mask, int64, [blocks, BLOCK], lambda i: _bit(words, i[0] * BLOCK + i[1]))
    counts = ir.lower(aten.cat.default, [zero, ir.lower(aten.sum.dim_IntList, bits, [1])])
    return ir.lower(aten.cat.default, [words, ir.lower(aten.cumsum.default, counts, 0)])


def unpack(selection: Value, shape: Shape) -> Value:
    def element(index: Sequence[sympy.Expr]) -> Any:
        return ops.ne(_bit(selection, _flat(index, shape)), ops.constant(0, int64))

    return ir.pointwise(selection, torch.bool, shape, element)


def _slots(selection: Value, length: sympy.Expr) -> Value:
    """For each position, one more than its rank if it is selected, and 0 if not."""
    known = ir.per_graph("slots")
    if selection.get_name() not in known:
        bits = ir.pointwise(selection, int64, [length], lambda i: _bit(selection, i[0]))
        ends = ir.lower(aten.cumsum.default, bits, 0)
        known[selection.get_name()] = ir.lower(aten.mul.Tensor, ends, bits)
    return known[selection.get_name()]


def _position_loader(selection: Value, length: sympy.Expr, count: sympy.Expr) -> Any:
    """A function from a rank to its position, as an index."""
    known = ir.per_graph("positions")
    if selection.get_name() not in known:
        # The positions that are not selected all land in slot 0, which nothing reads.
        every = ir.pointwise(selection, int64, [length], lambda i: ops.index_expr(i[0], int64))
        slots, unset = _slots(selection, length), ir.empty(selection, int64, [count + 1])
        known[selection.get_name()] = ir.lower(aten.index_put_.default, unset, [slots], every)
    load = known[selection.get_name()].make_loader()
    return lambda rank: ops.indirect_indexing(load([rank + 1]), length, wrap_neg=False)


def coordinates(selection: Value, shape: Shape, count: sympy.Expr) -> Value:
    position_of = _position_loader(selection, sympy.Mul(*shape), count)

    def column(d: int) -> Value:
        def element(index: Sequence[sympy.Expr]) -> Any:
            return ops.index_expr(_unflat(position_of(index[1]), shape)[d], int64)

        return ir.pointwise(selection, int64, [1, count], element)

    columns = ir.contiguous(ir.lower(aten.cat.default, [column(d) for d in range(len(shape))]))
    return ir.lower(aten.permute.default, columns, [1, 0])


def compress(selection: Value, source: Value, dim: int, ndim: int, count: sympy.Expr) -> Value:
    shape = simplified(source.get_size())
    masked = shape[dim : dim + ndim]
    position_of, load = _position_loader(selection, sympy.Mul(*masked), count), source.make_loader()

    def element(index: Sequence[sympy.Expr]) -> Any:
        return load([*index[:dim], *_unflat(position_of(index[dim]), masked), *index[dim + 1 :]])

    return ir.pointwise(source, source.get_dtype(), packed_shape(shape, dim, ndim, count), element)


def expand(selection: Value, values: Value, base: Value, dim: int, ndim: int) -> Value:
    shape = simplified(base.get_size())
    masked, count = shape[dim : dim + ndim], values.get_size()[dim]
    load_slot = _slots(selection, sympy.Mul(*masked)).make_loader()
    load_value, load_base = ir.stored(values).make_loader(), base.make_loader()

    def element(index: Sequence[sympy.Expr]) -> Any:
        position = [_flat(index[dim : dim + ndim], masked)]
        selected = ops.ne(load_slot(position), ops.constant(0, int64))

        def value() -> Any:
            rank = ops.sub(load_slot(position), ops.constant(1, int64))
            place = ops.indirect_indexing(rank, count, wrap_neg=False)
            return load_value([*index[:dim], place, *index[dim + ndim :]])

        return ops.where(selected, ops.masked(selected, value, 0), load_base(index))

    return ir.pointwise(base, base.get_dtype(), shape, element)
