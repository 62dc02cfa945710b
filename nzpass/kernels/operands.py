"""Describes stored tensors of Inductor's IR to the kernel generators."""

from collections.abc import Sequence
from typing import Any

import sympy
import torch

from nzpass._torch import ir
from nzpass.kernels.strides import Dims, Operand, Rows
from nzpass.ops.predicate import Predicate, sets_of
from nzpass.ops.selection import BLOCK, BLOCK_WORDS

Shape = list[sympy.Expr]


def simplified(sizes: Sequence[Any]) -> list[sympy.Expr]:
    return [ir.simplify(size) for size in sizes]


def selection_shape(length: sympy.Expr) -> list[sympy.Expr]:
    return [(BLOCK_WORDS + 1) * ir.ceil_div(length, BLOCK) + 1]


def dims_of(tensor: ir.Value, part: slice = slice(None)) -> Dims:
    return Dims.merged(simplified(tensor.get_size()[part]), simplified(tensor.get_stride()[part]))


def rows_of(tensor: ir.Value, dim: int, ndim: int) -> Rows:
    parts = slice(dim), slice(dim, dim + ndim), slice(dim + ndim, None)
    return Rows(tensor.get_dtype(), *(dims_of(tensor, part) for part in parts))


def flat(tensor: ir.Value) -> ir.Value:
    """The elements in row-major order, stored in one contiguous dimension."""
    tensor = ir.contiguous(tensor)
    return ir.stored(ir.lower(torch.ops.aten.view.default, tensor, [tensor.get_numel()]))


def operands_of(
    tensors: Sequence[ir.Value], predicate: Predicate, shape: Shape
) -> tuple[list[ir.Value], list[Operand]]:
    """A predicate's tensors, stored, and their layouts. A set is flat, and does not broadcast."""
    sets = sets_of(predicate)
    stored = [flat(t) if n in sets else ir.stored(t) for n, t in enumerate(tensors)]
    shapes = [simplified(t.get_size()) if n in sets else shape for n, t in enumerate(stored)]
    return stored, list(map(_operand_of, stored, shapes))


def rows_under(tensor: ir.Value, ndim: int, shape: Shape) -> Rows:
    """`tensor`, broadcast to `shape`, whose first size stands for `ndim` of its dimensions."""
    masked = dims_of(tensor, slice(ndim)) if ndim else Dims.merged(shape[:1], [sympy.S.Zero])
    inner = _operand_of(tensor, shape[1:], ndim).dims
    return Rows(tensor.get_dtype(), Dims.merged([], []), masked, inner)


def _operand_of(tensor: ir.Value, shape: Sequence[sympy.Expr], first: int = 0) -> Operand:
    """The dimensions of `tensor` from `first` on, broadcast to `shape`."""
    own = zip(
        simplified(tensor.get_size()[first:]), simplified(tensor.get_stride()[first:]), strict=True
    )
    strides = [sympy.S.Zero if size == 1 else stride for size, stride in own]
    strides = [sympy.S.Zero] * (len(shape) - len(strides)) + strides
    return Operand(tensor.get_dtype(), Dims.merged(shape, strides))


def writable(base: ir.Value, in_place: bool) -> tuple[ir.Value, bool]:
    """The buffer that a kernel writes its rows into, and whether it has to zero the others."""
    if ir.is_zeros(base):  # Inductor's own fill is one more pass, and faults pages in one by one
        return ir.contiguous(ir.empty(base, base.get_dtype(), base.get_size())), True
    return ir.stored(base) if in_place else ir.fresh_copy(base), False
