"""The primitives as calls of generated C++."""

from collections.abc import Callable, Mapping, Sequence
from typing import Any

import sympy
import torch

from nzpass import ops
from nzpass._torch import checks, ir
from nzpass._torch.direct_writes import relocatable
from nzpass._torch.ir import Value
from nzpass.kernels.cpp import formulas, orders, single_pass, sources
from nzpass.kernels.cpp.calls import mutate, produce, simple
from nzpass.kernels.operands import (
    Shape,
    operands_of,
    rows_of,
    selection_shape,
    simplified,
    writable,
)
from nzpass.ops.move import packed_shape
from nzpass.ops.predicate import Predicate


def scan(tensors: Sequence[Value], predicate: Predicate, shape: Shape) -> Value:
    (tensors, operands), length = operands_of(tensors, predicate, shape), sympy.Mul(*shape)
    kernel = sources.scan(predicate, operands, length)
    return produce(kernel, tensors, torch.int64, selection_shape(length))


def unpack(selection: Value, shape: Shape) -> Value:
    return simple("unpack", [selection], torch.bool, shape, length=sympy.Mul(*shape))


def coordinates(
    selection: Value, shape: Shape, count: sympy.Expr, fill: sympy.Expr | None
) -> Value:
    kernel = sources.kernel("coordinates", [torch.int64] * 2, shape=shape, count=count, fill=fill)
    size, strides = [count, sympy.Integer(len(shape))], [sympy.S.One, count]
    return produce(kernel, [selection], torch.int64, size, strides)


def compress(
    selection: Value, source: Value, dim: int, ndim: int, count: sympy.Expr, padded: bool
) -> Value:
    source = ir.stored(source)
    kernel = sources.move("compress", rows_of(source, dim, ndim), count, padded)
    shape = packed_shape(simplified(source.get_size()), dim, ndim, count)
    return relocatable(produce(kernel, [selection, source], source.get_dtype(), shape))


def expand(
    selection: Value, values: Value, base: Value, dim: int, ndim: int, padded: bool, in_place: bool
) -> Value:
    result, clear = writable(base, in_place)
    count = ir.simplify(values.get_size()[dim])
    kernel = sources.move("expand", rows_of(result, dim, ndim), count, padded, clear)
    mutate(kernel, [selection, ir.contiguous(values), result])
    return result


def sort(values: Value, positions: bool) -> Value:
    length, dtype = (
        ir.simplify(values.get_numel()),
        torch.int64 if positions else values.get_dtype(),
    )
    return simple("sort", [values], dtype, [length], length=length, positions=positions)


def tally(counts: Value) -> Value:
    length = ir.simplify(counts.get_numel())
    return simple("tally", [counts], torch.int64, [sympy.Integer(3)], length=length)


def repeat(
    summary: Value, counts: Value, source: Value | None, dim: int, total: sympy.Expr
) -> Value:
    inputs = [ir.contiguous(t) for t in (summary, counts, source) if t is not None]
    sizes = {"length": ir.simplify(counts.get_numel()), "total": total}
    if source is not None:
        rows = rows_of(inputs[-1], dim, 1)
        sizes |= {"outer": rows.outer.numel, "row_bytes": rows.inner.numel * rows.dtype.itemsize}
    shape = packed_shape(simplified(inputs[-1].get_size()), dim, 1, total)
    return relocatable(simple("repeat", inputs, inputs[-1].get_dtype(), shape, **sizes))


def histogram(inputs: Sequence[Value], dtype: torch.dtype, size: sympy.Expr) -> Value:
    values = {
        "length": ir.simplify(inputs[0].get_numel()),
        "bins": size,
        "weighted": len(inputs) == 2,
    }
    return simple("histogram", list(map(ir.contiguous, inputs)), dtype, [size], **values)


def check(
    numbers: Value, place: sympy.Expr, least: sympy.Expr, most: sympy.Expr, parts: Sequence[str]
) -> None:
    message = checks.cpp_message(parts, "number")
    kernel = sources.kernel(
        "check", [torch.int64], place=place, least=least, most=most, message=message
    )
    mutate(kernel, [numbers], may_raise=True)


TABLE: Mapping[Any, Callable[..., Any]] = {
    ops.SCAN: scan,
    ops.UNPACK: unpack,
    ops.COORDINATES: coordinates,
    ops.COMPRESS: compress,
    ops.EXPAND: expand,
    ops.SORT: sort,
    ops.TALLY: tally,
    ops.REPEAT: repeat,
    ops.HISTOGRAM: histogram,
    ops.CHECK: check,
    ops.REDUCE: formulas.reduce,
    ops.REDUCE_ALL: formulas.reduce_all,
    ops.COMPRESS_MAP: formulas.compress_map,
    ops.MAP: formulas.map_rows,
    ops.SELECT: single_pass.select,
    ops.TRIM: single_pass.trim,
    ops.ORDER: orders.order,
    ops.GROUP: orders.group,
    ops.SEARCH: orders.search,
    ops.SUPPRESS: orders.suppress,
    ops.ACCUMULATE: orders.accumulate,
    ops.SEGMENT_CUMSUM: orders.segment_cumsum,
}
