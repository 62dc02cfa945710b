"""Lowers the primitives that take a formula."""

from collections.abc import Sequence
from typing import Any

import sympy

from nzpass._torch import ir
from nzpass._torch.ir import Value
from nzpass.kernels.cpp import sources
from nzpass.kernels.cpp.calls import mutate, produce
from nzpass.kernels.operands import operands_of, rows_of, rows_under, simplified, writable
from nzpass.ops.predicate import decode


def reduce(
    selection: Value,
    operands: Sequence[Value],
    ndims: Sequence[int],
    formula: str,
    shape: Any,
    reduction: str,
) -> Value:
    tensors, steps, shape = list(map(ir.stored, operands)), decode(formula), simplified(shape)
    rows = [rows_under(t, ndim, shape) for t, ndim in zip(tensors, ndims, strict=True)]
    kernel = sources.reduce(steps, rows, shape, reduction)
    return produce(kernel, [ir.contiguous(selection), *tensors], steps[-1].dtype, [])


def reduce_all(operands: Sequence[Value], formula: str, shape: Any, reduction: str) -> Value:
    steps, shape = decode(formula), simplified(shape)
    tensors, layouts = operands_of(operands, steps, shape)
    kernel = sources.reduce_all(steps, layouts, sympy.Mul(*shape), reduction)
    return produce(kernel, tensors, steps[-1].dtype, [])


def compress_map(
    selection: Value,
    operands: Sequence[Value],
    ndims: Sequence[int],
    formula: str,
    shape: Any,
    count: sympy.Expr,
) -> Value:
    tensors, steps = list(map(ir.stored, operands)), decode(formula)
    count, *shape = simplified([count, *shape])
    rows = [rows_under(t, ndim, shape) for t, ndim in zip(tensors, ndims, strict=True)]
    kernel = sources.compress_map(steps, rows, shape, count)
    inputs = [ir.contiguous(selection), *tensors]
    return produce(kernel, inputs, steps[-1].dtype, [count, *shape[1:]])


def map_rows(
    selection: Value,
    operands: Sequence[Value],
    ndims: Sequence[int],
    formula: str,
    base: Value,
    ndim: int,
    in_place: bool = False,
) -> Value:
    tensors, sizes = list(map(ir.stored, operands)), simplified(base.get_size())
    shape = [sympy.Mul(*sizes[:ndim]), *sizes[ndim:]]
    rows = [rows_under(t, n, shape) for t, n in zip(tensors, ndims, strict=True)]
    result, clear = writable(base, in_place)
    kernel = sources.map_rows(decode(formula), rows, rows_of(result, 0, ndim), clear)
    mutate(kernel, [ir.contiguous(selection), *tensors, result])
    return result
