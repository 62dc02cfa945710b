"""compress and expand, each the other's adjoint.

The selection covers `ndim` dimensions of the full tensor, from `dim` on. In the packed tensor
they are one dimension, of the selected elements.
"""

import math
from collections.abc import Sequence
from typing import Any

import torch
from torch import Tensor

from nzpass.ops.selection import bits_of, check_count


def packed_shape(full: Sequence[Any], dim: int, ndim: int, count: Any) -> list[Any]:
    return [*full[:dim], count, *full[dim + ndim :]]


def mask_of(selection: Tensor, full: Tensor, dim: int, ndim: int) -> Tensor:
    if dim < 0 or ndim < 1 or dim + ndim > full.dim():
        raise RuntimeError(f"nzpass: a {full.dim()}-d tensor has no {ndim} dimensions from {dim}")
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


@compress.register_fake
def _(selection: Tensor, source: Tensor, dim: int, ndim: int, count: int) -> Tensor:
    return source.new_empty(packed_shape(source.shape, dim, ndim, count))


@torch.library.custom_op("nzpass::expand", mutates_args=())
def expand(selection: Tensor, values: Tensor, base: Tensor, dim: int, ndim: int) -> Tensor:
    """A copy of `base` with `values` in the selected places."""
    result = base.clone()
    result[_key(selection, base, dim, ndim, values.shape[dim])] = values
    return result


@expand.register_fake
def _(selection: Tensor, values: Tensor, base: Tensor, dim: int, ndim: int) -> Tensor:
    return torch.empty_like(base)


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
