"""The calls that mark, in Dynamo's graph, a loop's body that is traced once for all its rounds.

They only make fake results. The pass `flatten_loops` replaces them, with all that lies between.
"""

from dataclasses import dataclass, field
from typing import Any

import sympy
import torch
from torch import Tensor, fx

from nzpass._torch.symbols import new_count

_WATCHED = "The watcher of a loop makes this fake result, and no graph runs with a marker."
BODY = "nzpass_body"
Arms = tuple[int, ...]  # the numbers of the arms around a place in the body, the outermost first
Shape = list[Any]  # in which None stands for a size that differs from round to round


@dataclass
class Body:
    """What the trace has learned of a loop. Its `begin` has this as a note."""

    file: str
    line: int
    # What torch has assumed of the sizes, each with the arms in whose rounds it has to hold.
    facts: dict[tuple[sympy.Basic, Arms], None] = field(default_factory=dict)


def body_of(begin: fx.Node) -> Body:
    return begin.meta[BODY]  # type: ignore[no-any-return]


def begin(size: Any, line: int) -> Any:
    """The number of the round."""
    return new_count()


def piece(source: Tensor, size: Any, dim: int) -> Tensor:
    """The round's part of `source`, which all rounds split by their sizes."""
    return source.as_strided([*source.shape[:dim], size, *source.shape[dim + 1 :]], source.stride())


def enter(test: Any, wanted: bool) -> None:
    """The calls up to `leave` run in the rounds whose `test` is `wanted`, or in all with None."""


def leave(fails: bool) -> None:
    """Ends an arm. If it `fails`, Python raises in each round that takes it."""


def merge(first: Tensor, second: Tensor) -> Tensor:
    """In each round, the value from whichever of the last two arms it took."""
    raise NotImplementedError(_WATCHED)


def collect(slot: int, item: Tensor, is_kept: bool, escapes: bool) -> None:
    """Appends to the list that has a number.

    Python gets the item itself if it `is_kept`, and may do anything with it if it `escapes`.
    """


def member(index: Any, firsts: list[Tensor], own: list[Tensor]) -> None:
    """Up to the next such call, the weights of the first of some modules stand for `own`."""


def end(slots: int, updated: list[Tensor]) -> Any:
    """For each slot, its items joined, and their sizes if those differ."""
    raise NotImplementedError(_WATCHED)


def common_shape(items: list[Tensor], varies: Any) -> Shape | None:
    """The shape of some items, if one tensor can hold them."""
    if len({(each.dtype, each.dim(), each.device, each.layout) for each in items}) > 1:
        return None
    sizes = zip(*(each.shape for each in items), strict=True)
    shape = [None if len(set(map(str, ns))) > 1 or varies(ns[0]) else ns[0] for ns in sizes]
    return shape if sum(size is None for size in shape) < 2 else None


def like(items: list[Tensor], shape: Shape) -> Tensor:
    """A new tensor that needs a gradient if one of the items does."""
    return sum((each.sum() for each in items), items[0].new_empty(shape)).to(items[0].dtype)


def joined(items: list[Tensor], shape: Shape, count: Any, rows: Any) -> list[Tensor | None]:
    """What `end` gives for a slot: a stack, or else a `cat` and the sizes.

    The sizes have a dimension of 1 for each that comes before the joined one.
    """
    dims = [dim for dim, size in enumerate(shape) if size is None]
    if not dims:
        return [like(items, [count, *shape]), None]
    sizes = items[0].new_empty([count, *[1] * dims[0]], dtype=torch.int64)
    return [like(items, [rows if size is None else size for size in shape]), sizes]


ALL = begin, piece, enter, leave, merge, collect, member, end
for _marker in ALL:
    torch.compiler.allow_in_graph(_marker)


def result(results: list[Any], aliases: list[Any], is_written: bool) -> None:
    """In a loop's own graph, what a call of Dynamo's graph gives, with its symbols there."""
