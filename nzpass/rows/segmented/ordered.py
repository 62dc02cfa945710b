"""The ops that work along the rows of each group, or at a place that depends on the round."""

from __future__ import annotations

import math
from collections.abc import Callable
from types import SimpleNamespace
from typing import TYPE_CHECKING, Any

import torch
from torch import Tensor, fx

from nzpass import ops
from nzpass._torch.symbols import expression, typical_size
from nzpass.graph.sizes import same_size, value
from nzpass.rows import table
from nzpass.rows.segmented import indexing, products
from nzpass.rows.segmented.values import Rounds, Segments

if TYPE_CHECKING:
    from nzpass.rows.segmented.layout import Segmented

aten = torch.ops.aten
_LARGE_GROUP = 2048  # rows, from which one sort of each group is faster than three of all


def _spread(vector: Tensor, like: Tensor) -> Tensor:
    return vector[(slice(None), *[None] * (like.dim() - 1))]


def _rounds(layout: Segmented, number: Any) -> Tensor:
    """An integer argument or a size, for each round."""
    return layout.number(expression(value(number))).data


def _own(layout: Segmented, node: fx.Node) -> tuple[Rounds, Segments]:
    """The first operand of an op along the rows of each group."""
    found, dims = (
        layout.tensor(node.args[0]),
        layout.arguments().get("dim", layout.arguments().get("dims")),
    )
    dims = dims if isinstance(dims, (list, tuple)) else [dims]
    rank = value(node.args[0]).dim()
    if (
        not getattr(found, "segments", None)
        or [(d or 0) % rank for d in dims] != [found.dim]
        or (None in dims and rank > 1)
    ):
        raise layout.refuse(
            f"nzpass has no rule for this {table.operation(node)} within each group"
        )
    found.segments.require_order()
    return found, found.segments


def _select(layout: Segmented, node: fx.Node, source: Any = None) -> Rounds:
    (old, dim, index), is_stored = layout.arguments().values(), source is None
    source, fake, segments = (
        layout.tensor(old) if source is None else source,
        value(node),
        layout.domain(),
    )
    place, dim = layout.number(expression(value(index))), dim % value(old).dim()
    in_turn = layout.identity(place) == layout.ROUND and not layout.scope.parent
    if isinstance(source, Tensor) and in_turn and same_size(source.shape[dim], layout.scope.size):
        data = source.movedim(dim, 0)
    else:
        data = indexing.taken(layout, source, {dim: place}, segments, 0, True)
    copies = isinstance(source, Tensor) and layout.most_copied
    if copies and _elements_of_a_round(layout, source.shape[dim], fake) > copies:
        in_place = is_stored and dim == 0 and products.read_in_place(layout, node, source, place)
        if layout.is_trial and not in_place:
            raise layout.refuse("each of its rounds has enough work of its own")
    found = layout.wrapped(data, fake, segments)
    if isinstance(source, Tensor) and fake.dim() == 0:
        found.origin = id(source), layout.identity(layout.number(expression(value(index))))
        layout.selections[found.origin, "alive"] = source
    return found


def _elements_of_a_round(layout: Segmented, choices: Any, weight: Tensor) -> int:
    """Those of a weight, or of the rows that a matrix takes and gives, if they are more.

    A CPU keeps the rows of one round in its cache, and not those of all.
    """
    rows = layout.grouped // (typical_size(choices) or math.inf) * (weight.dim() == 2)
    moved = rows * (typical_size(sum(weight.shape)) or 0) if weight.is_cpu else 0
    return max(int(moved), typical_size(weight.numel()) or 0)


def _slice(layout: Segmented, node: fx.Node) -> Rounds:
    old, dim, start, end, step = layout.arguments().values()
    source, fake, dim = layout.tensor(old), value(node), dim % value(old).dim()
    if layout.dims(None, fake) not in ([], [dim]) or layout.dims(old) not in ([], [dim]):
        raise layout.refuse("it cuts one dimension of a group, and has its rows in another")
    size, step = _rounds(layout, value(old).shape[dim]), _rounds(layout, step)

    def bound(place: Any, default: Any) -> Tensor:
        place = default if place is None else _rounds(layout, place)
        return torch.minimum(torch.where(place < 0, place + size, place).clamp(min=0), size)

    first = bound(start, size * 0)
    counts = (bound(end, size) - first + step - 1).clamp(min=0) // step
    return _window(layout, source, fake, dim, first, step, counts)


def _window(
    layout: Segmented,
    source: Any,
    fake: Tensor,
    dim: int,
    first: Tensor,
    step: Tensor,
    counts: Tensor,
) -> Rounds:
    """`counts` places of each round along `dim`, from `first`."""
    if layout.varies(size := fake.shape[dim]):
        layout.bind(size, Rounds(counts, layout.scope))
        segments = layout.segments(size)
        layout.require(segments.counts == counts)
        if isinstance(source, Tensor):  # windows that overlap, as all prefixes do, may not fit
            torch._check(segments.groups.shape[0] <= 4 * source.shape[dim] + 2**16)
        places = (first[segments.groups] + segments.positions * step[segments.groups])[:, None]
        index = Rounds(places, layout.scope, segments, 0)
    else:
        segments, length = None, layout.size(size)
        layout.require(counts == length)
        index = Rounds(
            first[:, None] + torch.arange(length, device=fake.device) * step[:, None], layout.scope
        )
    data = indexing.taken(layout, source, {dim: index}, segments, 1, False)
    return layout.wrapped(data.movedim(1, 1 + dim), fake, segments)


def _flip(layout: Segmented, node: fx.Node) -> Rounds:
    found, segments = _own(layout, node)
    rows = segments.ends[segments.groups] - 1 - segments.positions
    return layout.wrapped(found.data[rows], value(node), segments)


def _arange(layout: Segmented, node: fx.Node) -> Rounds:
    given, fake, segments = layout.arguments(), value(node), layout.domain()
    start, step = (
        layout.get(given.get(name, default)) for name, default in (("start", 0), ("step", 1))
    )
    places = (
        segments.positions[:, None]
        if segments
        else torch.arange(layout.size(fake.shape[0]), device=fake.device)
    )
    start, step = (
        layout.lifted(n, segments, 1) if isinstance(n, Rounds) else n for n in (start, step)
    )
    if any(isinstance(n, float) for n in (start, step)):
        places = places.double()
    return layout.wrapped(
        (places * step + start).expand(layout.shape(fake, segments)), fake, segments
    )


def _cumsum(layout: Segmented, node: fx.Node) -> Rounds:
    (found, segments), fake = _own(layout, node), value(node)
    data = found.data.to(fake.dtype)
    if fake.is_floating_point() or fake.is_complex():
        return layout.wrapped(ops.SEGMENT_CUMSUM(data, segments.groups), fake, segments)
    total = data.cumsum(0)
    return layout.wrapped(total - (total - data)[segments.starts[segments.groups]], fake, segments)


def _sorted(layout: Segmented, node: fx.Node, descending: bool) -> list[Rounds]:
    """The values and their places. Among equal values the first comes first."""
    found, segments = _own(layout, node)
    keys = found.data.detach()
    if layout.may_give_up and keys.is_cpu:
        layout.require(segments.counts.sum() <= _LARGE_GROUP * layout.scope.size)
    is_vector = all(layout.size(n) == 1 for n in value(node.args[0]).shape)
    order = (keys.reshape(keys.shape[0]) if is_vector else keys).argsort(
        dim=0, descending=descending, stable=True
    )
    order = order.gather(0, segments.groups[order].argsort(dim=0, stable=True))
    values = found.data[order] if is_vector else found.data.gather(0, order)
    places = order.reshape(keys.shape) - _spread(segments.starts[segments.groups], keys)
    return [Rounds(each, layout.scope, segments, found.dim) for each in (values, places)]


def _sort(layout: Segmented, node: fx.Node) -> list[Rounds]:
    return _sorted(layout, node, layout.arguments()["descending"])


def _ranks(
    layout: Segmented, node: fx.Node, both: list[Rounds], first: Tensor, counts: Tensor
) -> list[Rounds]:
    """Some ranks of each group. A result that lacks the dimension has one."""
    dim, found = both[0].dim or 0, []
    for each, fake in zip(both, table.results_of(node), strict=False):
        shape = [*fake.shape[:dim], *[1] * (fake.dim() < each.data.dim() - 1), *fake.shape[dim:]]
        kept: Any = SimpleNamespace(shape=shape, dtype=fake.dtype, device=fake.device)
        data = _window(layout, each, kept, dim, first, torch.ones_like(first), counts)
        found.append(
            layout.wrapped(
                data.data.reshape(layout.shape(fake, data.segments)), fake, data.segments
            )
        )
    return found


def _topk(layout: Segmented, node: fx.Node) -> list[Rounds]:
    counts = _rounds(layout, layout.arguments()["k"])
    return _ranks(
        layout, node, _sorted(layout, node, layout.arguments()["largest"]), counts * 0, counts
    )


def _kthvalue(layout: Segmented, node: fx.Node) -> list[Rounds]:
    first = _rounds(layout, layout.arguments()["k"]) - 1
    return _ranks(layout, node, _sorted(layout, node, False), first, torch.ones_like(first))


def _median(layout: Segmented, node: fx.Node) -> Any:
    """An empty group, and one with a NaN, are left to eager."""
    both, whole = _sorted(layout, node, False), node.target is aten.median.default
    counts = both[0].segments.counts  # type: ignore[union-attr]
    layout.require(both[0].data == both[0].data)
    if whole and both[0].data.requires_grad:
        raise layout.refuse("the median of a whole tensor shares its gradient among equal values")
    found = _ranks(layout, node, both, (counts - 1) // 2, torch.ones_like(counts))
    return found[0] if whole else found


def _runs(layout: Segmented, node: fx.Node) -> list[Any]:
    """`unique_consecutive`, and `unique` by a sort."""
    given, fakes = layout.arguments(), table.results_of(node)
    if value(node.args[0]).dim() != 1:
        raise layout.refuse("it finds the distinct values of a group with several dimensions")
    found, segments = _own(layout, node)
    order = None
    if node.target is not aten.unique_consecutive.default:
        found, order = _sorted(layout, node, False)
    values = found.data[:, 0]
    starts = (segments.positions == 0) | (values != values[(segments.rows - 1).clamp(min=0)])
    rows = starts.nonzero()[:, 0]
    runs, numbers = Segments.counted(layout.scope, segments.groups[rows]), starts.cumsum(0) - 1
    results: list[Any] = [layout.wrapped(found.data[rows], fakes[0], runs), None, None]
    if given["return_inverse"]:
        inverse = numbers - runs.starts[segments.groups]
        if order:
            inverse = torch.empty_like(inverse).index_put(
                [order.data[:, 0] + segments.starts[segments.groups]], inverse
            )
        results[1] = layout.wrapped(inverse[:, None], fakes[1], segments)
    if given["return_counts"]:
        results[2] = layout.wrapped(
            ops.HISTOGRAM(numbers, None, rows.shape[0])[:, None], fakes[2], runs
        )
    return results


ALONG: dict[str, Callable[..., Any]] = {
    **{"select": _select, "slice": _slice, "flip": _flip, "cumsum": _cumsum, "sort": _sort},
    **{"topk": _topk, "kthvalue": _kthvalue, "median": _median},
}
RULES = {
    **dict.fromkeys((aten.arange.default, aten.arange.start, aten.arange.start_step), _arange),
    **dict.fromkeys((aten.unique_consecutive.default, aten._unique2.default), _runs),
}
