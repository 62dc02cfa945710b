"""Inductor's lowerings of the selection primitives. Importing this registers them."""

from __future__ import annotations

from collections.abc import Sequence
from typing import Any

import sympy
import torch

from nzpass import ops
from nzpass._torch import ir
from nzpass.kernels import cpp
from nzpass.kernels.strides import Dims, Operand, Rows
from nzpass.ops.move import packed_shape
from nzpass.ops.predicate import Predicate, decode, is_nonzero
from nzpass.ops.selection import BLOCK, BLOCK_WORDS


def _simplified(sizes: Sequence[Any]) -> list[sympy.Expr]:
    return [ir.simplify(size) for size in sizes]


def _dims(tensor: ir.Value, part: slice) -> Dims:
    return Dims.merged(_simplified(tensor.get_size()[part]), _simplified(tensor.get_stride()[part]))


def _rows(tensor: ir.Value, dim: int, ndim: int) -> Rows:
    parts = slice(dim), slice(dim, dim + ndim), slice(dim + ndim, None)
    return Rows(tensor.get_dtype(), *(_dims(tensor, part) for part in parts))


def _operand(tensor: ir.Value, shape: list[sympy.Expr]) -> Operand:
    own = zip(_simplified(tensor.get_size()), _simplified(tensor.get_stride()), strict=True)
    strides = [sympy.S.Zero if size == 1 else stride for size, stride in own]
    strides = [sympy.S.Zero] * (len(shape) - len(strides)) + strides
    return Operand(tensor.get_dtype(), Dims.merged(shape, strides))


def _emit(kernel: cpp.Kernel) -> ir.Emit:
    return ir.cpp_call(kernel.label, kernel.types, kernel.source, kernel.sizes)


def _scan(tensors: Sequence[ir.Value], predicate: Predicate, shape: Sequence[Any]) -> ir.Value:
    tensors, shape = [ir.stored(tensor) for tensor in tensors], _simplified(shape)
    length = sympy.Mul(*shape)
    kernel = cpp.scan(predicate, [_operand(tensor, shape) for tensor in tensors], length)
    size = (BLOCK_WORDS + 1) * ir.ceil_div(length, BLOCK) + 1
    return ir.produce(_emit(kernel), tensors, kernel.sizes, torch.int64, [size])


@ir.lowers(ops.SCAN)
def scan(mask: ir.Value) -> ir.Value:
    return _scan([mask], is_nonzero(mask.get_dtype()), mask.get_size())


@ir.lowers(ops.FUSED_SCAN)
def fused_scan(operands: Sequence[ir.Value], predicate: str, shape: Sequence[Any]) -> ir.Value:
    return _scan(operands, decode(predicate), shape)


@ir.lowers(ops.UNPACK)
def unpack(selection: ir.Value, shape: Sequence[Any]) -> ir.Value:
    shape = _simplified(shape)
    kernel = cpp.unpack(sympy.Mul(*shape))
    return ir.produce(_emit(kernel), [ir.contiguous(selection)], kernel.sizes, torch.bool, shape)


@ir.lowers(ops.COORDINATES)
def coordinates(selection: ir.Value, shape: Sequence[Any], count: Any) -> ir.Value:
    shape, count = _simplified(shape), ir.simplify(count)
    size, strides = [count, sympy.Integer(len(shape))], [sympy.S.One, count]
    if not shape:
        return ir.empty(size, strides, torch.int64, selection.get_device())
    kernel = cpp.coordinates(shape, count)
    inputs = [ir.contiguous(selection)]
    return ir.produce(_emit(kernel), inputs, kernel.sizes, torch.int64, size, strides)


@ir.lowers(ops.COMPRESS)
def compress(selection: ir.Value, source: ir.Value, dim: int, ndim: int, count: Any) -> ir.Value:
    source, count = ir.stored(source), ir.simplify(count)
    kernel = cpp.move("compress", _rows(source, dim, ndim), count)
    shape = packed_shape(_simplified(source.get_size()), dim, ndim, count)
    inputs = [ir.contiguous(selection), source]
    return ir.produce(_emit(kernel), inputs, kernel.sizes, source.get_dtype(), shape)


@ir.lowers(ops.EXPAND)
def expand(selection: ir.Value, values: ir.Value, base: ir.Value, dim: int, ndim: int) -> ir.Value:
    result = ir.fresh_copy(base)
    kernel = cpp.move("expand", _rows(result, dim, ndim), ir.simplify(values.get_size()[dim]))
    inputs = [ir.contiguous(selection), ir.contiguous(values), result]
    ir.mutate(_emit(kernel), inputs, kernel.sizes)
    return result


ir.always_call_eagerly(ops.BROADCAST_INDICES)
