"""The primitives as calls of generated C++."""

from __future__ import annotations

from collections.abc import Sequence
from typing import Any

import sympy
import torch

from nzpass._torch import checks, cpp_calls, ir
from nzpass._torch.ir import Value
from nzpass.kernels import cpp
from nzpass.lowering import sampled
from nzpass.lowering.layouts import (
    Shape,
    operands_of,
    rows_of,
    rows_under,
    selection_shape,
    simplified,
)
from nzpass.ops.move import packed_shape
from nzpass.ops.predicate import Predicate


def _produce(kernel: cpp.Kernel, inputs: Sequence[Value], *layout: Any) -> Value:
    """A kernel's result, given its dtype, shape and any strides."""
    return cpp_calls.produce(cpp_calls.cpp_call(kernel), inputs, kernel.sizes, *layout)


def _mutate(kernel: cpp.Kernel, tensors: Sequence[Value], may_raise: bool = False) -> None:
    cpp_calls.mutate(cpp_calls.cpp_call(kernel), tensors, kernel.sizes, may_raise)


def scan(tensors: Sequence[Value], predicate: Predicate, shape: Shape) -> Value:
    (tensors, operands), length = operands_of(tensors, predicate, shape), sympy.Mul(*shape)
    size = selection_shape(length)
    if selection := sampled.scan(tensors, operands, predicate, length, size):
        return selection
    return _produce(cpp.scan(predicate, operands, length), tensors, torch.int64, size)


def unpack(selection: Value, shape: Shape) -> Value:
    kernel = cpp.unpack(sympy.Mul(*shape))
    return _produce(kernel, [selection], torch.bool, shape)


def coordinates(
    selection: Value, shape: Shape, count: sympy.Expr, fill: sympy.Expr | None
) -> Value:
    kernel = cpp.coordinates(shape, count, fill)
    size, strides = [count, sympy.Integer(len(shape))], [sympy.S.One, count]
    return _produce(kernel, [selection], torch.int64, size, strides)


def compress(
    selection: Value, source: Value, dim: int, ndim: int, count: sympy.Expr, padded: bool
) -> Value:
    source = ir.stored(source)
    kernel = cpp.move("compress", rows_of(source, dim, ndim), count, padded)
    shape = packed_shape(simplified(source.get_size()), dim, ndim, count)
    if packed := sampled.compress(selection, source, kernel, count):
        return packed
    return _produce(kernel, [selection, source], source.get_dtype(), shape)


def _writable(base: Value, in_place: bool) -> tuple[Value, bool]:
    """The buffer that a kernel writes its rows into, and whether it has to zero that first."""
    if ir.is_zeros(base):  # Inductor's own fill would fault the pages in one by one
        return ir.contiguous(ir.empty(base, base.get_dtype(), base.get_size())), True
    return ir.stored(base) if in_place else ir.fresh_copy(base), False


def expand(
    selection: Value, values: Value, base: Value, dim: int, ndim: int, padded: bool, in_place: bool
) -> Value:
    result, clear = _writable(base, in_place)
    count = ir.simplify(values.get_size()[dim])
    kernel = cpp.move("expand", rows_of(result, dim, ndim), count, padded, clear)
    _mutate(kernel, [selection, ir.contiguous(values), result])
    return result


def sort(values: Value, positions: bool) -> Value:
    length = ir.simplify(values.get_numel())
    kernel = cpp.sort(values.get_dtype(), length, positions)
    dtype = torch.int64 if positions else values.get_dtype()
    return _produce(kernel, [values], dtype, [length])


def tally(counts: Value) -> Value:
    kernel = cpp.tally(counts.get_dtype(), ir.simplify(counts.get_numel()))
    return _produce(kernel, [counts], torch.int64, [sympy.Integer(3)])


def repeat(
    summary: Value, counts: Value, source: Value | None, dim: int, total: sympy.Expr
) -> Value:
    inputs = [ir.contiguous(t) for t in (summary, counts, source) if t is not None]
    rows = None if source is None else rows_of(inputs[-1], dim, 1)
    kernel = cpp.repeat(counts.get_dtype(), ir.simplify(counts.get_numel()), total, rows)
    shape = packed_shape(simplified(inputs[-1].get_size()), dim, 1, total)
    return _produce(kernel, inputs, inputs[-1].get_dtype(), shape)


def histogram(inputs: Sequence[Value], dtype: torch.dtype, size: sympy.Expr) -> Value:
    inputs = [ir.contiguous(tensor) for tensor in inputs]
    dtypes = [*(tensor.get_dtype() for tensor in inputs), dtype]
    kernel = cpp.histogram(dtypes, ir.simplify(inputs[0].get_numel()), size)
    return _produce(kernel, inputs, dtype, [size])


def check(
    numbers: Value, place: sympy.Expr, least: sympy.Expr, most: sympy.Expr, parts: Sequence[str]
) -> None:
    kernel = cpp.check(place, least, most, checks.cpp_message(parts, "number"))
    _mutate(kernel, [numbers], may_raise=True)


def reduce(
    selection: Value,
    tensors: Sequence[Value],
    ndims: Sequence[int],
    formula: Predicate,
    shape: Shape,
    reduction: str,
) -> Value:
    tensors = [ir.stored(tensor) for tensor in tensors]
    operands = [rows_under(t, ndim, shape) for t, ndim in zip(tensors, ndims, strict=True)]
    kernel = cpp.reduce(formula, operands, shape, reduction)
    inputs = [ir.contiguous(selection), *tensors]
    return _produce(kernel, inputs, formula[-1].dtype, [])


def map_rows(
    selection: Value,
    tensors: Sequence[Value],
    ndims: Sequence[int],
    formula: Predicate,
    base: Value,
    ndim: int,
    in_place: bool,
) -> Value:
    tensors, sizes = [ir.stored(tensor) for tensor in tensors], simplified(base.get_size())
    shape = [sympy.Mul(*sizes[:ndim]), *sizes[ndim:]]
    operands = [rows_under(t, n, shape) for t, n in zip(tensors, ndims, strict=True)]
    result, clear = _writable(base, in_place)
    kernel = cpp.map_rows(formula, operands, rows_of(result, 0, ndim), clear)
    _mutate(kernel, [ir.contiguous(selection), *tensors, result])
    return result


def reduce_all(tensors: Sequence[Value], formula: Predicate, shape: Shape, reduction: str) -> Value:
    tensors, operands = operands_of(tensors, formula, shape)
    kernel = cpp.reduce_all(formula, operands, sympy.Mul(*shape), reduction)
    return _produce(kernel, tensors, formula[-1].dtype, [])
