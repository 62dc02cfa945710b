"""What stands for a value of a loop's body, when all rounds run at once."""

from __future__ import annotations

import functools
from collections.abc import Callable, Hashable
from dataclasses import dataclass, field, replace
from typing import Any

import torch
from torch import Tensor

from nzpass import ops
from nzpass.graph.limits import widest_float


@dataclass(eq=False)
class Scope:
    """The rounds that reach a part of the body: all, or those of `parent` that `index` names."""

    size: Any
    device: torch.device
    parent: Scope | None = None
    index: Tensor | None = None
    keeps: Segments | None = None  # of which it is known to keep every row
    _narrowed: dict[Any, Any] = field(default_factory=dict)

    @functools.cached_property
    def numbers(self) -> Tensor:
        return torch.arange(self.size, device=self.device)

    @functools.cached_property
    def rounds(self) -> Tensor:
        """The number of each of its rounds in the whole loop."""
        return self.parent.rounds[self.index] if self.parent else self.numbers

    def within(self, other: Scope) -> bool:
        return self is other or (self.parent is not None and self.parent.within(other))

    def segments(self, segments: Segments) -> tuple[Segments, Tensor | None]:
        """Segments of the parent in these rounds, and the rows that are left unless all are."""
        if segments not in self._narrowed:
            assert self.parent and self.index is not None
            ranks = self.index.new_full([self.parent.size], -1).index_put(
                [self.index], self.numbers
            )
            groups = ranks[segments.groups]
            rows = None if segments is self.keeps else (groups >= 0).nonzero()[:, 0]
            groups = groups if rows is None else groups[rows]
            self._narrowed[segments] = (
                Segments(self, segments.counts[self.index], groups, segments.is_sorted),
                rows,
            )
        return self._narrowed[segments]  # type: ignore[no-any-return]

    def narrowed(self, value: Rounds) -> Rounds:
        """A value of this scope or of one around it, in these rounds."""
        if value.scope is self:
            return value
        assert self.parent is not None
        outer = self.parent.narrowed(value)
        if (key := (outer, id(outer.data))) not in self._narrowed:
            segments, rows = self.segments(outer.segments) if outer.segments else (None, self.index)
            data = outer.data if rows is None else outer.data[rows]
            place = outer.place and replace(outer.place, index=outer.place.index[self.index])
            new = replace(
                outer, data=data, scope=self, segments=segments, place=place, is_shared=True
            )
            self._narrowed[key] = new, outer.data
        return self._narrowed[key][0]  # type: ignore[no-any-return]


class NeedsOrder(Exception):
    """An op needs the rows of each round side by side, and they have not been sorted."""


@dataclass(eq=False)
class Segments:
    """The rows of all rounds: how many each round has, and the round of each row.

    Those of one round are in their order. If it `is_sorted`, they also lie round after round.
    """

    scope: Scope
    counts: Tensor
    groups: Tensor
    is_sorted: bool = True

    @classmethod
    def of(cls, scope: Scope, counts: Tensor, total: Any = None) -> Segments:
        return cls(scope, counts, torch.repeat_interleave(counts, output_size=total))

    @classmethod
    def counted(cls, scope: Scope, groups: Tensor, is_sorted: bool = True) -> Segments:
        return cls(scope, ops.HISTOGRAM(groups, None, scope.size), groups, is_sorted)

    def require_order(self) -> None:
        if not self.is_sorted:
            raise NeedsOrder

    @functools.cached_property
    def ends(self) -> Tensor:
        self.require_order()
        return self.counts.cumsum(0)

    @functools.cached_property
    def starts(self) -> Tensor:
        return self.ends - self.counts

    @functools.cached_property
    def rows(self) -> Tensor:
        return torch.arange(self.groups.shape[0], device=self.groups.device)

    @functools.cached_property
    def positions(self) -> Tensor:
        """The place of each row in its round."""
        return self.rows - self.starts[self.groups]

    def reduced(self, data: Tensor, monoid: str, identity: Any) -> Tensor:
        """One result for each round. A sum adds in order, and so in the widest floats."""
        shape, dtype = [self.scope.size, *data.shape[1:]], data.dtype
        if monoid == "sum":
            wide = widest_float(data.device) if data.is_floating_point() else torch.int64
            return (
                data.new_zeros(shape, dtype=wide).index_add(0, self.groups, data.to(wide)).to(dtype)
            )
        index = self.groups.view(-1, *[1] * (data.dim() - 1)).expand(data.shape)
        values = data.detach().long() if dtype == torch.bool else data.detach()
        found = values.new_full(shape, identity).scatter_reduce(0, index, values, monoid).to(dtype)
        if not is_tracked(data):
            return found
        # As in eager, the values that equal an extreme share its gradient.
        equal = data == found[self.groups]
        mean = self.reduced(data.where(equal, 0), "sum", 0) / self.reduced(equal.long(), "sum", 0)
        return torch.where(found.isfinite(), found + (mean - mean.detach()), mean)


@dataclass
class Place:
    """Where a view lies in a tensor that the loop writes to: each round's is `target()[index]`."""

    target: Callable[[], Tensor] | None
    index: Tensor
    storage: Hashable
    writes: int  # how many that storage had when the view was taken


@dataclass(eq=False)
class Rounds:
    """`data` has a first dimension for the rounds, and then the shape that one round sees.

    With `segments`, each round has its own size in dimension `dim`. Then the first dimension is for
    the rows of all rounds, and `dim` has size 1.
    """

    data: Tensor
    scope: Scope
    segments: Segments | None = None
    dim: int | None = None
    origin: Any = None  # equal for two values only if they are: see `Segmented.identity`
    place: Place | None = None
    is_shared: bool = False  # whether another value may see a write to it
    is_unknown: bool = False  # whether `data` is from before a write to its place
    is_linear: bool = True  # whether a gradient of zero stays zero on its way back to the inputs
    source: Any = (
        None  # the node that gives it, its place among that one's results, and a count of writes
    )


@dataclass
class Selection:
    """For each selected element, its `lead` in the mask's first dimension and its other places."""

    segments: Segments
    lead: Tensor | None
    places: list[Tensor]


@dataclass(eq=False)
class KeyMask:
    """`lower <= source <= upper` and `valid`, with bounds for each round. It is never built."""

    source: Tensor
    lower: Rounds | None
    upper: Rounds | None
    is_open: tuple[bool, bool] = (False, False)
    valid: Tensor | None = None


Terms = list[tuple[int, KeyMask | Tensor | None]]  # None stands for a mask that is true everywhere


@dataclass(eq=False)
class Indicator:
    """A sum of masks, each times a factor."""

    terms: Terms
    shape: list[Any]
    dtype: torch.dtype


@dataclass
class Target:
    """A tensor from outside the loop that the loop writes to, or a view of it for all rounds.

    `anew` takes that view again, as autograd needs after a write that has a gradient.
    """

    tensor: Tensor
    storage: Hashable
    anew: Callable[[], Tensor]


def is_tracked(found: Any) -> bool:
    """Whether it may get a gradient. An exported program may be given inputs that need one."""
    data = found.data if isinstance(found, Rounds) else found
    if not isinstance(data, Tensor) or torch.compiler.is_exporting():
        return isinstance(data, Tensor) and data.is_floating_point()
    return data.requires_grad and torch.is_grad_enabled()
