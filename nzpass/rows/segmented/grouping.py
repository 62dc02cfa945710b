"""Turns a mask into the selected rows of all rounds, round after round."""

from __future__ import annotations

import math
from typing import TYPE_CHECKING, Any

import torch
from torch import Tensor, fx

from nzpass._torch.fakes import fake_call
from nzpass._torch.symbols import typical_size
from nzpass.graph.sizes import same_shape, same_size, value
from nzpass.rows.segmented.values import KeyMask, Rounds, Scope, Segments, Selection
from nzpass.rows.table import operation

if TYPE_CHECKING:
    from nzpass.rows.segmented.layout import Segmented

_MIRRORED = {"eq": "eq", "lt": "gt", "le": "ge", "gt": "lt", "ge": "le"}
_LONGEST_MASK = 2**12  # a round that selects from more is faster by itself
_ANDS = "bitwise_and", "logical_and", "mul"


def key_mask(layout: Segmented, node: fx.Node, name: str = "") -> KeyMask | None:
    """What a pointwise node gives, if it compares a fixed tensor with each round's key."""
    name, fake = name or operation(node), value(node)
    if len(node.args) != 2 or getattr(fake, "dtype", None) != torch.bool or not fake.dim():
        return None
    a, b = map(layout.get, node.args)
    if name in _MIRRORED and isinstance(a, Rounds) and isinstance(b, Tensor):
        name, a, b = _MIRRORED[name], b, a
    if name in _MIRRORED and isinstance(a, Tensor) and isinstance(b, Rounds) and b.data.dim() == 1:
        numbers = {torch.SymInt: 0, torch.SymFloat: 0.0}
        dtype = fake_call(
            torch.result_type, *(numbers.get(type(v), v) for v in map(value, node.args))
        )
        if dtype == torch.bool or dtype.is_complex:
            return None
        keys = Rounds(b.data.detach().to(dtype), b.scope, origin=(layout.identity(b), dtype))
        if not dtype.is_floating_point and dtype != b.data.dtype:
            layout.require(keys.data == b.data)
        bounds = (keys if name in own else None for own in (("eq", "ge", "gt"), ("eq", "le", "lt")))
        return KeyMask(a, *bounds, (name == "gt", name == "lt"))  # type: ignore[call-arg, arg-type]
    if name in _ANDS:
        a, b = (b, a) if isinstance(b, KeyMask) else (a, b)
        return both(a, b, list(map(layout.size, fake.shape))) if isinstance(a, KeyMask) else None
    return None


def both(a: KeyMask, b: Any, shape: Any) -> KeyMask | None:
    if not same_shape(a.source.shape, shape):
        return None
    if isinstance(b, KeyMask) and b.valid is not None:
        a = both(a, b.valid, shape)  # type: ignore[assignment]
    if (
        isinstance(b, KeyMask)
        and a.source is b.source
        and not (a.lower and b.lower)
        and not (a.upper and b.upper)
    ):
        is_open = a.is_open[0] or b.is_open[0], a.is_open[1] or b.is_open[1]
        return KeyMask(a.source, a.lower or b.lower, a.upper or b.upper, is_open, a.valid)
    equalities = isinstance(b, KeyMask) and _is_equality(a) and _is_equality(b)
    if equalities and a.lower and a.lower.origin == b.lower.origin:
        b = a.source.to(a.lower.data.dtype) == b.source.to(a.lower.data.dtype)
    if not isinstance(b, Tensor):
        return None
    valid = b.bool() if a.valid is None else a.valid & b.bool()
    return KeyMask(a.source, a.lower, a.upper, a.is_open, valid)


def _is_equality(mask: KeyMask) -> bool:
    return mask.lower is not None and mask.lower is mask.upper


def dense(layout: Segmented, mask: KeyMask) -> Rounds:
    """The mask of each round, for a use that is no selection."""
    result, shape = mask.valid, [layout.scope.size, *mask.source.shape]
    layout.require_small(mask.source.numel(), _LONGEST_MASK)
    tests = (torch.gt if mask.is_open[0] else torch.ge), (torch.lt if mask.is_open[1] else torch.le)
    for bound, test in zip((mask.lower, mask.upper), tests, strict=True):
        if bound:
            keys = layout.scope.narrowed(bound).data
            holds = test(mask.source.to(keys.dtype), keys.view(-1, *[1] * mask.source.dim()))
            result = holds if result is None else result & holds
    assert result is not None
    return Rounds(result.expand(shape), layout.scope)


def family(mask: KeyMask) -> Any:
    """What is equal for two masks only if they select the same elements in each round."""
    bounds = (bound and bound.origin for bound in (mask.lower, mask.upper))
    return id(mask.source), *bounds, mask.is_open


def selection_of(layout: Segmented, mask: KeyMask | Rounds) -> Selection:
    """The selection in the current scope. Each mask is searched once, in the scope that made it."""
    if isinstance(mask, KeyMask) and not (mask.lower and mask.upper):
        mask = dense(layout, mask)
    key = (family(mask), id(mask.valid)) if isinstance(mask, KeyMask) else layout.identity(mask)
    known = layout.selections.setdefault(key, {"alive": mask})

    def in_scope(scope: Scope) -> Selection:
        if scope not in known:
            if any(isinstance(other, Scope) and scope.within(other) for other in known):
                known[scope] = _narrowed(scope, in_scope(scope.parent), mask)  # type: ignore[arg-type]
            else:
                known[scope] = (
                    _grouped(layout, mask) if isinstance(mask, KeyMask) else _found(layout, mask)
                )
        return known[scope]  # type: ignore[no-any-return]

    return in_scope(layout.scope)


def _narrowed(scope: Scope, outer: Selection, mask: KeyMask | Rounds) -> Selection:
    segments, rows = scope.segments(outer.segments)
    places = [each if rows is None else each[rows] for each in outer.places]
    if not isinstance(mask, Rounds) or not mask.segments:
        return Selection(segments, None, places)
    assert outer.lead is not None and scope.parent is not None
    before, after = (each.narrowed(mask).segments for each in (scope.parent, scope))
    positions = before.positions[outer.lead if rows is None else outer.lead[rows]]  # type: ignore[union-attr]
    return Selection(segments, after.starts[segments.groups] + positions, places)  # type: ignore[union-attr]


def _found(layout: Segmented, mask: Rounds) -> Selection:
    mask = layout.scope.narrowed(mask)
    if mask.dim or mask.data.dim() == 1:
        raise layout.refuse("its mask has no dimensions, or has the group's rows as a later one")
    lead, *places = mask.data.nonzero().unbind(1)
    groups = mask.segments.groups[lead] if mask.segments else lead
    return Selection(
        Segments.counted(layout.scope, groups, not mask.segments or mask.segments.is_sorted),
        lead if mask.segments else None,
        places,
    )


def _grouped(layout: Segmented, mask: KeyMask) -> Selection:
    """The round of each element, and at most one sort by that. No element may belong to two."""
    assert mask.lower and mask.upper
    scope, layout.grouped = layout.scope, typical_size(mask.source.numel()) or 0
    lower, upper = (scope.narrowed(bound).data for bound in (mask.lower, mask.upper))
    source = mask.source.detach().reshape(-1).to(lower.dtype)
    if _is_equality(mask) and mask.lower.origin == (layout.ROUND, torch.int64) and not scope.parent:
        rounds, inside = source, (source >= 0) & (source < scope.size)
    else:
        if lower.is_floating_point():  # a GPU sorts a NaN with a minus sign first
            lower = lower.where(lower == lower, math.nan)
        ordered, order = lower.sort(stable=True)
        ends = upper[order]
        bounds = (
            ordered.nan_to_num(math.inf, math.inf, -math.inf)
            if lower.is_floating_point()
            else ordered
        )
        ranks = torch.searchsorted(bounds, source, right=not mask.is_open[0])
        ranks = ranks.clamp(max=(ordered == ordered).sum())
        rounds, low, high = (torch.cat([t.new_zeros(1), t])[ranks] for t in (order, ordered, ends))
        inside = (ranks > 0) & (source > low if mask.is_open[0] else source >= low)
        inside = inside & (source < high if mask.is_open[1] else source <= high)
        _require_one_owner(layout, mask, source, ends, ranks)
    if mask.valid is not None:
        inside = inside & mask.valid.expand(mask.source.shape).reshape(-1)
    flat, places = inside.nonzero()[:, 0], list[Tensor]()
    groups = rounds[flat]
    if layout.sorts:
        groups, order = groups.sort(stable=True)
        flat = flat[order]
    for size in reversed(mask.source.shape[1:]):
        places.insert(0, flat % size)
        flat = flat if same_size(size, 1) else flat // size
    return Selection(Segments.counted(scope, groups, layout.sorts), None, [flat, *places])


def _require_one_owner(
    layout: Segmented, mask: KeyMask, source: Tensor, ends: Tensor, ranks: Tensor
) -> None:
    """Requires that no element lies in an interval that starts before the one that it was given."""
    numbers = layout.scope.numbers
    if _is_equality(mask):
        layout.require((numbers == 0) | (ends != ends[(numbers - 1).clamp(min=0)]))
        return
    ends = ends.nan_to_num(-math.inf, math.inf, -math.inf) if ends.is_floating_point() else ends
    reach = torch.cat([ends.new_zeros(2), ends.cummax(0).values])[ranks]
    layout.require((ranks < 2) | ~(source < reach if mask.is_open[1] else source <= reach))


def reshaped(mask: KeyMask, shape: list[Any]) -> KeyMask:
    valid = None if mask.valid is None else mask.valid.expand(mask.source.shape).reshape(shape)
    return KeyMask(mask.source.reshape(shape), mask.lower, mask.upper, mask.is_open, valid)
