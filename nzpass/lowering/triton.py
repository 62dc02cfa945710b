"""The primitives as launches of generated Triton kernels. Inductor allocates every buffer."""

from __future__ import annotations

from collections.abc import Sequence

import sympy
import torch

from nzpass._torch import ir
from nzpass._torch.ir import Value
from nzpass._torch.triton_calls import launch
from nzpass.kernels import triton
from nzpass.lowering.layouts import Shape, dims_of, operand_of, rows_of, selection_shape, simplified
from nzpass.lowering.portable import unpack
from nzpass.ops.move import packed_shape
from nzpass.ops.predicate import Predicate
from nzpass.ops.selection import BLOCK

__all__ = ["compress", "coordinates", "expand", "scan", "select", "unpack"]


def scan(tensors: Sequence[Value], predicate: Predicate, shape: Shape) -> Value:
    tensors, length = [ir.stored(tensor) for tensor in tensors], sympy.Mul(*shape)
    selection = ir.empty(tensors[0], torch.int64, selection_shape(length))
    counts = ir.empty(selection, torch.int32, [ir.ceil_div(length, BLOCK)])
    kernel = triton.scan(predicate, [operand_of(tensor, shape) for tensor in tensors])
    launch(kernel, [*tensors, selection, counts], written=[selection, counts])
    launch(triton.prefix(length), [counts, selection], written=[selection])
    return selection


def select(
    tensors: Sequence[Value], predicate: Predicate, shape: Shape, source: Value
) -> tuple[Value, Value]:
    tensors, length = [ir.stored(tensor) for tensor in tensors], sympy.Mul(*shape)
    source = ir.stored(source)
    operands = [operand_of(tensor, shape) for tensor in tensors]
    kernel = triton.scan(predicate, operands, dims_of(source))
    selection = ir.empty(source, torch.int64, selection_shape(length))
    result = ir.empty(source, source.get_dtype(), [length])
    zeros = ir.pointwise(
        source, torch.int64, [kernel.grid + 1], lambda _: ir.ops.constant(0, torch.int64)
    )
    written = [selection, ir.fresh_copy(zeros), result]
    launch(kernel, [*tensors, *written, source], written)
    return selection, result


def coordinates(selection: Value, shape: Shape, count: sympy.Expr) -> Value:
    result = ir.empty(selection, torch.int64, [count, len(shape)], [1, count])
    launch(triton.coordinates(shape, count), [selection, result], written=[result])
    return result


def _move(direction: str, full: Value, dim: int, ndim: int, count: sympy.Expr) -> triton.Kernel:
    rows = rows_of(full, dim, ndim)
    typical = [ir.typical(dims.numel) for dims in (rows.outer, rows.masked, rows.inner)]
    return triton.move(direction, rows, count, typical)


def compress(selection: Value, source: Value, dim: int, ndim: int, count: sympy.Expr) -> Value:
    source = ir.stored(source)
    shape = packed_shape(simplified(source.get_size()), dim, ndim, count)
    result = ir.empty(source, source.get_dtype(), shape)
    launch(_move("compress", source, dim, ndim, count), [selection, source, result], [result])
    return result


def expand(selection: Value, values: Value, base: Value, dim: int, ndim: int) -> Value:
    result = ir.fresh_copy(base)
    kernel = _move("expand", result, dim, ndim, ir.simplify(values.get_size()[dim]))
    launch(kernel, [selection, ir.contiguous(values), result], written=[result])
    return result
