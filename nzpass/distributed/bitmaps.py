"""Gathers a mask at one bit an element."""

import math
from typing import Any

import torch
from torch import Tensor

from nzpass import ops
from nzpass.distributed import shards
from nzpass.distributed.ranks import Ranks
from nzpass.distributed.shards import layout_of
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


def gather_bitmap(tensor: Any) -> Any:
    """`tensor != 0`, replicated. Each rank tests its own shard."""
    layout, local = layout_of(tensor), tensor.detach().to_local()
    largest = layout.largest_shard(tensor.shape)
    length = math.prod(largest)
    selection = ops.SCAN(shards.padded(local if local.dtype == torch.bool else local != 0, largest))
    words = Ranks(tensor, layout.sharding_axes()).gather(selection[: (length + WORD - 1) // WORD])

    bits = ops.UNPACK(words.view(-1), [*words.shape[:-1], words.shape[-1] * WORD])
    pieces = bits.narrow(-1, 0, length).unflatten(-1, largest)
    whole = shards.interleaved(pieces, layout).reshape(
        [n * layout.shard_count(d) for d, n in enumerate(largest)]
    )
    for dim, size in enumerate(tensor.shape):
        whole = _unpadded(whole, layout, dim, size)
    return shards.wrap(whole, tensor, layout.replicated(), tensor.shape)
