"""Operations that move rows, as gathers whose indices are computed from the true sizes."""

import functools
import math
from typing import Any

import torch
from torch import fx

from nzpass._torch.symbols import expression
from nzpass.graph.sizes import same_size, value
from nzpass.passes.removal.packed.draft import Packed

aten = torch.ops.aten


def _from_end(draft: Packed, place: Any, size: Any) -> fx.Node:
    """A place in a dimension, which is counted from its end if it is negative."""
    call, place = draft.build.call, draft.size(place or 0)
    wrapped = call(aten.add.Tensor, place, draft.size(size))
    return call(
        aten.clamp_min.default,
        call(aten.where.self, call(aten.lt.Scalar, place, 0), wrapped, place),
        0,
    )


def _slice(draft: Packed, node: fx.Node) -> fx.Node:
    call, (source, dim, start, _, step) = draft.build.call, draft.build.arguments().values()
    dim %= value(source).dim()
    steps = call(aten.mul.Tensor, draft.places(value(node).shape[dim]), draft.size(step))
    first = _from_end(draft, start, value(source).shape[dim])
    return draft.taken(source, dim, call(aten.add.Tensor, steps, first))


def _select(draft: Packed, node: fx.Node) -> fx.Node:
    source, dim, place = draft.build.arguments().values()
    dim %= value(source).dim()
    index = draft.build.flat(_from_end(draft, place, value(source).shape[dim]))
    return draft.build.call(aten.squeeze.dim, draft.taken(source, dim, index), dim)


def _split(draft: Packed, node: fx.Node) -> tuple[fx.Node, ...]:
    source, _, dim = draft.build.arguments().values()
    dim %= value(source).dim()
    sizes, add = (
        [part.shape[dim] for part in value(node)],
        functools.partial(draft.build.call, aten.add.Tensor),
    )
    return tuple(
        draft.taken(source, dim, add(draft.places(size), draft.size(sum(sizes[:number]))))
        for number, size in enumerate(sizes)
    )


def _as_strided(draft: Packed, node: fx.Node) -> fx.Node:
    source, size, stride, offset = draft.build.arguments().values()
    fake = value(source)
    if (fake.dim(), list(stride), fake.stride(), fake.storage_offset()) != (1, [1], (1,), 0):
        raise draft.refuse("it takes the selected rows with strides of its own")
    index = draft.build.call(aten.add.Tensor, draft.places(size[0]), draft.size(offset or 0))
    return draft.taken(source, 0, index)


def _flip(draft: Packed, node: fx.Node) -> fx.Node:
    source, dims = draft.build.arguments().values()
    shape = value(source).shape
    dim, *others = sorted({d % len(shape) for d in dims}, key=lambda d: d not in draft.dims(source))
    if set(others).intersection(draft.dims(source)):
        raise draft.refuse("it flips two selections at once")
    index = draft.build.call(aten.sub.Tensor, draft.size(shape[dim] - 1), draft.places(shape[dim]))
    result = draft.taken(source, dim, index)
    return draft.build.call(torch.ops.prims.rev.default, result, others) if others else result


def _written(draft: Packed, base: fx.Node, old: fx.Node, dim: int, index: fx.Node) -> fx.Node:
    """`base`, with an old tensor's rows wherever `index` names one of them."""
    build, fake = draft.build, value(old)
    inside = draft.along(draft.inside(index, fake.shape[dim]), dim, fake.dim())
    rows = build.cast(draft.taken(old, dim, index), value(base).dtype)
    return build.call(aten.where.self, inside, rows, base)


def _cat(draft: Packed, node: fx.Node) -> fx.Node:
    build, fake, (parts, dim) = draft.build, value(node), draft.build.arguments().values()
    dim, start = dim % fake.dim(), 0
    result = build.full(draft.get(list(fake.shape)), 0, fake.dtype, node)
    for part in parts:
        if value(part).dim() == fake.dim():  # eager skips an empty vector
            index = build.call(aten.sub.Tensor, draft.places(fake.shape[dim]), draft.size(start))
            result, start = (
                _written(draft, result, part, dim, index),
                start + value(part).shape[dim],
            )
    return result


def _pad(draft: Packed, node: fx.Node) -> fx.Node:
    source, amounts, fill = draft.build.arguments().values()
    changed = {
        place // 2 for place, amount in enumerate(amounts) if not same_size(value(amount), 0)
    }
    if len(changed) != 1 or draft.region.has(value(fill)):
        raise draft.refuse("it pads the selected rows in several dimensions, or with the count")
    (back,) = changed
    dim = value(source).dim() - 1 - back
    places = draft.places(value(node).shape[dim])
    index = draft.build.call(aten.sub.Tensor, places, draft.size(amounts[2 * back]))
    return draft.taken(source, dim, index, fill)


def _slice_scatter(draft: Packed, node: fx.Node) -> fx.Node:
    build, (base, values, dim, start, _, step) = draft.build, draft.build.arguments().values()
    dim %= value(base).dim()
    size = value(base).shape[dim]
    index = build.call(aten.sub.Tensor, draft.places(size), _from_end(draft, start, size))
    if step != 1:
        between = build.call(aten.remainder.Tensor, index, draft.size(step))
        index = build.call(aten.div.Tensor_mode, index, draft.size(step), rounding_mode="floor")
        none = build.full([], -1, torch.int64, index)
        index = build.call(aten.where.self, build.call(aten.eq.Scalar, between, 0), index, none)
    return _written(draft, draft.get(base), values, dim, index)


def _select_scatter(draft: Packed, node: fx.Node) -> fx.Node:
    build, (base, values, dim, place) = draft.build, draft.build.arguments().values()
    dim %= value(base).dim()
    size = value(base).shape[dim]
    here = build.call(aten.eq.Tensor, draft.places(size), _from_end(draft, place, size))
    row = build.call(aten.unsqueeze.default, build.cast(draft.get(values), value(base).dtype), dim)
    return build.call(
        aten.where.self, draft.along(here, dim, value(base).dim()), row, draft.get(base)
    )


def _masked_index(draft: Packed, node: fx.Node) -> fx.Node:
    """The gather that these rules write, within the selection of an outer count."""
    source, mask, indices, fill = draft.build.arguments().values()
    return draft.gathered(
        draft.get(source), draft.padded(draft.get(mask), False, node), draft.get(indices), fill
    )


def reshaped(draft: Packed, source: fx.Node, shape: Any) -> fx.Node:
    """An old tensor in another old shape."""
    build, before, wanted = draft.build, value(source).shape, draft.get(list(shape))

    def starts(sizes: Any) -> list[Any]:
        return [
            expression(math.prod(sizes[:d])) for d, n in enumerate(sizes) if draft.region.has(n)
        ]

    fits = same_size(math.prod(map(value, wanted)), value(draft.get(source)).numel())
    sizes = [[expression(n) for n in each if draft.region.has(n)] for each in (before, shape)]
    if fits and starts(before) == starts(shape) and (len(sizes[0]) == 1 or sizes[0] == sizes[1]):
        return build.reshape(draft.get(source), wanted)

    position = draft.size(0)
    for size in shape:
        outer = build.call(aten.mul.Tensor, position, draft.size(size))
        position = build.call(aten.add.Tensor, draft.along(outer, 0, 2), draft.places(size))
    inside, indices = draft.inside(position, math.prod(before)), list[fx.Node]()
    for size in reversed(before):
        divisor = build.call(aten.clamp_min.default, draft.size(size), 1)
        indices.insert(0, build.call(aten.remainder.Tensor, position, divisor))
        position = build.call(aten.div.Tensor_mode, position, divisor, rounding_mode="trunc")
    return draft.gathered(draft.get(source), inside, indices, 0)


def _reshape(draft: Packed, node: fx.Node) -> fx.Node:
    return reshaped(draft, node.all_input_nodes[0], value(node).shape)


# Along a dimension that depends on the count, or at a place that does.
ALONG = {
    **{"slice": _slice, "select": _select, "flip": _flip, "cat": _cat},
    **{
        "split_with_sizes": _split,
        "slice_scatter": _slice_scatter,
        "select_scatter": _select_scatter,
    },
}
RULES = {
    **dict.fromkeys(("view", "reshape", "_unsafe_view"), _reshape),
    **{"as_strided": _as_strided, "_unsafe_masked_index": _masked_index, "constant_pad_nd": _pad},
}
