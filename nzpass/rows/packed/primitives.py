"""nzpass's own primitives over packed rows. The count's own moves take their static forms."""

from __future__ import annotations

from typing import TYPE_CHECKING, Any

import torch
from torch import fx

from nzpass import ops
from nzpass.graph.sizes import value
from nzpass.ops.checks import NUMBER
from nzpass.ops.counting import LARGEST
from nzpass.rows.packed import moves, orders

if TYPE_CHECKING:
    from nzpass.rows.packed.layout import Packed

aten = torch.ops.aten


def is_selection(node: Any) -> bool:
    """A selection of packed rows has its count last, like any other."""
    target = getattr(node, "target", None)
    return is_selection(node.args[0]) if target in (ops.CHECK, ops.AFTER) else target in ops.SCANS


def _require_prefix(layout: Packed, shape: Any) -> None:
    if not layout.is_prefix(shape):
        raise layout.refuse("its mask has a selection as an inner dimension")


def _scan(layout: Packed, node: fx.Node) -> fx.Node:
    mask = node.all_input_nodes[0]
    _require_prefix(layout, value(mask).shape)
    return layout.build.call(ops.SCAN, layout.cleaned(mask))


def _scan_runs(layout: Packed, node: fx.Node) -> fx.Node:
    call, values = layout.build.call, node.all_input_nodes[0]
    if value(values).dim() != 1:
        raise layout.refuse("it finds runs in a selection of several dimensions")
    places = layout.places(value(values).shape[0])
    previous = layout.taken(values, 0, call(aten.sub.Tensor, places, 1))
    differs = call(aten.ne.Tensor, layout.get(values), previous)
    starts = call(aten.logical_or.default, differs, call(aten.eq.Scalar, places, 0))
    return call(ops.SCAN, layout.padded(starts, False, values))


def _unpack(layout: Packed, node: fx.Node) -> fx.Node:
    _require_prefix(layout, value(node).shape)
    return layout.same_call(node)


def _coordinates(layout: Packed, node: fx.Node) -> fx.Node:
    build, (selection, shape, count, *fill) = layout.build, node.args
    _require_prefix(layout, shape)
    found = build.call(ops.COORDINATES_STATIC, *layout.get([selection, shape, count]), 0)
    if not fill:
        return found
    total = build.call(aten.select.int, layout.get(selection), 0, -1)
    counted = layout.oriented(build.call(aten.lt.Tensor, layout.places(count), total), 0, 2)
    return build.call(aten.where.self, counted, found, layout.size(*fill))


def _compress(layout: Packed, node: fx.Node) -> fx.Node:
    _, source, dim, ndim, _ = layout.build.arguments().values()
    _require_prefix(layout, value(source).shape[dim : dim + ndim])
    return layout.build.call(ops.COMPRESS_STATIC, *layout.get(node.args))


def _expand(layout: Packed, node: fx.Node) -> fx.Node:
    build, (selection, values, base, dim, ndim) = layout.build, layout.build.arguments().values()
    _require_prefix(layout, value(base).shape[dim : dim + ndim])
    selection, rows, base = layout.get([selection, values, base])
    if node.target is ops.EXPAND_STATIC and dim in layout.dims(values):
        # Where the values run out before the selection does, the base stays.
        old = build.call(ops.COMPRESS_STATIC, selection, base, dim, ndim, value(rows).shape[dim])
        rows = build.call(aten.where.self, layout.valid(values, [dim]), rows, old)
    return build.call(ops.EXPAND_STATIC, selection, rows, base, dim, ndim)


def _check(layout: Packed, node: fx.Node) -> fx.Node:
    build, (numbers, place, least, most, message) = layout.build, layout.build.arguments().values()
    if layout.dims(numbers) and not is_selection(numbers):
        raise layout.refuse("it checks a place in a selection")
    number = build.call(aten.select.int, numbers := layout.get(numbers), 0, place)
    low, high = (
        build.call(op, number, layout.size(n))
        for op, n in [(aten.ge.Tensor, least), (aten.le.Tensor, most)]
    )
    holds = build.flat(build.cast(build.call(aten.logical_and.default, low, high), torch.int64))
    checked = build.call(ops.CHECK, holds, 0, 1, 1, message.replace(NUMBER, "some", 1))
    return build.call(ops.AFTER, numbers, checked)


def _sort(layout: Packed, node: fx.Node) -> fx.Node:
    values, positions = layout.build.arguments().values()
    _require_prefix(layout, value(values).shape)
    last = orders.last_in_order(value(values).dtype, descending=False)
    return layout.build.call(ops.SORT, layout.cleaned(values, last), positions)


def _isin(layout: Packed, node: fx.Node) -> fx.Node:
    call, (elements, members) = layout.build.call, layout.build.arguments().values()
    if not layout.dims(members):
        return layout.same_call(node)
    # The padding repeats the first member, and that is padding itself only if there is none.
    flat = moves.reshaped(layout, members, [value(members).numel()])
    zero = layout.build.full([1], 0, torch.int64, members)
    first = layout.gathered(flat, layout.inside(zero, value(members).numel()), [zero], 0)
    filled = call(aten.where.self, layout.valid(members), layout.get(members), first)
    some = call(aten.gt.Scalar, layout.size(value(members).numel()), 0)
    return call(aten.logical_and.default, call(ops.ISIN, layout.get(elements), filled), some)


def _tally(layout: Packed, node: fx.Node) -> fx.Node:
    build, counts = layout.build, node.all_input_nodes[0]
    summary = build.call(ops.TALLY, layout.cleaned(counts))
    none = build.call(aten.eq.Scalar, layout.size(value(counts).numel()), 0)
    largest = build.call(aten.eq.Scalar, layout.places(3), LARGEST)
    return build.call(
        aten.where.self,
        build.call(aten.logical_and.default, none, largest),
        layout.size(-1),
        summary,
    )


def _repeat(layout: Packed, node: fx.Node) -> fx.Node:
    build, (summary, counts, source, dim, total) = layout.build, layout.build.arguments().values()
    summary, counts, source = layout.get(summary), layout.cleaned(counts), layout.get(source)
    if not layout.region.has(value(total)):
        return build.call(ops.REPEAT, summary, counts, source, dim, layout.get(total))
    if source is not None:
        raise layout.refuse("it repeats rows up to a count")
    # One more count makes up the padding.
    room = layout.get(total)
    spare = build.call(
        aten.sub.Tensor, build.full([1], room, torch.int64, counts), layout.size(total)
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
    ops.AFTER: lambda layout, node: layout.same_call(node),
}
