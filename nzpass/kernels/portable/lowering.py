"""The primitives as mask, prefix sum and scatter, from Inductor's ordinary operations."""

import math
from collections.abc import Callable, Mapping, Sequence
from typing import Any

import sympy
import torch

from nzpass import ops as primitives
from nzpass._torch import checks, ir
from nzpass._torch.ir import Value, ops
from nzpass.kernels.operands import Shape, flat, simplified
from nzpass.ops.checks import MOST
from nzpass.ops.counting import TOTAL
from nzpass.ops.move import packed_shape
from nzpass.ops.predicate import HALF_DTYPES, Predicate, Step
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
        elif op == "previous":
            value = ops.to_dtype(tensors[args[0]].make_loader()([sympy.Max(index[0] - 1, 0)]), lane)
            other = ops.to_dtype(ops.eq(value, ops.constant(0, lane)), lane)
            first = ops.eq(ops.index_expr(index[0], int64), ops.constant(0, int64))
            value = ops.where(first, other, value)
        elif op == "constant":
            value = ops.constant(args[0], lane)
        elif op == "cast":
            value = ops.to_dtype(values[args[0]], dtype, use_compute_types=False)
            if dtype in HALF_DTYPES and tensors[0].get_device().type == "cpu":
                value = ops.to_dtype(value, torch.float64)  # torch 2.11 drops a direct round trip
        else:
            name = op.replace("bitwise", "logical") if dtype == torch.bool else op
            value = getattr(ops, "truediv" if op == "div" else name)(*(values[i] for i in args))
        values.append(ops.to_dtype(value, lane))
    return values[-1]


def _evaluated(tensors: Sequence[Value], predicate: Predicate, shape: Shape) -> Value:
    """A predicate's last step as a tensor. Each search of a set becomes one more operand."""
    for place, (op, dtype, args) in enumerate(predicate):
        if op == "isin":
            found = _isin(_evaluated(tensors, predicate[: args[0] + 1], shape), tensors[args[1]])
            rest = [
                *predicate[:place],
                Step("load", dtype, (len(tensors),)),
                *predicate[place + 1 :],
            ]
            return _evaluated([*tensors, found], rest, shape)
    dtype = torch.float32 if predicate[-1].dtype in HALF_DTYPES else predicate[-1].dtype
    return ir.pointwise(tensors[0], dtype, shape, lambda i: _holds(predicate, tensors, i))


def sorted_set(members: Value) -> Value:
    """Each NaN comes last. A GPU would sort one with a minus sign first."""
    members, dtype = flat(members), members.get_dtype()
    if dtype.is_floating_point:
        plain = ir.full(members, dtype, [], math.nan)
        members = ir.lower(aten.where.self, ir.lower(aten.isnan.default, members), plain, members)
    return sort(members, False)


def _isin(values: Value, members: Value) -> Value:
    size = ir.simplify(members.get_numel())
    if size == 0 or 0 in values.get_size():
        return ir.full(values, torch.bool, values.get_size(), False)
    ordered = searched = sorted_set(_as(members, values.get_dtype()))
    if values.get_dtype().is_floating_point:  # a NaN would send the search the wrong way
        infinite = ir.full(values, values.get_dtype(), [size], math.inf)
        searched = ir.lower(
            aten.where.self, ir.lower(aten.isnan.default, ordered), infinite, ordered
        )
    place = ir.lower(aten.searchsorted.Tensor, ir.contiguous(searched), ir.contiguous(values))
    inside = ir.lower(aten.lt.Tensor, place, ir.full(values, int64, [], size))
    nearest = ir.lower(aten._unsafe_masked_index.default, ordered, inside, [place], 0)
    return ir.lower(aten.logical_and.default, inside, ir.lower(aten.eq.Tensor, nearest, values))


def _as(tensor: Value, dtype: torch.dtype) -> Value:
    return ir.lower(torch.ops.prims.convert_element_type.default, tensor, dtype)


def scan(tensors: Sequence[Value], predicate: Predicate, shape: Shape) -> Value:
    mask = _evaluated(tensors, predicate, shape)
    length = sympy.Mul(*shape)
    blocks = ir.ceil_div(length, BLOCK)
    zero = ir.full(mask, int64, [1], 0)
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
    counts = ir.concatenated([zero, ir.lower(aten.sum.dim_IntList, bits, [1])])
    return ir.concatenated([words, ir.lower(aten.cumsum.default, counts, 0)])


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


def _position_loader(selection: Value, length: sympy.Expr) -> Any:
    """A function from a rank below the count to its position, as an index."""
    known = ir.per_graph("positions")
    if selection.get_name() not in known:
        # The positions that are not selected all land in slot 0, which nothing reads.
        every = ir.pointwise(selection, int64, [length], lambda i: ops.index_expr(i[0], int64))
        slots, unset = _slots(selection, length), ir.empty(selection, int64, [length + 1])
        known[selection.get_name()] = ir.lower(aten.index_put_.default, unset, [slots], every)
    load = known[selection.get_name()].make_loader()
    return lambda rank: ops.indirect_indexing(load([rank + 1]), length, wrap_neg=False)


def _if_counted(selection: Value, rank: sympy.Expr, element: Callable[[], Any]) -> tuple[Any, Any]:
    """Whether `rank` is below the count, and the element if it is, or else zero."""
    count = selection.make_loader()([selection.get_size()[0] - 1])
    counted = ops.lt(ops.index_expr(rank, int64), count)
    return counted, ops.masked(counted, element, 0)


def coordinates(
    selection: Value, shape: Shape, count: sympy.Expr, fill: sympy.Expr | None
) -> Value:
    position_of = _position_loader(selection, sympy.Mul(*shape))

    def column(d: int) -> Value:
        def element(index: Sequence[sympy.Expr]) -> Any:
            def coordinate() -> Any:
                return ops.index_expr(_unflat(position_of(index[1]), shape)[d], int64)

            if fill is None:
                return coordinate()
            return ops.where(
                *_if_counted(selection, index[1], coordinate), ops.index_expr(fill, int64)
            )

        return ir.pointwise(selection, int64, [1, count], element)

    columns = ir.contiguous(ir.concatenated([column(d) for d in range(len(shape))]))
    return ir.lower(aten.permute.default, columns, [1, 0])


def compress(
    selection: Value, source: Value, dim: int, ndim: int, count: sympy.Expr, padded: bool
) -> Value:
    shape = simplified(source.get_size())
    masked = shape[dim : dim + ndim]
    position_of, load = _position_loader(selection, sympy.Mul(*masked)), source.make_loader()

    def element(index: Sequence[sympy.Expr]) -> Any:
        def selected() -> Any:
            return load(
                [*index[:dim], *_unflat(position_of(index[dim]), masked), *index[dim + 1 :]]
            )

        return _if_counted(selection, index[dim], selected)[1] if padded else selected()

    return ir.pointwise(source, source.get_dtype(), packed_shape(shape, dim, ndim, count), element)


def expand(
    selection: Value, values: Value, base: Value, dim: int, ndim: int, padded: bool, in_place: bool
) -> Value:
    shape = simplified(base.get_size())
    masked, count = shape[dim : dim + ndim], values.get_size()[dim]
    load_slot = _slots(selection, sympy.Mul(*masked)).make_loader()
    load_value, load_base = ir.stored(values).make_loader(), base.make_loader()

    def element(index: Sequence[sympy.Expr]) -> Any:
        position = [_flat(index[dim : dim + ndim], masked)]
        selected = ops.ne(load_slot(position), ops.constant(0, int64))
        if padded:
            selected = ops.logical_and(
                selected, ops.le(load_slot(position), ops.index_expr(count, int64))
            )

        def value() -> Any:
            rank = ops.sub(load_slot(position), ops.constant(1, int64))
            place = ops.indirect_indexing(rank, count, wrap_neg=False)
            return load_value([*index[:dim], place, *index[dim + ndim :]])

        return ops.where(selected, ops.masked(selected, value, 0), load_base(index))

    result = ir.pointwise(base, base.get_dtype(), shape, element)
    return ir.lower(aten.copy_.default, base, result) if in_place else result


def sort(values: Value, positions: bool) -> Value:
    """The device's own sort, as eager uses."""
    return ir.call_eagerly(aten.sort.stable, values, stable=True)[positions]


def tally(counts: Value) -> Value:
    counts = _as(counts, int64)
    length = ir.simplify(counts.get_numel())
    if length == 0:
        total, smallest, largest = (ir.full(counts, int64, [1], n) for n in (0, 0, -1))
    else:
        reductions = aten.sum.dim_IntList, aten.amin.default, aten.amax.default
        total, smallest, largest = (ir.lower(op, counts, [0], True) for op in reductions)
        smallest = ir.lower(aten.minimum.default, smallest, 0)
        largest = ir.lower(aten.maximum.default, largest, -1)
        most = ir.full(counts, int64, [1], MOST)
        limit = ir.lower(
            aten.div.Tensor_mode,
            most,
            ir.full(counts, int64, [1], sympy.Max(length, 1)),
            rounding_mode="trunc",
        )
        total = ir.lower(aten.where.self, ir.lower(aten.le.Tensor, largest, limit), total, most)
    return ir.concatenated([total, smallest, largest])


def _running_total(summary: Value, counts: Value) -> Value:
    """The end of each count's rows. Reading the tally makes this wait for the checks on it."""
    ends = ir.lower(aten.cumsum.default, _as(counts, int64), 0)
    load_end, load_summary = ends.make_loader(), summary.make_loader()
    total = [sympy.Integer(TOTAL)]
    return ir.pointwise(
        ends, int64, ends.get_size(), lambda i: ops.minimum(load_end(i), load_summary(total))
    )


def repeat(
    summary: Value, counts: Value, source: Value | None, dim: int, total: sympy.Expr
) -> Value:
    rows = ir.pointwise(counts, int64, [total], lambda i: ops.index_expr(i[0], int64))
    ends = ir.contiguous(_running_total(summary, counts))
    numbers = ir.lower(aten.searchsorted.Tensor, ends, rows, right=True)
    if source is None:
        return _as(numbers, counts.get_dtype())
    return ir.lower(aten.index.Tensor, source, [*[None] * dim, numbers])


def histogram(inputs: Sequence[Value], dtype: torch.dtype, size: sympy.Expr) -> Value:
    bins, *weights = inputs
    load = _as(bins, int64).make_loader()

    def slot(index: Sequence[sympy.Expr]) -> Any:
        """Bins outside the result all land in one more, which is cut off."""
        end = ops.index_expr(size, int64)
        return ops.where(
            ops.lt(load(index), ops.constant(0, int64)), end, ops.minimum(load(index), end)
        )

    slots = ir.pointwise(bins, int64, bins.get_size(), slot)
    # Inductor leaves atomic sums of int64 to ATen.
    narrow = not weights and ir.holds(sympy.Lt(bins.get_numel(), 2**31))
    wide = torch.float64 if not weights and bins.get_device().type == "cpu" else dtype
    summed = torch.int32 if narrow else wide
    added = weights[0] if weights else ir.full(bins, summed, bins.get_size(), 1)
    sums = ir.lower(
        aten.index_put_.default, ir.full(bins, summed, [size + 1], 0), [slots], added, True
    )
    return _as(ir.pointwise(bins, summed, [size], sums.make_loader()), dtype)


TABLE: Mapping[Any, Callable[..., Any]] = {
    primitives.SCAN: scan,
    primitives.UNPACK: unpack,
    primitives.COORDINATES: coordinates,
    primitives.COMPRESS: compress,
    primitives.EXPAND: expand,
    primitives.SORT: sort,
    primitives.TALLY: tally,
    primitives.REPEAT: repeat,
    primitives.HISTOGRAM: histogram,
    primitives.CHECK: checks.on_device,
}
