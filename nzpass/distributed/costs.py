"""The cost model: the bytes that one rank sends, if the collectives are rings.

An all-gather over w ranks sends a shard w - 1 times, and an all-reduce sends 2 (w - 1) / w of
it. Shards count as the largest, to which they are padded. A mask is taken to select half.
"""

import math
from collections.abc import Sequence
from typing import Any

from nzpass._torch.symbols import typical_size
from nzpass.distributed.exchanges import runs_of
from nzpass.distributed.shards import layout_of, shape_of
from nzpass.layout import Layout
from nzpass.ops.selection import WORD
from nzpass.report import Collective

DENSITY = 0.5


def total(collectives: Sequence[Collective]) -> int:
    return sum(collective.bytes for collective in collectives)


def _shard_size(tensor: Any, layout: Layout) -> int:
    return math.prod(layout.largest_shard([typical_size(size) or 0 for size in tensor.shape]))


def _gathers(what: str, layout: Layout, axes: Sequence[str], size: float) -> list[Collective]:
    collectives = []
    for axis in reversed(axes):
        ranks = layout.axis_size(axis)
        collectives.append(Collective("all_gather", what, axis, math.ceil((ranks - 1) * size)))
        size *= ranks
    return collectives


def _reductions(what: str, layout: Layout, axes: Sequence[str], size: int) -> list[Collective]:
    shares = {axis: 2 - 2 / layout.axis_size(axis) for axis in axes}
    return [Collective("all_reduce", what, axis, math.ceil(shares[axis] * size)) for axis in axes]


def redistribute(what: str, tensor: Any, wanted: Layout) -> list[Collective]:
    layout = layout_of(tensor)
    size = _shard_size(tensor, layout) * tensor.dtype.itemsize
    gathered = [axis for axis in layout.sharding_axes() if axis not in wanted.sharding_axes()]
    reduced = [axis for axis, _ in layout.partial]
    return _reductions(what, layout, reduced, size) + _gathers(what, layout, gathered, size)


def gather_bitmap(what: str, tensor: Any) -> list[Collective]:
    layout = layout_of(tensor)
    size = -(-_shard_size(tensor, layout) // WORD) * WORD // 8
    return _gathers(f"the bitmap of {what}", layout, layout.sharding_axes(), size)


def gather_kept(source: Any, layout: Layout, masked: range) -> list[Collective]:
    axes = layout.sharding_axes(masked)
    mask_layout = layout.with_dims([layout.dims[d] for d in masked])
    runs, dtype = runs_of(mask_layout, [shape_of(source)[d] for d in masked])
    kept = _shard_size(source, layout) * source.dtype.itemsize * DENSITY
    counts = _gathers("the counts", layout, axes, math.prod(runs) * dtype.itemsize)
    return counts + _gathers("the kept values (taken as half)", layout, axes, kept)


def sum_selected(source: Any, layout: Layout, masked: range, mean: bool) -> list[Collective]:
    size = max(source.dtype.itemsize, 4) if source.is_floating_point() or source.is_complex() else 8
    counts = _reductions("the count", layout, layout.sharding_axes(masked) if mean else [], 8)
    return _reductions("the sum", layout, layout.sharding_axes(), size) + counts


def count_selected(mask: Any) -> list[Collective]:
    return _reductions("the count", layout_of(mask), layout_of(mask).sharding_axes(), 8)
