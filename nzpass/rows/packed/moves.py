"""Operations that move rows, as gathers whose indices are computed from the true sizes."""

from __future__ import annotations

import functools
import math
from typing import TYPE_CHECKING, Any

import torch
from torch import fx

from nzpass._torch.symbols import expression
from nzpass.graph.sizes import same_size, value

if TYPE_CHECKING:
    from nzpass.rows.packed.layout import Packed

aten = torch.ops.aten


def _from_end(layout: Packed, place: Any, size: Any) -> fx.Node:
    """A place in a dimension, which is counted from its end if it is negative."""
    call, place = layout.build.call, layout.size(place or 0)
    wrapped = call(aten.add.Tensor, place, layout.size(size))
    return call(
        aten.clamp_min.default,
        call(aten.where.self, call(aten.lt.Scalar, place, 0), wrapped, place),
        0,
    )


def _slice(layout: Packed, node: fx.Node) -> fx.Node:
    call, (source, dim, start, _, step) = layout.build.call, layout.build.arguments().values()
    dim %= value(source).dim()
    steps = call(aten.mul.Tensor, layout.places(value(node).shape[dim]), layout.size(step))
    first = _from_end(layout, start, value(source).shape[dim])
    return layout.taken(source, dim, call(aten.add.Tensor, steps, first))


def _select(layout: Packed, node: fx.Node) -> fx.Node:
    source, dim, place = layout.build.arguments().values()
    dim %= value(source).dim()
    index = layout.build.flat(_from_end(layout, place, value(source).shape[dim]))
    return layout.build.call(aten.squeeze.dim, layout.taken(source, dim, index), dim)


def _split(layout: Packed, node: fx.Node) -> tuple[fx.Node, ...]:
    source, _, dim = layout.build.arguments().values()
    dim %= value(source).dim()
    sizes, add = (
        [part.shape[dim] for part in value(node)],
        functools.partial(layout.build.call, aten.add.Tensor),
    )
    return tuple(
        layout.taken(source, dim, add(layout.places(size), layout.size(sum(sizes[:number]))))
        for number, size in enumerate(sizes)
    )


def _as_strided(layout: Packed, node: fx.Node) -> fx.Node:
    source, size, stride, offset = layout.build.arguments().values()
    fake = value(source)
    if (fake.dim(), list(stride), fake.stride(), fake.storage_offset()) != (1, [1], (1,), 0):
        raise layout.refuse("it takes the selected rows with strides of its own")
    index = layout.build.call(aten.add.Tensor, layout.places(size[0]), layout.size(offset or 0))
    return layout.taken(source, 0, index)


def _flip(layout: Packed, node: fx.Node) -> fx.Node:
    source, dims = layout.build.arguments().values()
    shape = value(source).shape
    dim, *others = sorted(
        {d % len(shape) for d in dims}, key=lambda d: d not in layout.dims(source)
    )
    if set(others).intersection(layout.dims(source)):
        raise layout.refuse("it flips two selections at once")
    index = layout.build.call(
        aten.sub.Tensor, layout.size(shape[dim] - 1), layout.places(shape[dim])
    )
    result = layout.taken(source, dim, index)
    return layout.build.call(torch.ops.prims.rev.default, result, others) if others else result


def _written(layout: Packed, base: fx.Node, old: fx.Node, dim: int, index: fx.Node) -> fx.Node:
    """`base`, with an old tensor's rows wherever `index` names one of them."""
    build, fake = layout.build, value(old)
    inside = layout.oriented(layout.inside(index, fake.shape[dim]), dim, fake.dim())
    rows = build.cast(layout.taken(old, dim, index), value(base).dtype)
    return build.call(aten.where.self, inside, rows, base)


def _cat(layout: Packed, node: fx.Node) -> fx.Node:
    build, fake, (parts, dim) = layout.build, value(node), layout.build.arguments().values()
    dim, start = dim % fake.dim(), 0
    result = build.full(layout.get(list(fake.shape)), 0, fake.dtype, node)
    for part in parts:
        if value(part).dim() == fake.dim():  # eager skips an empty vector
            index = build.call(aten.sub.Tensor, layout.places(fake.shape[dim]), layout.size(start))
            result, start = (
                _written(layout, result, part, dim, index),
                start + value(part).shape[dim],
            )
    return result


def _pad(layout: Packed, node: fx.Node) -> fx.Node:
    source, amounts, fill = layout.build.arguments().values()
    changed = {
        place // 2 for place, amount in enumerate(amounts) if not same_size(value(amount), 0)
    }
    if len(changed) != 1 or layout.region.has(value(fill)):
        raise layout.refuse("it pads the selected rows in several dimensions, or with the count")
    (back,) = changed
    dim = value(source).dim() - 1 - back
    places = layout.places(value(node).shape[dim])
    index = layout.build.call(aten.sub.Tensor, places, layout.size(amounts[2 * back]))
    return layout.taken(source, dim, index, fill)


def _slice_scatter(layout: Packed, node: fx.Node) -> fx.Node:
    build, (base, values, dim, start, _, step) = layout.build, layout.build.arguments().values()
    dim %= value(base).dim()
    size = value(base).shape[dim]
    index = build.call(aten.sub.Tensor, layout.places(size), _from_end(layout, start, size))
    if step != 1:
        between = build.call(aten.remainder.Tensor, index, layout.size(step))
        index = build.call(aten.div.Tensor_mode, index, layout.size(step), rounding_mode="floor")
        none = build.full([], -1, torch.int64, index)
        index = build.call(aten.where.self, build.call(aten.eq.Scalar, between, 0), index, none)
    return _written(layout, layout.get(base), values, dim, index)


def _select_scatter(layout: Packed, node: fx.Node) -> fx.Node:
    build, (base, values, dim, place) = layout.build, layout.build.arguments().values()
    dim %= value(base).dim()
    size = value(base).shape[dim]
    here = build.call(aten.eq.Tensor, layout.places(size), _from_end(layout, place, size))
    row = build.call(aten.unsqueeze.default, build.cast(layout.get(values), value(base).dtype), dim)
    return build.call(
        aten.where.self, layout.oriented(here, dim, value(base).dim()), row, layout.get(base)
    )


def _masked_index(layout: Packed, node: fx.Node) -> fx.Node:
    """The rule for the gather that the others write, within the selection of an outer count."""
    source, mask, indices, fill = layout.build.arguments().values()
    return layout.gathered(
        layout.get(source), layout.padded(layout.get(mask), False, node), layout.get(indices), fill
    )


def reshaped(layout: Packed, source: fx.Node, shape: Any) -> fx.Node:
    """An old tensor in another old shape."""
    build, before, wanted = layout.build, value(source).shape, layout.get(list(shape))

    def starts(sizes: Any) -> list[Any]:
        return [
            expression(math.prod(sizes[:d])) for d, n in enumerate(sizes) if layout.region.has(n)
        ]

    fits = same_size(math.prod(map(value, wanted)), value(layout.get(source)).numel())
    sizes = [[expression(n) for n in each if layout.region.has(n)] for each in (before, shape)]
    if fits and starts(before) == starts(shape) and (len(sizes[0]) == 1 or sizes[0] == sizes[1]):
        return build.reshape(layout.get(source), wanted)

    position = layout.size(0)
    for size in shape:
        outer = build.call(aten.mul.Tensor, position, layout.size(size))
        position = build.call(aten.add.Tensor, layout.oriented(outer, 0, 2), layout.places(size))
    inside, indices = layout.inside(position, math.prod(before)), list[fx.Node]()
    for size in reversed(before):
        divisor = build.call(aten.clamp_min.default, layout.size(size), 1)
        indices.insert(0, build.call(aten.remainder.Tensor, position, divisor))
        position = build.call(aten.div.Tensor_mode, position, divisor, rounding_mode="trunc")
    return layout.gathered(layout.get(source), inside, indices, 0)


def _iota(layout: Packed, node: fx.Node) -> fx.Node:
    if any(layout.region.has(value(number)) for number in node.kwargs.values()):
        raise layout.refuse("it counts in steps of the selection")
    return layout.same_call(node)


# Along a dimension that depends on the count, or at a place that does.
ALONG = {
    **{"slice": _slice, "select": _select, "flip": _flip, "cat": _cat, "iota": _iota},
    **{"split_with_sizes": _split, "as_strided": _as_strided, "constant_pad_nd": _pad},
    **{"slice_scatter": _slice_scatter, "select_scatter": _select_scatter},
}
RULES = {aten._unsafe_masked_index.default: _masked_index}
