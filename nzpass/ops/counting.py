"""tally, repeat and histogram: the primitives for tensors of counts, where a mask has bits."""

from typing import Any

import torch
from torch import Tensor

from nzpass.ops.checks import MOST
from nzpass.ops.selection import require

# The places in a tally.
TOTAL, SMALLEST, LARGEST = range(3)


INTEGERS = (torch.uint8, torch.int8, torch.int16, torch.int32, torch.int64)


@torch.library.custom_op("nzpass::tally", mutates_args=())
def tally(counts: Tensor) -> Tensor:
    """Three int64 values: the total, the least of 0 and the counts, the greatest of -1 and them.

    A total that might not fit is the largest int64.
    """
    _tallied(counts)
    padded = torch.cat([counts.reshape(-1).long(), counts.new_zeros(1, dtype=torch.int64)])
    total, smallest = padded.sum(), padded.min()
    padded[-1] = -1
    fits = padded.max() <= MOST // max(counts.numel(), 1)
    return torch.stack([total.where(fits, MOST), smallest, padded.max()])


@tally.register_fake
def _tallied(counts: Tensor) -> Tensor:
    require(counts.dtype in INTEGERS, "counts are integers")
    return counts.new_empty(3, dtype=torch.int64)


@torch.library.custom_op("nzpass::repeat", mutates_args=())
def repeat(summary: Tensor, counts: Tensor, source: Tensor | None, dim: int, total: int) -> Tensor:
    """Each row of `source` as often as its count, contiguous; without a source, its number.

    `summary` is the tally of the counts, and `total` its total.
    """
    _repeated(summary, counts, source, dim, total)
    numbers = torch.repeat_interleave(counts)
    if len(numbers) != total:
        raise RuntimeError("nzpass: the total does not match the counts")
    return numbers if source is None else source.index_select(dim, numbers).contiguous()


@repeat.register_fake
def _repeated(
    summary: Tensor, counts: Tensor, source: Tensor | None, dim: int, total: int
) -> Tensor:
    require(summary.dtype == torch.int64 and summary.shape == (3,), "this is not a tally")
    require(
        counts.dtype in INTEGERS[3:] and counts.dim() == 1, "repeats are int32 or int64, in 1-d"
    )
    require(0 <= dim < (counts if source is None else source).dim(), f"there is no dimension {dim}")
    if source is None:
        return counts.new_empty(total)
    require(source.shape[dim] == counts.shape[0], "there has to be one count for each row")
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
    _binned(bins, weights, size)
    weights = torch.ones_like(bins, dtype=torch.int64) if weights is None else weights
    inside = (bins >= 0) & (bins.long() < size)
    return weights.new_zeros(size).index_add_(0, bins[inside].long(), weights[inside])


@histogram.register_fake
def _binned(bins: Tensor, weights: Tensor | None, size: int) -> Tensor:
    require(bins.dtype in INTEGERS and bins.dim() == 1, "bins are integers, in 1-d")
    if weights is not None:
        cause = "there has to be one float32 or float64 weight for each bin"
        require(weights.dtype in (torch.float32, torch.float64) and weights.dim() == 1, cause)
        require(weights.shape[0] == bins.shape[0], cause)
    return bins.new_empty(size, dtype=torch.int64 if weights is None else weights.dtype)
