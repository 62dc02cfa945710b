"""What the report says of a plan: the bytes that one rank sends, if the collectives are rings.

An all-gather over w ranks sends a shard w - 1 times, and an all-reduce sends 2 (w - 1) / w of
it. Shards count as the largest, to which they are padded. A mask is taken to select half.
"""

import math
from collections.abc import Sequence
from typing import Any

import torch

from nzpass._torch.symbols import typical_size
from nzpass.distributed.rows import runs_of
from nzpass.distributed.shards import layout_of
from nzpass.layout import Layout
from nzpass.ops.selection import WORD
from nzpass.report import Collective

DENSITY = 0.5
DISTINCT = 1024  # how many bins or distinct values a report reckons with


def typical(shape: Sequence[Any]) -> list[int]:
    return [typical_size(size) or 0 for size in shape]


def gathers(what: str, layout: Layout, axes: Sequence[str], size: float) -> list[Collective]:
    collectives = []
    for axis in reversed(axes):
        ranks = layout.axis_size(axis)
        collectives.append(Collective("all_gather", what, axis, math.ceil((ranks - 1) * size)))
        size *= ranks
    return collectives


def reductions(what: str, layout: Layout, axes: Sequence[str], size: int) -> list[Collective]:
    shares = {axis: 2 - 2 / layout.axis_size(axis) for axis in axes}
    return [Collective("all_reduce", what, axis, math.ceil(shares[axis] * size)) for axis in axes]


def redistribute(what: str, tensor: Any, wanted: Layout) -> list[Collective]:
    layout, shape = layout_of(tensor), typical(tensor.shape)
    size = math.prod(layout.largest_shard(shape)) * tensor.dtype.itemsize
    gathered = [axis for axis in layout.sharding_axes() if axis not in wanted.sharding_axes()]
    reduced = [axis for axis, _ in layout.partial]
    return reductions(what, layout, reduced, size) + gathers(what, layout, gathered, size)


def gather_bitmap(what: str, tensor: Any) -> list[Collective]:
    layout, shape = layout_of(tensor), typical(tensor.shape)
    size = -(-math.prod(layout.largest_shard(shape)) // WORD) * WORD // 8
    return gathers(f"the bitmap of {what}", layout, layout.sharding_axes(), size)


def gather_counts(mask: Layout, shape: Sequence[Any]) -> list[Collective]:
    runs, dtype = runs_of(mask, typical(shape))
    size = math.prod(runs) * dtype.itemsize
    return gathers("the counts", mask, mask.sharding_axes(), size)


def gather_kept(mask: Layout, shape: Sequence[Any], row: int, dtype: torch.dtype) -> list[Any]:
    size = math.prod(mask.largest_shard(typical(shape))) * DENSITY * row * dtype.itemsize
    return gathers("the kept values (taken as half)", mask, mask.sharding_axes(), size)
