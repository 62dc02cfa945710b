"""The rows that one rank keeps of a ragged selection, and what the ranks exchange about them.

A *run* is a part of a rank's shard of the mask that is contiguous in the whole mask. If only the
first dimension is sharded, a rank has one run.
"""

import math
from collections.abc import Sequence
from typing import Any

import torch
from torch import Tensor
from torch.distributions.utils import lazy_property  # functools' locks out ranks that are threads

from nzpass._torch.nodes import check
from nzpass.distributed import moves, shards
from nzpass.distributed.ranks import Ranks, none_of
from nzpass.distributed.shards import Dims, layout_of
from nzpass.graph.sizes import same_size
from nzpass.layout import Layout
from nzpass.ops.move import packed_shape


def runs_of(layout: Layout, shape: Sequence[int]) -> tuple[list[int], torch.dtype]:
    """The shape of the runs of the largest shard, and a dtype that holds the count of one."""
    last = max((dim for dim, axes in enumerate(layout.dims) if axes), default=0)
    if not last:
        return [], torch.int64
    # This guards a dynamic length, since a rank that compiles for a constant one has to agree.
    largest, narrow = layout.largest_shard(shape), (torch.uint8, torch.int32)
    length = math.prod(largest[last:])
    return largest[:last], next((t for t in narrow if length <= torch.iinfo(t).max), torch.int64)


class Rows(Ranks):
    """`keep` is this rank's shard of a mask of `shape`, whose dimensions `dims` shards.

    Nothing is exchanged until it is asked for. `gathers` says that the counts of all runs will be.
    """

    def __init__(
        self, like: Any, keep: Tensor, dims: Dims, shape: Sequence[Any], gathers: bool
    ) -> None:
        self.layout = layout_of(like).with_dims(dims)
        super().__init__(like, self.layout.sharding_axes())
        self.keep, self.gathers = keep.clone(), gathers  # the program may write to its mask
        # A rank with no rows gets one that it does not keep. If its count were known to be zero,
        # it would compile to another graph than the others, with its collectives in another order.
        self._has_none = same_size(keep.numel(), 0)
        if self._has_none:
            self.keep = keep.new_zeros([1] * keep.dim())
        self.runs, self._dtype = runs_of(self.layout, shape)

    def within(self, keep: Tensor, gathers: bool) -> "Rows":
        """The rows that a ragged mask keeps of these."""
        return Rows(self.like, keep, [self.axes, *[()] * (keep.dim() - 1)], keep.shape, gathers)

    def _key(self, dim: int) -> Any:
        return (*[slice(None)] * dim, self.keep)

    def take(self, local: Tensor, dim: int) -> Tensor:
        if self._has_none:
            before, after = local.shape[:dim], local.shape[dim + self.keep.dim() :]
            local = shards.padded(local, [*before, *self.keep.shape, *after])
        return local[self._key(dim)]

    @lazy_property
    def own(self) -> int:
        return self.keep.nonzero().shape[0]

    @lazy_property
    def _own_counts(self) -> Tensor:
        return shards.padded(self.keep.flatten(len(self.runs)).sum(-1), self.runs)

    @lazy_property
    def _counts(self) -> Tensor:
        """The count of every run of every rank."""
        return self.gather(self._own_counts.to(self._dtype)).long()

    @lazy_property
    def total(self) -> Tensor:
        return self._counts.sum() if self.gathers else self.sum(self.keep.sum())

    @lazy_property
    def size(self) -> int:
        size: Any = self.total.item()
        check(size >= 0)
        return size

    def require_any(self) -> None:
        check(self.size > 0)

    def _in_order(self, of_runs: Tensor) -> Tensor:
        """A number for every run of every rank, in the order of the whole mask."""
        layout = self.layout.with_dims(self.layout.dims[: len(self.runs) + 1])
        return shards.interleaved(of_runs[..., None], layout).flatten()

    def whole(self, local: Tensor, dim: int, times: int) -> Tensor:
        """The rows of all ranks. Dimension `dim` has `times` places for each row."""
        local = local.movedim(dim, 0)
        local = local.reshape(self.own, times, *local.shape[1:])
        per_rank = self._counts.view(math.prod(self.shape), -1)
        if self.runs:
            padded = self.padded(local, per_rank.sum(1))
            ranks = torch.arange(len(padded), device=local.device)[:, None]
            starts = (_starts(per_rank) + ranks * padded.shape[1]).view(self._counts.shape)
            every = torch.arange(self.size, device=local.device)
            places = _spread(self._in_order(starts), self._in_order(self._counts), every)
            rows = padded.flatten(0, 1)[places]
        else:
            rows = self.cat(local, per_rank[:, 0])
            check(rows.shape[0] == self.size)
        return rows.reshape(self.size * times, *rows.shape[2:]).movedim(0, dim)

    def restored(self, local: Tensor, columns: Dims, shape: Any, dims: Dims, partial: Any) -> Any:
        """A DTensor in a given layout, of a result of `shape` that only `columns` shard."""
        tensor = shards.wrap(local, self.like, self.layout.with_dims(columns), shape)
        return moves.arranged(tensor, dims, partial)

    def _before(self, of_runs: Tensor) -> Tensor:
        """For each of this rank's runs, the sum over all earlier runs of a gathered number."""
        shape, runs = self._counts.shape, self._counts.numel()
        order = self._in_order(torch.arange(runs, device=of_runs.device).view(shape))
        flat = of_runs.flatten(0, len(shape) - 1)
        sums = flat.index_put((order,), flat[order].cumsum(0) - flat[order])
        return sums.view(of_runs.shape)[self.place].reshape(math.prod(self.runs), *flat.shape[1:])

    @lazy_property
    def _own_starts(self) -> Tensor:
        return self._before(self._counts)

    def _extents(self, times: int) -> tuple[Tensor, Tensor]:
        """Where each of this rank's runs starts among all rows, and its length."""
        return self._own_starts * times, self._own_counts.flatten() * times

    def places(self, times: int = 1) -> Tensor:
        """Where this rank's rows are among those of all ranks."""
        return self.place_of(torch.arange(self.own * times, device=self.keep.device), times)

    def place_of(self, own: Tensor, times: int) -> Tensor:
        """The same, for some places of this rank's rows."""
        starts, lengths = self._extents(times)
        return _spread(starts, lengths, own) if self.runs else own + starts[0]

    def find(self, places: Tensor, times: int) -> Tensor:
        """The inverse of `place_of`. What another rank has is one past this rank's last."""
        starts, lengths = self._extents(times)
        run = torch.searchsorted(starts[1:], places, right=True) if self.runs else 0
        offsets = places - starts[run]
        inside = (offsets >= 0) & (offsets < lengths[run])
        return torch.where(inside, offsets + _starts(lengths)[run], lengths.sum())

    def nth(self, flags: Tensor, numbers: Tensor, times: int) -> Tensor:
        """For each line of `flags`, the place of the true one with its number among all ranks'."""
        lengths = self._extents(times)[1]
        running = torch.cat([flags.new_zeros(len(flags), 1), flags], 1).cumsum(1)
        first, last = running[:, _starts(lengths)].T, running[:, lengths.cumsum(0)].T
        numbers = numbers - self._before(self.gather((last - first).reshape(*self.runs, -1)))
        holds = (numbers >= 0) & (numbers < last - first)
        own = (running <= ((numbers + first) * holds).sum(0)[:, None]).sum(1) - 1
        return self.sum(self.place_of(own, times) * holds.any(0))

    def shaped(self, shape: Sequence[Any], dim: int, local: Tensor | None) -> Tensor:
        """A tensor with only a shape. `shape[dim]` is times the count; None is as in `local`."""
        sizes = [local.shape[d] if n is None else n for d, n in enumerate(shape)]  # type: ignore[union-attr]
        sizes[dim] = sizes[dim] * self.size
        return self.keep.new_empty(()).expand(sizes)

    def own_values(self, values: Tensor, target: Any, dim: int, message: str) -> Tensor:
        """This rank's part of the `values` in `target[..., mask] = values`."""
        layout, ndim = layout_of(target), self.keep.dim()
        values = Ranks(target, layout.sharding_axes()).shared(values)
        values = values[(None,) * (target.dim() - ndim + 1 - values.dim())]
        length = values.shape[dim]
        values = values.expand(packed_shape(target.shape, dim, ndim, length))
        columns = layout.with_dims(packed_shape(layout.dims, dim, ndim, ()))
        values = shards.own_part(values, target, columns)
        if same_size(length, 1):
            return values
        zero = none_of((self.total - length) * (length - 1), message)  # one value fits any count
        return values.index_select(dim, self.places().clamp(max=length - 1) + zero)

    def first_values(self, values: Tensor, message: str) -> Tensor:
        """This rank's part of the source of `masked_scatter`."""
        zero = none_of((self.total - values.numel()).clamp(min=0), message)
        return self.shared(values).flatten().index_select(0, self.places() + zero)

    def put(self, values: Tensor, target: Any, dim: int) -> Any:
        """A copy of `target`, with this rank's `values` in its rows."""
        local = target.to_local().clone()
        if self._has_none:
            local = local + values.sum().to(local.dtype)
        else:
            local[self._key(dim)] = values
        return shards.wrap(local, target, layout_of(target), target.shape)


def rows_of(source: Any, mask: Any, dim: int, ndim: int, gathers: bool) -> Rows:
    """The rows that `mask` keeps of `ndim` dimensions of `source`."""
    masked, keep = slice(dim, dim + ndim), shards.local_mask(mask, source, dim, ndim)
    keep = keep if keep.dtype == torch.bool else keep.detach() != 0
    return Rows(source, keep, layout_of(source).dims[masked], source.shape[masked], gathers)


def _starts(lengths: Tensor) -> Tensor:
    return lengths.cumsum(-1) - lengths


def _spread(starts: Tensor, lengths: Tensor, places: Tensor) -> Tensor:
    """The numbers at `places` of the ranges of `lengths` numbers from `starts`, laid end to end."""
    ends = lengths.cumsum(0)
    return places + (starts - (ends - lengths))[torch.searchsorted(ends[:-1], places, right=True)]
