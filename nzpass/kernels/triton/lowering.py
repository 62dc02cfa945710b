"""The primitives as launches of generated Triton kernels. Inductor allocates every buffer."""

from collections.abc import Callable, Mapping, Sequence
from typing import Any

import sympy
import torch

from nzpass import ops
from nzpass._torch import ir
from nzpass._torch.ir import Value
from nzpass._torch.triton_calls import launch
from nzpass.kernels.operands import (
    Shape,
    operands_of,
    rows_of,
    selection_shape,
    simplified,
    writable,
)
from nzpass.kernels.portable import lowering as portable
from nzpass.kernels.strides import Operand
from nzpass.kernels.triton import sources, tuning
from nzpass.ops.move import packed_shape
from nzpass.ops.predicate import Predicate, sets_of
from nzpass.ops.selection import BLOCK


def _operands(
    tensors: Sequence[Value], predicate: Predicate, shape: Shape
) -> tuple[list[Value], list[Operand]]:
    tensors = list(tensors)
    for number in sets_of(predicate):
        size = ir.simplify(tensors[number].get_numel())
        if not (size.is_number and size <= tuning.CHAIN_MEMBERS):
            tensors[number] = portable.sorted_set(tensors[number])
    return operands_of(tensors, predicate, shape)


def scan(tensors: Sequence[Value], predicate: Predicate, shape: Shape) -> Value:
    (tensors, operands), length = _operands(tensors, predicate, shape), sympy.Mul(*shape)
    selection = ir.empty(tensors[0], torch.int64, selection_shape(length))
    counts = ir.empty(selection, torch.int32, [ir.ceil_div(length, BLOCK)])
    kernel = sources.scan(predicate, operands)
    launch(kernel, [*tensors, selection, counts], written=[selection, counts])
    launch(sources.prefix(length), [counts, selection], written=[selection])
    return selection


def _result(like: Value, dtype: torch.dtype, shape: Sequence[sympy.Expr], fill: Any) -> Value:
    """A contiguous buffer. The kernels never pass its end, so filling it first pads their rows."""
    return (
        ir.empty(like, dtype, shape)
        if fill is None
        else ir.contiguous(ir.full(like, dtype, shape, fill))
    )


def coordinates(
    selection: Value, shape: Shape, count: sympy.Expr, fill: sympy.Expr | None
) -> Value:
    result = _result(selection, torch.int64, [len(shape), count], fill)
    launch(sources.coordinates(shape, count), [selection, result], written=[result])
    return ir.lower(torch.ops.aten.permute.default, result, [1, 0])


def _move(
    direction: str, full: Value, dim: int, ndim: int, count: sympy.Expr, clear: bool = False
) -> sources.Kernel:
    rows = rows_of(full, dim, ndim)
    typical = [ir.typical(dims.numel) for dims in (rows.outer, rows.masked, rows.inner)]
    return sources.move(direction, rows, count, typical, clear)


def compress(
    selection: Value, source: Value, dim: int, ndim: int, count: sympy.Expr, padded: bool
) -> Value:
    source = ir.stored(source)
    shape = packed_shape(simplified(source.get_size()), dim, ndim, count)
    result = _result(source, source.get_dtype(), shape, 0 if padded else None)
    launch(_move("compress", source, dim, ndim, count), [selection, source, result], [result])
    return result


def expand(
    selection: Value, values: Value, base: Value, dim: int, ndim: int, padded: bool, in_place: bool
) -> Value:
    result, clear = writable(base, in_place)
    kernel = _move("expand", result, dim, ndim, ir.simplify(values.get_size()[dim]), clear)
    launch(kernel, [selection, ir.contiguous(values), result], written=[result])
    return result


def tally(counts: Value) -> Value:
    length = ir.simplify(counts.get_numel())
    kernel = sources.tally(length)
    result = ir.empty(counts, torch.int64, [3 * kernel.grid])
    launch(kernel, [counts, result], written=[result])
    if kernel.grid != 1:
        partial, result = result, ir.empty(counts, torch.int64, [3])
        launch(sources.tally(length, kernel.grid), [partial, result], written=[result])
    return result


def histogram(inputs: Sequence[Value], dtype: torch.dtype, size: sympy.Expr) -> Value:
    result = _result(inputs[0], dtype, [size], 0)
    kernel = sources.histogram(ir.simplify(inputs[0].get_numel()), size, len(inputs) == 2)
    launch(kernel, [*map(ir.contiguous, inputs), result], written=[result])
    return result


TABLE: Mapping[Any, Callable[..., Any]] = {
    **portable.TABLE,
    ops.SCAN: scan,
    ops.COORDINATES: coordinates,
    ops.COMPRESS: compress,
    ops.EXPAND: expand,
    ops.TALLY: tally,
    ops.HISTOGRAM: histogram,
}
