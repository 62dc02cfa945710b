"""Spells ops that keep pixels apart only for some arguments, with ops that always do."""

from collections.abc import Callable
from typing import Any

import torch
from torch import Tensor

from nzpass.graph.sizes import same_size

aten = torch.ops.aten


def _convolution(
    input: Tensor, weight: Tensor, bias: Any, stride: Any, padding: Any, dilation: Any, *rest: Any
) -> Any:
    """A convolution of 1 x 1 is a matrix product."""
    transposed, _, groups = rest
    ones, zeros = (groups, *weight.shape[2:]), (*padding, transposed)
    if not (all(same_size(n, 1) for n in ones) and all(same_size(n, 0) for n in zeros)):
        return NotImplemented
    steps = list(stride) * (input.dim() - 2) if len(stride) == 1 else stride
    key: Any = (..., *(slice(None, None, step) for step in steps))
    pixels = input[key].movedim(1, -1)
    rows = pixels.flatten(0, -2), weight.flatten(1).t()
    result = torch.mm(*rows) if bias is None else torch.addmm(bias, *rows)
    return result.unflatten(0, pixels.shape[:-1]).movedim(-1, 1)


def _batch_norm(
    input: Tensor, weight: Any, bias: Any, mean: Any, variance: Any, training: bool, *rest: Any
) -> Any:
    """In evaluation it is pointwise."""
    if training or mean is None:
        return NotImplemented
    wide, shape = torch.promote_types(input.dtype, torch.float32), [-1, *[1] * (input.dim() - 2)]
    scale = (variance.to(wide) + rest[-1]).rsqrt() * (1 if weight is None else weight.to(wide))
    result = (input.to(wide) - mean.to(wide).view(shape)) * scale.view(shape)
    result = result if bias is None else result + bias.to(wide).view(shape)
    return result.to(input.dtype), mean, variance


TABLE: dict[Any, Callable[..., Any]] = {
    aten.convolution.default: _convolution,
    # Torch's own asks whether the input is empty. The second result is for its own backward.
    aten.log_sigmoid_forward.default: lambda x: (-aten.softplus(-x, 1, 40), x),
    aten.native_batch_norm.default: _batch_norm,
    aten.cudnn_batch_norm.default: lambda *a: _with_reserve(_batch_norm(*a)),
    aten._native_batch_norm_legit_no_training.default: lambda *a: _batch_norm(
        *a[:5], False, *a[5:]
    ),
}


def _with_reserve(results: Any) -> Any:
    return results if results is NotImplemented else (*results, results[-1])
