"""Reductions over a dimension of which each rank holds a part, which may be empty."""

from typing import Any

import torch
from torch import Tensor

from nzpass.distributed.ranks import Ranks
from nzpass.ops.formulas import identity


def widened(dtype: torch.dtype) -> torch.dtype:
    """What a sum or product of this dtype is accumulated and sent in."""
    exact = not (dtype.is_floating_point or dtype.is_complex)
    return torch.int64 if exact else torch.promote_types(dtype, torch.float32)


def total(ranks: Ranks, local: Tensor, dims: list[int], dtype: torch.dtype) -> Tensor:
    return ranks.sum(local.to(dtype).sum(dims, keepdim=True, dtype=widened(dtype))).to(dtype)


class _Reduced(torch.autograd.Function):
    """A result, with its derivative for each element.

    The forward finds those: a collective in a backward that did not use the gradient would go
    wherever each rank's partitioner put it.
    """

    @staticmethod
    def forward(ctx: Any, local: Tensor, result: Tensor, slopes: Tensor) -> Tensor:
        ctx.save_for_backward(slopes)
        return result.clone()

    @staticmethod
    def backward(ctx: Any, grad: Tensor) -> Any:  # type: ignore[override]
        (slopes,) = ctx.saved_tensors
        return torch.where(slopes == 0, 0, grad * slopes.conj()), None, None


def _is_tracked(local: Tensor) -> bool:
    return local.requires_grad and torch.is_grad_enabled()


def _product(ranks: Ranks, local: Tensor, dims: list[int]) -> Tensor:
    for dim in dims:
        local = local.prod(dim, keepdim=True)
    return ranks.stack(local).prod(0)


def product(ranks: Ranks, local: Tensor, dims: list[int], dtype: torch.dtype) -> Tensor:
    local = local.to(dtype).to(widened(dtype))
    result = _product(ranks, local.detach(), dims)
    if _is_tracked(local):
        factors, zero = local.detach().masked_fill(local == 0, 1), (local == 0).long()
        other_zeros = ranks.sum(zero.sum(dims, keepdim=True)) - zero
        others = (_product(ranks, factors, dims) / factors).masked_fill(other_zeros > 0, 0)
        result = _Reduced.apply(local, result, others)
    return result.to(dtype)


def matches(values: Tensor, extreme: Tensor) -> Tensor:
    return (values == extreme) | (values.isnan() & extreme.isnan())


def with_place(local: Tensor, dim: int, fill: Any = -0.0) -> Tensor:
    """`local` with one more place, for what this rank lacks. Adding -0.0 changes no value."""
    shape = [1 if d == dim % local.dim() else n for d, n in enumerate(local.shape)]
    return torch.cat([local, local.new_full(shape, fill)], dim)


def extreme(ranks: Ranks, local: Tensor, dims: list[int], dim: int, largest: bool) -> Tensor:
    """The largest or smallest value. Equal ones share its gradient, whichever rank has them."""
    reduce = torch.amax if largest else torch.amin
    padded = with_place(local.detach(), dim, identity(reduce.__name__, local.dtype))
    result = reduce(ranks.stack(reduce(padded, tuple(dims), keepdim=True)), 0)
    return taken_from_equals(ranks, local, result, dims)


def taken_from_equals(ranks: Ranks, local: Tensor, result: Tensor, dims: list[int]) -> Tensor:
    """`result`, whose gradient goes in equal shares to the elements that equal it."""
    if not _is_tracked(local):
        return result
    equal = matches(local, result)
    shares = equal.to(widened(local.dtype)) / ranks.sum(equal.sum(dims, keepdim=True))
    return _Reduced.apply(local, result, shares)
