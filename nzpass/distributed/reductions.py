"""Reductions over a dimension of which each rank holds a part, which may be empty."""

from collections.abc import Sequence
from typing import Any

import torch
from torch import Tensor

from nzpass.distributed.ranks import Ranks


def widened(dtype: torch.dtype) -> torch.dtype:
    """What a sum or product of this dtype is accumulated and sent in."""
    exact = not (dtype.is_floating_point or dtype.is_complex)
    return torch.int64 if exact else torch.promote_types(dtype, torch.float32)


def total(ranks: Ranks, local: Tensor, dims: Sequence[int], dtype: torch.dtype) -> Tensor:
    return ranks.sum(local.to(dtype).sum(dims, keepdim=True, dtype=widened(dtype))).to(dtype)


class _Product(torch.autograd.Function):
    """Torch's own derivative has to know whether its input is empty."""

    @staticmethod
    def forward(ctx: Any, ranks: Ranks, local: Tensor, dims: Sequence[int]) -> Tensor:
        ctx.ranks, ctx.dims = ranks, dims
        ctx.save_for_backward(local)
        return _product(ranks, local, dims)

    @staticmethod
    def backward(ctx: Any, grad: Tensor) -> Any:  # type: ignore[override]
        (local,), ranks, dims = ctx.saved_tensors, ctx.ranks, ctx.dims
        factors, zero = local.masked_fill(local == 0, 1), (local == 0).long()
        other_zeros = ranks.sum(zero.sum(dims, keepdim=True)) - zero
        others = (_product(ranks, factors, dims) / factors).masked_fill(other_zeros > 0, 0)
        return None, grad * others.conj(), None


def _product(ranks: Ranks, local: Tensor, dims: Sequence[int]) -> Tensor:
    for dim in dims:
        local = local.prod(dim, keepdim=True)
    return ranks.stack(local).prod(0)


def product(ranks: Ranks, local: Tensor, dims: Sequence[int], dtype: torch.dtype) -> Tensor:
    return _Product.apply(ranks, local.to(dtype).to(widened(dtype)), dims).to(dtype)


def bound(dtype: torch.dtype, largest: bool) -> Any:
    """The largest or the smallest value of a dtype."""
    if dtype.is_floating_point:
        return torch.inf if largest else -torch.inf
    if dtype == torch.bool:
        return largest
    return torch.iinfo(dtype).max if largest else torch.iinfo(dtype).min


def matches(values: Tensor, extreme: Tensor) -> Tensor:
    return (values == extreme) | (values.isnan() & extreme.isnan())


class _Extreme(torch.autograd.Function):
    """The largest or smallest value. Equal ones share its gradient, whichever rank has them."""

    @staticmethod
    def forward(
        ctx: Any, ranks: Ranks, local: Tensor, dims: Sequence[int], dim: int, largest: bool
    ) -> Tensor:
        reduce = torch.amax if largest else torch.amin
        shape = [1 if d == dim else n for d, n in enumerate(local.shape)]
        padded = torch.cat([local, local.new_full(shape, bound(local.dtype, not largest))], dim)
        result = reduce(ranks.stack(reduce(padded, tuple(dims), keepdim=True)), 0)
        ctx.ranks, ctx.dims = ranks, dims
        ctx.save_for_backward(local, result)
        return result

    @staticmethod
    def backward(ctx: Any, grad: Tensor) -> Any:  # type: ignore[override]
        equal = matches(*ctx.saved_tensors)
        share = grad / ctx.ranks.sum(equal.sum(ctx.dims, keepdim=True))
        return None, torch.where(equal, share, 0), None, None, None


def extreme(ranks: Ranks, local: Tensor, dims: Sequence[int], dim: int, largest: bool) -> Tensor:
    return _Extreme.apply(ranks, local, dims, dim, largest)
