"""Functions whose forward or backward in torch has to know a size, written so that it need not.

They go into Dynamo's graph in place of torch's, where the input's size depends on the data.
"""

from __future__ import annotations

import math
from collections.abc import Callable
from typing import Any

import torch
from torch import Tensor

from nzpass import ops
from nzpass._torch.graphs import tree_leaves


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


# Each takes a real floating-point input.
FUNCTIONS: dict[str, Callable[..., Any]] = {
    f.__name__: f for f in (var, std, var_mean, std_mean, logsumexp)
}
