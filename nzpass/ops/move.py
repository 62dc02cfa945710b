"""compress and expand, each the other's adjoint.

The selection covers `ndim` dimensions of the full tensor, from `dim` on. In the packed tensor
they are one dimension, of the selected elements.
"""

import math
from collections.abc import Sequence
from typing import Any

import torch
from torch import Tensor

from nzpass.ops.selection import bits_of, check_count, require, require_selection


def packed_shape(full: Sequence[Any], dim: int, ndim: int, count: Any) -> list[Any]:
    return [*full[:dim], count, *full[dim + ndim :]]


def _require_masked(selection: Tensor, full: Tensor, dim: int, ndim: int) -> None:
    inside = dim >= 0 and ndim >= 1 and dim + ndim <= full.dim()
    require(inside, f"a {full.dim()}-d tensor has no {ndim} dimensions from {dim}")
    require(selection.device == full.device, "the selection is on another device than its tensor")
    require_selection(selection, full.shape[dim : dim + ndim])


def compressed(selection: Tensor, source: Tensor, dim: int, ndim: int, count: int) -> Tensor:
    """The unwritten result of a compress."""
    _require_masked(selection, source, dim, ndim)
    return source.new_empty(packed_shape(source.shape, dim, ndim, count))


def expanded(selection: Tensor, values: Tensor, base: Tensor, dim: int, ndim: int) -> Tensor:
    """The unwritten result of an expand."""
    _require_masked(selection, base, dim, ndim)
    cause = "the values do not have the dtype, the device and the rows of the base"
    alike = (values.dtype, values.device) == (base.dtype, base.device)
    require(alike and values.dim() == base.dim() - ndim + 1, cause)
    wanted = packed_shape(base.shape, dim, ndim, values.shape[dim])
    for size, other in zip(values.shape, wanted, strict=True):
        require(size == other, cause)
    return torch.empty_like(base)


def mask_of(selection: Tensor, full: Tensor, dim: int, ndim: int) -> Tensor:
    _require_masked(selection, full, dim, ndim)
    shape = full.shape[dim : dim + ndim]
    return bits_of(selection, math.prod(shape)).view(shape)


def _key(selection: Tensor, full: Tensor, dim: int, ndim: int, count: int) -> tuple[Any, ...]:
    """The subscript of `full` that picks the selected elements."""
    mask = mask_of(selection, full, dim, ndim)
    check_count(int(mask.count_nonzero()), count)
    return (*[slice(None)] * dim, mask)


@torch.library.custom_op("nzpass::compress", mutates_args=())
def compress(selection: Tensor, source: Tensor, dim: int, ndim: int, count: int) -> Tensor:
    """The `count` selected elements or rows of `source`, contiguous."""
    return source[_key(selection, source, dim, ndim, count)].contiguous()


compress.register_fake(compressed)


@torch.library.custom_op("nzpass::expand", mutates_args=())
def expand(selection: Tensor, values: Tensor, base: Tensor, dim: int, ndim: int) -> Tensor:
    """A copy of `base` with `values` in the selected places."""
    result = expanded(selection, values, base, dim, ndim).copy_(base)
    result[_key(selection, base, dim, ndim, values.shape[dim])] = values
    return result


expand.register_fake(expanded)


def register_adjoints(compress: Any, expand: Any) -> None:
    def save_compress(ctx: Any, inputs: tuple[Any, ...], output: Tensor) -> None:
        selection, source, ctx.dim, ctx.ndim, _ = inputs
        ctx.save_for_backward(selection)
        ctx.shape = source.shape

    def compress_backward(ctx: Any, grad: Tensor) -> tuple[Tensor | None, ...]:
        (selection,) = ctx.saved_tensors
        spread = expand(selection, grad, grad.new_zeros(ctx.shape), ctx.dim, ctx.ndim)
        return None, spread, None, None, None

    def save_expand(ctx: Any, inputs: tuple[Any, ...], output: Tensor) -> None:
        selection, values, _, ctx.dim, ctx.ndim = inputs
        ctx.save_for_backward(selection)
        ctx.count = values.shape[ctx.dim]

    def expand_backward(ctx: Any, grad: Tensor) -> tuple[Tensor | None, ...]:
        (selection,) = ctx.saved_tensors
        selected = compress(selection, grad, ctx.dim, ctx.ndim, ctx.count)
        others = expand(selection, torch.zeros_like(selected), grad, ctx.dim, ctx.ndim)
        return None, selected, others, None, None

    compress.register_autograd(compress_backward, setup_context=save_compress)
    expand.register_autograd(expand_backward, setup_context=save_expand)


register_adjoints(compress, expand)

# For where Inductor has found that an expand may write into the base itself.
for _name in ("nzpass::_expand_", "nzpass::_expand_static_"):
    torch.library.define(
        _name,
        "(Tensor selection, Tensor values, Tensor(a!) base, SymInt dim, SymInt ndim) -> Tensor(a!)",
    )
    torch.library.register_fake(_name, lambda selection, values, base, dim, ndim: base)
