"""Functions whose forward or backward in torch has to know a size, written so that it need not.

They go into Dynamo's graph in place of torch's, where the input's size depends on the data.
"""

import math
from collections.abc import Callable
from typing import Any

import torch
from torch import Tensor

from nzpass import ops
from nzpass._torch.fakes import tree_leaves, tree_map_only
from nzpass._torch.nodes import check
from nzpass.graph.sizes import memory_order
from nzpass.ops.aten_kernels import like_query


def reduced_dims(input: Tensor, dim: Any) -> list[int]:
    return [d for d in tree_leaves(dim) if d is not None] or list(range(input.dim()))


def _wide(input: Tensor) -> Tensor:
    return input.to(torch.promote_types(input.dtype, torch.float32))


def var_mean(
    input: Tensor,
    dim: Any = None,
    unbiased: Any = None,
    keepdim: bool = False,
    *,
    correction: Any = None,
) -> tuple[Tensor, Tensor]:
    if isinstance(dim, bool):
        dim, unbiased = None, dim
    if correction is None:
        correction = int(unbiased is None or unbiased)
    dims, values = reduced_dims(input, dim), _wide(input)
    mean = values.mean(dims, keepdim=True)
    count = values.new_full((), math.prod(input.shape[d] for d in dims))
    variance = (values - mean).square().sum(dims, keepdim) / (count - correction).clamp(min=0)
    return variance.to(input.dtype), (mean if keepdim else mean.squeeze(dims)).to(input.dtype)


def std_mean(input: Tensor, *args: Any, **kwargs: Any) -> tuple[Tensor, Tensor]:
    variance, mean = var_mean(_wide(input), *args, **kwargs)
    flat = variance == 0  # where eager's gradient is zero
    deviation = variance.masked_fill(flat, 1).sqrt().masked_fill(flat, 0)
    return deviation.to(input.dtype), mean.to(input.dtype)


def var(input: Tensor, *args: Any, **kwargs: Any) -> Tensor:
    return var_mean(input, *args, **kwargs)[0]


def std(input: Tensor, *args: Any, **kwargs: Any) -> Tensor:
    return std_mean(input, *args, **kwargs)[0]


def logsumexp(input: Tensor, dim: Any, keepdim: bool = False) -> Tensor:
    dims, values = reduced_dims(input, dim), _wide(input)
    largest = ops.LARGEST(values.detach(), dims)
    largest = largest.masked_fill(largest.isinf(), 0)
    result = (values - largest).exp().sum(dims, keepdim=True).log() + largest
    return (result if keepdim else result.squeeze(dims)).to(input.dtype)


class _CumulativeSum(torch.autograd.Function):
    generate_vmap_rule = True

    @staticmethod
    def forward(input: Tensor, dim: int) -> Tensor:
        return input.cumsum(dim)

    @staticmethod
    def setup_context(ctx: Any, inputs: Any, output: Any) -> None:
        ctx.dim = inputs[1]

    @staticmethod
    def backward(ctx: Any, grad: Tensor) -> tuple[Tensor, None]:  # type: ignore[override]
        return grad.flip(ctx.dim).cumsum(ctx.dim).flip(ctx.dim), None


def cumsum(input: Tensor, dim: int, dtype: torch.dtype | None = None) -> Tensor:
    wanted, autocasts = dtype or input.dtype, torch.is_autocast_enabled(input.device.type)
    if input.requires_grad and wanted.is_floating_point and not autocasts:
        return _CumulativeSum.apply(input.to(wanted), dim)
    return input.cumsum(dim, dtype=dtype)


def scaled_dot_product_attention(
    query: Tensor,
    key: Tensor,
    value: Tensor,
    attn_mask: Tensor | None = None,
    dropout_p: float = 0.0,
    is_causal: bool = False,
    scale: float | None = None,
    enable_gqa: bool = False,
) -> Tensor:
    """Torch's fused kernel where no gradient is needed, and otherwise the formula."""
    if torch.is_autocast_enabled(device := query.device.type):
        query, key, value, attn_mask = tree_map_only(
            Tensor, _autocast, (query, key, value, attn_mask)
        )
    if enable_gqa:
        key, value = (t.repeat_interleave(query.shape[-3] // t.shape[-3], -3) for t in (key, value))
    batch = torch.broadcast_shapes(query.shape[:-2], key.shape[:-2], value.shape[:-2])
    query = query.expand(*batch, *query.shape[-2:])
    given = [t for t in (query, key, value, attn_mask) if t is not None]
    if not dropout_p and not (torch.is_grad_enabled() and any(t.requires_grad for t in given)):
        return ops.ATTENTION(query, key, value, attn_mask, is_causal, scale)

    with torch.autocast(device, enabled=False):
        scores = (
            _wide(query) @ _wide(key).mT * (query.shape[-1] ** -0.5 if scale is None else scale)
        )
        if is_causal:
            rows, columns = (torch.arange(n, device=query.device) for n in scores.shape[-2:])
            attn_mask = rows[:, None] >= columns
        if attn_mask is not None:
            masks = attn_mask.dtype == torch.bool
            scores = scores.masked_fill(~attn_mask, -torch.inf) if masks else scores + attn_mask
        largest = ops.LARGEST(scores.detach(), [-1])
        weights = (scores - largest.masked_fill(largest == -torch.inf, 0)).exp()
        total = weights.sum(-1, keepdim=True)  # of a row that attends to nothing, the result is 0
        weights = torch.dropout(weights / total.masked_fill(total == 0, 1), dropout_p, True)
        result = (weights @ _wide(value)).to(query.dtype)
    order = memory_order(like_query(query, value).stride())
    return result.permute(order).contiguous().permute([order.index(d) for d in sorted(order)])


def _autocast(tensor: Tensor) -> Tensor:
    eligible = tensor.is_floating_point() and tensor.dtype != torch.float64
    return tensor.to(torch.get_autocast_dtype(tensor.device.type)) if eligible else tensor


def broadcast_count(input: Tensor, dim: int, other: Any) -> Tensor:
    """`input` at a size, or at that of a tensor, in a dimension whose count is that size or 1."""
    count, size = input.shape[dim], other.shape[dim] if isinstance(other, Tensor) else other
    check((count - 1) * (count - size) == 0)
    return input.index_select(dim, torch.arange(size, device=input.device).clamp(max=count - 1))


def broadcast_to_mask(values: Tensor, dim: int, mask: Tensor) -> Tensor:
    """`values` at the count of a mask, in a dimension whose size is that count or 1."""
    return broadcast_count(values, dim, mask.nonzero()[(slice(None), 0, *[None] * (-1 - dim))])


# Each takes a real floating-point input.
FUNCTIONS: dict[str, Callable[..., Any]] = {
    function.__name__: function
    for function in (var, std, var_mean, std_mean, logsumexp, cumsum, scaled_dot_product_attention)
}
ALL = (*FUNCTIONS.values(), broadcast_count, broadcast_to_mask)
