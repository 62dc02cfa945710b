"""tally, repeat and histogram: the primitives for tensors of counts, where a mask has bits."""

from typing import Any

import torch
from torch import Tensor

from nzpass.ops.checks import MOST

# The places in a tally.
TOTAL, SMALLEST, LARGEST = range(3)


@torch.library.custom_op("nzpass::tally", mutates_args=())
def tally(counts: Tensor) -> Tensor:
    """Three int64 values: the total, the least of 0 and the counts, the greatest of -1 and them.

    A total that might not fit is the largest int64.
    """
    padded = torch.cat([counts.reshape(-1).long(), counts.new_zeros(1, dtype=torch.int64)])
    total, smallest = padded.sum(), padded.min()
    padded[-1] = -1
    fits = padded.max() <= MOST // max(counts.numel(), 1)
    return torch.stack([total.where(fits, MOST), smallest, padded.max()])


@tally.register_fake
def _(counts: Tensor) -> Tensor:
    return counts.new_empty(3, dtype=torch.int64)


@torch.library.custom_op("nzpass::repeat", mutates_args=())
def repeat(summary: Tensor, counts: Tensor, source: Tensor | None, dim: int, total: int) -> Tensor:
    """Each row of `source` as often as its count, contiguous; without a source, its number.

    `summary` is the tally of the counts, and `total` its total.
    """
    numbers = torch.repeat_interleave(counts)
    if len(numbers) != total:
        raise RuntimeError("nzpass: the total does not match the counts")
    return numbers if source is None else source.index_select(dim, numbers).contiguous()


@repeat.register_fake
def _(summary: Tensor, counts: Tensor, source: Tensor | None, dim: int, total: int) -> Tensor:
    if source is None:
        return counts.new_empty(total)
    return source.new_empty([*source.shape[:dim], total, *source.shape[dim + 1 :]])


def _save_repeat(ctx: Any, inputs: tuple[Any, ...], output: Tensor) -> None:
    summary, counts, source, ctx.dim, ctx.total = inputs
    ctx.save_for_backward(summary, counts)
    ctx.shape = source.shape


def _repeat_backward(ctx: Any, grad: Tensor) -> tuple[Tensor | None, ...]:
    numbers = repeat(*ctx.saved_tensors, None, 0, ctx.total)
    return None, None, grad.new_zeros(ctx.shape).index_add(ctx.dim, numbers, grad), None, None


repeat.register_autograd(_repeat_backward, setup_context=_save_repeat)


@torch.library.custom_op("nzpass::histogram", mutates_args=())
def histogram(bins: Tensor, weights: Tensor | None, size: int) -> Tensor:
    """How often each bin below `size` occurs, or the sum of its weights. Others are left out."""
    weights = torch.ones_like(bins, dtype=torch.int64) if weights is None else weights
    inside = (bins >= 0) & (bins.long() < size)
    return weights.new_zeros(size).index_add_(0, bins[inside].long(), weights[inside])


@histogram.register_fake
def _(bins: Tensor, weights: Tensor | None, size: int) -> Tensor:
    return bins.new_empty(size, dtype=torch.int64 if weights is None else weights.dtype)
