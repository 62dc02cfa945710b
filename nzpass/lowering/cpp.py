"""The primitives as calls of generated C++."""

from __future__ import annotations

from collections.abc import Sequence

import sympy
import torch

from nzpass._torch import cpp_calls, ir
from nzpass._torch.ir import Value
from nzpass.kernels import cpp
from nzpass.lowering.layouts import Shape, operand_of, rows_of, selection_shape, simplified
from nzpass.ops.move import packed_shape
from nzpass.ops.predicate import Predicate


def _emit(kernel: cpp.Kernel) -> cpp_calls.Emit:
    return cpp_calls.cpp_call(kernel.label, kernel.types, kernel.source, kernel.sizes)


def scan(tensors: Sequence[Value], predicate: Predicate, shape: Shape) -> Value:
    tensors, length = [ir.stored(tensor) for tensor in tensors], sympy.Mul(*shape)
    kernel = cpp.scan(predicate, [operand_of(tensor, shape) for tensor in tensors], length)
    size = selection_shape(length)
    return cpp_calls.produce(_emit(kernel), tensors, kernel.sizes, torch.int64, size)


def unpack(selection: Value, shape: Shape) -> Value:
    kernel = cpp.unpack(sympy.Mul(*shape))
    return cpp_calls.produce(_emit(kernel), [selection], kernel.sizes, torch.bool, shape)


def coordinates(selection: Value, shape: Shape, count: sympy.Expr) -> Value:
    kernel = cpp.coordinates(shape, count)
    size, strides = [count, sympy.Integer(len(shape))], [sympy.S.One, count]
    return cpp_calls.produce(_emit(kernel), [selection], kernel.sizes, torch.int64, size, strides)


def compress(selection: Value, source: Value, dim: int, ndim: int, count: sympy.Expr) -> Value:
    source = ir.stored(source)
    kernel = cpp.move("compress", rows_of(source, dim, ndim), count)
    shape = packed_shape(simplified(source.get_size()), dim, ndim, count)
    inputs = [selection, source]
    return cpp_calls.produce(_emit(kernel), inputs, kernel.sizes, source.get_dtype(), shape)


def expand(selection: Value, values: Value, base: Value, dim: int, ndim: int) -> Value:
    result = ir.fresh_copy(base)
    kernel = cpp.move("expand", rows_of(result, dim, ndim), ir.simplify(values.get_size()[dim]))
    cpp_calls.mutate(_emit(kernel), [selection, ir.contiguous(values), result], kernel.sizes)
    return result
