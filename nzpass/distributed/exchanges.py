"""The plans that move less than a redistribute: bits, kept values, or one number."""

import dataclasses
import itertools
import math
from collections.abc import Sequence
from typing import Any

import torch
import torch.nn.functional as F
from torch import Tensor

from nzpass import ops
from nzpass._torch import dtensors
from nzpass._torch.nodes import check
from nzpass.distributed import shards
from nzpass.distributed.shards import layout_of, shape_of
from nzpass.layout import Layout
from nzpass.ops.move import packed_shape
from nzpass.ops.selection import WORD


class _Gather(torch.autograd.Function):
    """Gathers along one mesh axis. Every rank gets the same gradient, and takes its own part."""

    @staticmethod
    def forward(ctx: Any, local: Tensor, mesh: Any, axis: int) -> Tensor:
        ctx.own = mesh.get_coordinate()[axis]
        return dtensors.all_gather(local, mesh, axis)

    @staticmethod
    def backward(ctx: Any, grad: Tensor) -> tuple[Tensor, None, None]:  # type: ignore[override]
        return grad[ctx.own], None, None


def _gather(local: Tensor, like: Any, axes: Sequence[str]) -> Tensor:
    """Every rank's `local`, behind one new dimension for each of `axes`."""
    for axis in reversed(axes):
        local = _Gather.apply(local, like.device_mesh, layout_of(like).axis_names.index(axis))
    return local


def _padded(local: Tensor, shape: Sequence[int]) -> Tensor:
    missing = [full - size for full, size in zip(shape, shape_of(local), strict=True)]
    if not any(missing):
        return local
    if local.numel() == 0:
        return local.new_zeros(shape)
    return F.pad(local, [side for extra in reversed(missing) for side in (0, extra)])


def _interleaved(pieces: Tensor, layout: Layout) -> Tensor:
    """From [*axes, *shard] to [*axes of dimension 0, its shard, *axes of dimension 1, ...]."""
    axes = layout.sharding_axes()
    order = [
        place
        for dim, own_axes in enumerate(layout.dims)
        for place in (*map(axes.index, own_axes), len(axes) + dim)
    ]
    return pieces.permute(order)


def _real_runs(layout: Layout, dim: int, size: int, padded: int) -> list[list[int]]:
    """The [begin, end) runs that are not padding, in shards of one dimension laid end to end."""
    axes, runs = layout.dims[dim], [[0, 0]]
    places = itertools.product(*(range(layout.axis_size(axis)) for axis in axes))
    for number, place in enumerate(places):
        _, length = layout.extent(dim, size, dict(zip(axes, place, strict=True)))
        if runs[-1][1] == number * padded:
            runs[-1][1] += length
        elif length:
            runs.append([number * padded, number * padded + length])
    return runs


def gather_bitmap(tensor: Any) -> Any:
    """`tensor != 0`, replicated. Each rank tests its own shard, and sends one bit an element."""
    layout, shape = layout_of(tensor), shape_of(tensor)
    largest, axes = layout.largest_shard(shape), layout.sharding_axes()
    length = math.prod(largest)
    local = tensor.detach().to_local()
    selection = ops.SCAN(_padded(local if local.dtype == torch.bool else local != 0, largest))
    words = _gather(selection[: -(-length // WORD)], tensor, axes)

    bits = ops.UNPACK(words.view(-1), [*words.shape[:-1], words.shape[-1] * WORD])
    pieces = bits[..., :length].unflatten(-1, largest)
    whole = _interleaved(pieces, layout).reshape(
        [n * layout.shard_count(d) for d, n in enumerate(largest)]
    )
    for dim, size in enumerate(shape):
        parts = [
            whole.narrow(dim, a, b - a) for a, b in _real_runs(layout, dim, size, largest[dim])
        ]
        whole = parts[0] if len(parts) == 1 else torch.cat(parts, dim)
    return shards.wrap(whole, tensor, layout.replicated(), shape)


def runs_of(layout: Layout, shape: Sequence[int]) -> tuple[list[int], torch.dtype]:
    """How a shard of a sharded mask divides into runs that are contiguous in the whole mask.

    Gives the shape of the runs, which is the shard's up to its last sharded dimension, and a
    dtype that holds the count of one.
    """
    last = max(dim for dim, axes in enumerate(layout.dims) if axes)
    largest = layout.largest_shard(shape)
    length = math.prod(largest[last:])
    dtypes = (torch.uint8, torch.int32, torch.int64)
    return largest[:last], next(dtype for dtype in dtypes if length <= torch.iinfo(dtype).max)


def gather_kept(source: Any, mask: Any, dim: int, ndim: int) -> Any:
    """`source[..., mask]`. Each rank selects from its own shard, and sends the kept values."""
    layout, shape, masked = layout_of(source), shape_of(source), slice(dim, dim + ndim)
    mask_layout = layout.with_dims(layout.dims[masked])
    axes = mask_layout.sharding_axes()
    keep = shards.local_mask(mask, source, dim, ndim)
    kept = source.to_local()[(*[slice(None)] * dim, keep)].movedim(dim, 0)

    runs, dtype = runs_of(mask_layout, shape[masked])
    own_counts = (
        keep.flatten(len(runs)).sum(-1) if runs else keep.new_full((), kept.shape[0], dtype=dtype)
    )
    counts = _gather(_padded(own_counts.to(dtype), runs), source, axes).long()
    per_rank = counts.view(math.prod(counts.shape[: len(axes)]), -1)
    totals = per_rank.sum(1)
    most = totals.max().item()
    check(most >= kept.shape[0])
    padding = kept.new_zeros(most - kept.shape[0], *kept.shape[1:])
    gathered = _gather(torch.cat([kept, padding]), source, axes).flatten(0, len(axes) - 1)

    if not runs:  # the ranks' values follow one another
        result = gathered[torch.arange(most, device=totals.device) < totals[:, None]]
    else:
        ranks = torch.arange(len(totals), device=totals.device)[:, None]
        starts = (per_rank.cumsum(1) - per_rank + ranks * most).view(counts.shape)
        run_layout = mask_layout.with_dims(mask_layout.dims[: len(runs) + 1])
        starts, lengths = (
            _interleaved(t[..., None], run_layout).flatten() for t in (starts, counts)
        )
        ends = lengths.cumsum(0)
        total = totals.sum().item()
        check(total >= 0)
        places = torch.arange(total, device=totals.device)
        shifts = (starts - (ends - lengths))[torch.searchsorted(ends, places, right=True)]
        result = gathered.flatten(0, 1)[places + shifts]

    result_layout = layout.with_dims(packed_shape(layout.dims, dim, ndim, ()))
    return shards.wrap(
        result.movedim(0, dim), source, result_layout, packed_shape(shape, dim, ndim, 0)
    )


def _all_reduce(local: Tensor, like: Any, axes: Sequence[str], left: Sequence[str] = ()) -> Any:
    """The sum over `axes` of a 0-d tensor, but left Partial over those in `left`."""

    def partial(axes: Sequence[str]) -> tuple[Any, ...]:
        pending = tuple((axis, "sum") for axis in axes)
        return dataclasses.replace(layout_of(like), dims=(), partial=pending).to_placements()

    summand = type(like).from_local(local, like.device_mesh, partial(axes))
    return summand.redistribute(placements=partial(left))


def count_selected(mask: Any) -> int:
    """How many elements of `mask` are not zero. Each rank sends its own count."""
    own = ops.SCAN(mask.detach().to_local() != 0)[-1]
    return _all_reduce(own, mask, layout_of(mask).sharding_axes()).to_local().item()


def sum_selected(
    source: Any, mask: Any, dim: int, ndim: int, mean: bool, left: Sequence[str]
) -> Any:
    """`source[..., mask].sum()` or `.mean()`. Each rank sends its own sum, and count.

    Over the axes in `left` the result stays Partial, as DTensor's own sum would leave it.
    """
    layout, local = layout_of(source), source.to_local()
    keep = shards.local_mask(mask, source, dim, ndim)
    spread = keep[(..., *[None] * (source.dim() - dim - ndim))]
    dtype = local.new_empty(0).sum().dtype
    wide = torch.promote_types(dtype, torch.float32) if dtype.is_floating_point else dtype
    # Not local * keep, which would let a NaN that is not selected into the sum.
    own = torch.where(spread, local, local.new_zeros(())).sum(dtype=wide)
    if mean:
        count = _all_reduce(keep.sum(), source, layout.sharding_axes(range(dim, dim + ndim)))
        own = own / (count.to_local() * math.prod(packed_shape(shape_of(source), dim, ndim, 1)))
    return _all_reduce(own, source, layout.sharding_axes(), left).to(dtype)
