"""nzpass's own primitives over packed rows. The count's own moves take their static forms."""

from typing import Any

import torch
from torch import fx

from nzpass import ops
from nzpass.graph.sizes import value
from nzpass.ops.checks import NUMBER
from nzpass.ops.counting import LARGEST
from nzpass.passes.removal.packed import moves, orders
from nzpass.passes.removal.packed.draft import Packed

aten = torch.ops.aten


def is_selection(node: Any) -> bool:
    """A selection of packed rows has its count last, like any other."""
    target = getattr(node, "target", None)
    return is_selection(node.args[0]) if target in (ops.CHECK, ops.AFTER) else target in ops.SCANS


def _require_prefix(draft: Packed, shape: Any) -> None:
    if not draft.is_prefix(shape):
        raise draft.refuse("its mask has a selection as an inner dimension")


def _scan(draft: Packed, node: fx.Node) -> fx.Node:
    mask = node.all_input_nodes[0]
    _require_prefix(draft, value(mask).shape)
    return draft.build.call(ops.SCAN, draft.cleaned(mask))


def _scan_runs(draft: Packed, node: fx.Node) -> fx.Node:
    call, values = draft.build.call, node.all_input_nodes[0]
    if value(values).dim() != 1:
        raise draft.refuse("it finds runs in a selection of several dimensions")
    places = draft.places(value(values).shape[0])
    previous = draft.taken(values, 0, call(aten.sub.Tensor, places, 1))
    differs = call(aten.ne.Tensor, draft.get(values), previous)
    starts = call(aten.logical_or.default, differs, call(aten.eq.Scalar, places, 0))
    return call(ops.SCAN, draft.padded(starts, False, values))


def _unpack(draft: Packed, node: fx.Node) -> fx.Node:
    _require_prefix(draft, value(node).shape)
    return draft.same_call(node)


def _coordinates(draft: Packed, node: fx.Node) -> fx.Node:
    build, (selection, shape, count, *fill) = draft.build, node.args
    _require_prefix(draft, shape)
    found = build.call(ops.COORDINATES_STATIC, *draft.get([selection, shape, count]), 0)
    if not fill:
        return found
    total = build.call(aten.select.int, draft.get(selection), 0, -1)
    counted = draft.along(build.call(aten.lt.Tensor, draft.places(count), total), 0, 2)
    return build.call(aten.where.self, counted, found, draft.size(*fill))


def _compress(draft: Packed, node: fx.Node) -> fx.Node:
    _, source, dim, ndim, _ = draft.build.arguments().values()
    _require_prefix(draft, value(source).shape[dim : dim + ndim])
    return draft.build.call(ops.COMPRESS_STATIC, *draft.get(node.args))


def _expand(draft: Packed, node: fx.Node) -> fx.Node:
    build, (selection, values, base, dim, ndim) = draft.build, draft.build.arguments().values()
    _require_prefix(draft, value(base).shape[dim : dim + ndim])
    selection, rows, base = draft.get([selection, values, base])
    if node.target is ops.EXPAND_STATIC and dim in draft.dims(values):
        # Where the values run out before the selection does, the base stays.
        old = build.call(ops.COMPRESS_STATIC, selection, base, dim, ndim, value(rows).shape[dim])
        rows = build.call(aten.where.self, draft.valid(values, [dim]), rows, old)
    return build.call(ops.EXPAND_STATIC, selection, rows, base, dim, ndim)


def _check(draft: Packed, node: fx.Node) -> fx.Node:
    build, (numbers, place, least, most, message) = draft.build, draft.build.arguments().values()
    if draft.dims(numbers) and not is_selection(numbers):
        raise draft.refuse("it checks a place in a selection")
    number = build.call(aten.select.int, numbers := draft.get(numbers), 0, place)
    low, high = (
        build.call(op, number, draft.size(n))
        for op, n in [(aten.ge.Tensor, least), (aten.le.Tensor, most)]
    )
    holds = build.flat(build.cast(build.call(aten.logical_and.default, low, high), torch.int64))
    checked = build.call(ops.CHECK, holds, 0, 1, 1, message.replace(NUMBER, "some", 1))
    return build.call(ops.AFTER, numbers, checked)


def _sort(draft: Packed, node: fx.Node) -> fx.Node:
    values, positions = draft.build.arguments().values()
    _require_prefix(draft, value(values).shape)
    last = orders.last_in_order(value(values).dtype, descending=False)
    return draft.build.call(ops.SORT, draft.cleaned(values, last), positions)


def _isin(draft: Packed, node: fx.Node) -> fx.Node:
    call, (elements, members) = draft.build.call, draft.build.arguments().values()
    if not draft.dims(members):
        return draft.same_call(node)
    # The padding repeats the first member, and that is padding itself only if there is none.
    flat = moves.reshaped(draft, members, [value(members).numel()])
    zero = draft.build.full([1], 0, torch.int64, members)
    first = draft.gathered(flat, draft.inside(zero, value(members).numel()), [zero], 0)
    filled = call(aten.where.self, draft.valid(members), draft.get(members), first)
    some = call(aten.gt.Scalar, draft.size(value(members).numel()), 0)
    return call(aten.logical_and.default, call(ops.ISIN, draft.get(elements), filled), some)


def _tally(draft: Packed, node: fx.Node) -> fx.Node:
    build, counts = draft.build, node.all_input_nodes[0]
    summary = build.call(ops.TALLY, draft.cleaned(counts))
    none = build.call(aten.eq.Scalar, draft.size(value(counts).numel()), 0)
    largest = build.call(aten.eq.Scalar, draft.places(3), LARGEST)
    return build.call(
        aten.where.self,
        build.call(aten.logical_and.default, none, largest),
        draft.size(-1),
        summary,
    )


def _repeat(draft: Packed, node: fx.Node) -> fx.Node:
    build, (summary, counts, source, dim, total) = draft.build, draft.build.arguments().values()
    summary, counts, source = draft.get(summary), draft.cleaned(counts), draft.get(source)
    if not draft.region.has(value(total)):
        return build.call(ops.REPEAT, summary, counts, source, dim, draft.get(total))
    if source is not None:
        raise draft.refuse("it repeats rows up to a count")
    # One more count makes up the padding.
    room = draft.get(total)
    spare = build.call(
        aten.sub.Tensor, build.full([1], room, torch.int64, counts), draft.size(total)
    )
    counts = build.call(aten.cat.default, [counts, build.cast(spare, value(counts).dtype)])
    summary = build.call(ops.AFTER, build.call(ops.TALLY, counts), summary)
    return build.call(ops.REPEAT, summary, counts, None, 0, room)


RULES = {
    **{ops.SCAN: _scan, ops.SCAN_RUNS: _scan_runs, ops.UNPACK: _unpack, ops.CHECK: _check},
    **{ops.SORT: _sort, ops.ISIN: _isin, ops.TALLY: _tally, ops.REPEAT: _repeat},
    **dict.fromkeys((ops.COORDINATES, ops.COORDINATES_STATIC), _coordinates),
    **dict.fromkeys((ops.COMPRESS, ops.COMPRESS_STATIC), _compress),
    **dict.fromkeys((ops.EXPAND, ops.EXPAND_STATIC), _expand),
    ops.AFTER: Packed.same_call,
}
