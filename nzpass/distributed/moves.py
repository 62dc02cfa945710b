"""Moves a DTensor from one layout to another."""

import dataclasses
import math
from collections.abc import Sequence
from typing import Any

import torch
from torch import Tensor

from nzpass import ops
from nzpass._torch import dtensors
from nzpass.distributed import shards
from nzpass.distributed.ranks import Ranks
from nzpass.distributed.shards import Dims, coordinate_of, layout_of, wrap
from nzpass.layout import Layout
from nzpass.ops.selection import WORD


def _unpadded(whole: Tensor, layout: Layout, dim: int, size: int) -> Tensor:
    """Drops the padding from the shards of one dimension, which lie end to end."""
    if len(layout.dims[dim]) <= 1:
        return whole.narrow(dim, 0, size)
    place = torch.arange(size, device=whole.device)
    length, shard = torch.full_like(place, size), torch.zeros_like(place)
    for ranks in map(layout.axis_size, layout.dims[dim]):
        piece = (length + ranks - 1) // ranks
        skipped = place // piece
        shard, place = shard * ranks + skipped, place - skipped * piece
        length = torch.minimum(piece, length - skipped * piece)
    return whole.index_select(dim, shard * (whole.shape[dim] // layout.shard_count(dim)) + place)


def _joined(pieces: Tensor, layout: Layout, shape: Sequence[Any]) -> Tensor:
    """One tensor, of the padded shards that have been gathered over the axes of `layout`."""
    largest = pieces.shape[len(layout.sharding_axes()) :]
    sizes = [size * layout.shard_count(dim) for dim, size in enumerate(largest)]
    whole = shards.interleaved(pieces, layout).reshape(sizes)
    for dim, size in enumerate(shape):
        whole = _unpadded(whole, layout, dim, size) if layout.dims[dim] else whole
    return whole


def gather_bitmap(tensor: Any) -> Any:
    """`tensor != 0`, replicated. Each rank tests its own shard, and sends one bit an element."""
    layout, local = layout_of(tensor), tensor.detach().to_local()
    largest = layout.largest_shard(tensor.shape)
    length = math.prod(largest)
    selection = ops.SCAN(shards.padded(local if local.dtype == torch.bool else local != 0, largest))
    words = Ranks(tensor, layout.sharding_axes()).gather(selection[: (length + WORD - 1) // WORD])
    bits = ops.UNPACK(words.view(-1), [*words.shape[:-1], words.shape[-1] * WORD])
    whole = _joined(bits.narrow(-1, 0, length).unflatten(-1, largest), layout, tensor.shape)
    return wrap(whole, tensor, layout.replicated(), tensor.shape)


def _gathered(tensor: Any, dims: list[int]) -> Any:
    """DTensor's own gather would compile apart for lengths that the ranks divide evenly."""
    layout, local = layout_of(tensor), tensor.to_local()
    left = layout.replicated(dims)
    moved = layout.replicated([d for d in range(tensor.dim()) if d not in dims])
    shape = [size if d in dims else local.shape[d] for d, size in enumerate(tensor.shape)]
    padded = shards.padded(local, moved.largest_shard(shape))
    pieces = Ranks(tensor, moved.sharding_axes()).gather(padded)
    return wrap(_joined(pieces, moved, shape), tensor, left, tensor.shape)


def redistribute(tensor: Any, dims: Dims) -> Any:
    """`tensor`, reduced, and with its dimensions sharded over the axes in `dims`."""
    layout = layout_of(tensor)
    wanted = layout.with_dims(dims)
    changed = [d for d, axes in enumerate(layout.dims) if axes and axes != wanted.dims[d]]
    if wanted == layout:
        return tensor
    if changed and not layout.partial and dtensors.is_regular(tensor):
        return redistribute(_gathered(tensor, changed), dims)
    summed = tensor.dtype == torch.bool and layout.partial
    if not summed and (carrier := dtensors.CARRIERS.get(tensor.dtype)):
        local = tensor.to_local().to(carrier)  # converting the DTensor would reduce it
        carried = dtensors.from_local(local, tensor.device_mesh, tensor.placements, tensor.shape)
        return redistribute(carried, dims).to(tensor.dtype)
    return tensor.redistribute(placements=wanted.to_placements())


def plain(tensor: Any) -> Tensor:
    """The whole of a DTensor, as a plain tensor."""
    return redistribute(tensor, [()] * tensor.dim()).to_local()


# For the reductions that do not give a value back if every rank holds it, what the others hold.
_NEUTRAL = {"sum": 0, "bxor": 0, "product": 1}


class _Neutral(torch.autograd.Function):
    """A rank's part of a value that another holds. Each part has the value's gradient."""

    @staticmethod
    def forward(ctx: Any, local: Tensor, neutral: int | None) -> Tensor:
        return local.clone() if neutral is None else torch.full_like(local, neutral)

    @staticmethod
    def backward(ctx: Any, grad: Tensor) -> tuple[Tensor, None]:  # type: ignore[override]
        return grad, None


def arranged(tensor: Any, dims: Dims, partial: Sequence[tuple[str, str]]) -> Any:
    """`tensor`, sharded as `dims` says, and as if it were still to be reduced over `partial`."""
    tensor = redistribute(tensor, dims)
    if not partial:
        return tensor
    layout = dataclasses.replace(layout_of(tensor), partial=tuple(partial))
    place = coordinate_of(tensor)
    neutral = next((_NEUTRAL[op] for axis, op in partial if op in _NEUTRAL and place[axis]), None)
    return wrap(_Neutral.apply(tensor.to_local(), neutral), tensor, layout, tensor.shape)


def write_back(target: Any, written: Any) -> None:
    """Copies `written`, which is reduced, into `target`, which keeps its layout."""
    layout = layout_of(target)
    if dtensors.is_regular(target):
        target.copy_(arranged(written, layout.dims, layout.partial))
    else:
        target.copy_(written.redistribute(placements=target.placements))
