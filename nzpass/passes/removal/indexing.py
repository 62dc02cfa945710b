"""The rules for gathers and scatters with padding.

A padding index reads place 0. It writes a zero if the write adds, and otherwise goes to one more
place at the end, which is cut off again.
"""

import math
import operator
from collections.abc import Callable
from typing import Any

import torch
from torch import fx
from torch.fx.experimental.symbolic_shapes import statically_known_true

from nzpass import ops
from nzpass._torch.nodes import in_backward
from nzpass._torch.symbols import expression, is_data_dependent
from nzpass.graph.indices import INDEX, INDEX_PUT, accumulates, indices_of, is_mask
from nzpass.graph.overloads import operation
from nzpass.graph.predicates import is_number
from nzpass.graph.sizes import same_size, value
from nzpass.passes.removal.draft import Draft, Spread

aten = torch.ops.aten

_IN_RANGE = "nzpass_in_range"  # on an index whose places are all checked, or else 0


def ranks(draft: Spread) -> fx.Node:
    """A row's number among the selected ones is how many come before it."""
    build = draft.build
    draft.other_exits += 1
    ends = build.call(aten.cumsum.default, build.cast(draft.flat_mask(), torch.int64), 0)
    return build.call(aten.sub.Tensor, ends, 1)


def _iota(draft: Draft, node: fx.Node) -> fx.Node:
    build, given = draft.build, draft.build.arguments()
    plain = (expression(value(node).shape[0]), given["start"], given["step"]) == (
        draft.region.symbol,
        0,
        1,
    )
    if not (plain and isinstance(draft, Spread)):
        raise draft.refuse("it counts in steps of the selection")
    return build.cast(ranks(draft), value(node).dtype)


def _place(draft: Draft, index: Any, source: fx.Node, dim: int) -> Any:
    """The new form of an index into one dimension of `source`."""
    if index is None:
        return None
    size, build = value(source).shape[dim], draft.build
    if is_mask(index) or same_size(size, 0):
        raise draft.refuse("it indexes with a mask, or into nothing")
    if not isinstance(draft, Spread):
        return _packed_place(draft, index, size)
    if _IN_RANGE in index.meta or (
        draft.dims(index) and not draft.region.has(size) and _may_be_empty(size)
    ):
        raise draft.refuse("it indexes another selection, which may be empty")
    if not draft.region.has(size):
        return draft.cleaned(index)
    if expression(size) != draft.region.symbol:
        raise draft.refuse("it indexes a reshape of the selected rows")
    # The positions of the selected rows, and then one that is out of range.
    length = build.size(draft.length)
    table = build.call(
        ops.COORDINATES_STATIC,
        draft.selection,
        [length],
        build.arithmetic(operator.add, length, 1),
        length,
    )
    wanted = _from_start(draft, draft.cleaned(index), draft.number(draft.region.symbol), length)
    return draft.padded(build.call(INDEX, build.columns(table)[0], [wanted]), 0, index)


def _may_be_empty(size: Any) -> bool:
    return is_data_dependent(size) and not statically_known_true(size > 0)


def _packed_place(draft: Draft, index: fx.Node, size: Any) -> fx.Node:
    build, room = draft.build, draft.build.size(draft.get(size))
    place, in_range = draft.cleaned(index), _IN_RANGE in index.meta
    exposed = bool(draft.dims(index)) and _may_be_empty(value(room))
    if not in_range and (exposed or draft.region.has(size)):
        place = draft.padded(
            _from_start(draft, place, draft.number(expression(size)), -1 if exposed else room),
            0,
            index,
        )
    if exposed and not in_range:
        # Place 0 may itself be padding of an outer count, whose rule must not take it for an error.
        if not in_backward(build.origin):
            wrong = build.call(aten.sum.default, build.call(aten.lt.Scalar, place, 0))
            build.check(build.flat(wrong), 0, 0, 0, "An index is out of range for a selection.")
        place = build.call(aten.clamp_min.default, place, 0)
    if place is not draft.get(index):
        place = build.stored(place)  # inlined, each further rule's arithmetic would double its code
    if exposed or in_range:
        place.meta[_IN_RANGE] = True
    return place


def _from_start(draft: Draft, index: fx.Node, size: Any, outside: Any) -> fx.Node:
    """Indices with negative ones counted from `size`, and `outside` for those out of range."""
    call = draft.build.call
    index = call(
        aten.where.self, call(aten.lt.Scalar, index, 0), call(aten.add.Tensor, index, size), index
    )
    limit = (
        size
        if isinstance(value(size), torch.Tensor)
        else draft.build.full([], size, torch.int64, index)
    )
    inside = call(
        aten.logical_and.default, call(aten.ge.Scalar, index, 0), call(aten.lt.Tensor, index, limit)
    )
    return call(
        aten.where.self, inside, index, draft.build.full([], outside, value(index).dtype, index)
    )


def _index(draft: Draft, node: fx.Node) -> fx.Node:
    source = node.all_input_nodes[0]
    indices = [_place(draft, index, source, d) for d, index in enumerate(indices_of(node))]
    draft.other_exits += 1
    return draft.entered(draft.build.call(INDEX, draft.get(source), indices), node)


def _index_select(draft: Draft, node: fx.Node) -> fx.Node:
    """And embedding."""
    given = draft.build.arguments()
    source, index = node.all_input_nodes[0], given.get("index", given.get("indices"))
    if given.get("scale_grad_by_freq") or given.get("sparse"):
        raise draft.refuse("its gradient would count the padding's indices")
    if draft.region.has(value(given.get("padding_idx"))):
        raise draft.refuse("embedding needs the count as a place")
    place = _place(draft, index, source, given.get("dim", 0))
    arguments = [place if argument is index else draft.get(argument) for argument in node.args]
    draft.other_exits += 1
    return draft.entered(draft.build.call(node.target, *arguments, **node.kwargs), node)


def _require_aligned(draft: Draft, dim: int, *tensors: Any) -> None:
    """Apart from `dim`, gather and scatter pair places by their numbers."""
    tensors = tuple(t for t in tensors if isinstance(value(t), torch.Tensor))
    sizes = [{d: expression(value(t).shape[d]) for d in draft.dims(t) if d != dim} for t in tensors]
    if any(found != sizes[0] for found in sizes):
        raise draft.refuse("it pairs the selected rows with the first rows of another tensor")


def _gather(draft: Draft, node: fx.Node) -> fx.Node:
    source, dim, index, _ = draft.build.arguments().values()
    dim %= max(value(source).dim(), 1)
    _require_aligned(draft, dim, source, index)
    draft.other_exits += 1
    place = _place(draft, index, source, dim)
    return draft.entered(draft.build.call(aten.gather.default, draft.get(source), dim, place), node)


def _with_spare_place(
    draft: Draft,
    base: fx.Node,
    dim: int,
    index: fx.Node,
    old: fx.Node,
    write: Callable[[fx.Node, fx.Node], fx.Node],
) -> fx.Node:
    """Calls write(base, index), with the padding of the old index sent to a place of its own."""
    build, shape = draft.build, list(value(base).shape)
    size = build.size(shape[dim])
    spare = build.full([*shape[:dim], 1, *shape[dim + 1 :]], 0, value(base).dtype, base)
    index = _from_start(draft, index, size, build.arithmetic(operator.add, size, 1))
    written = write(
        build.call(aten.cat.default, [base, spare], dim), draft.padded(index, size, old)
    )
    return build.call(
        aten.clone.default,
        build.call(aten.slice.Tensor, written, dim, 0, size),
        memory_format=torch.contiguous_format,
    )


def _index_put(draft: Draft, node: fx.Node) -> fx.Node:
    build, base, old = draft.build, node.all_input_nodes[0], indices_of(node)
    indices = [_place(draft, index, base, d) for d, index in enumerate(old)]
    sized = [d for d, index in enumerate(old) if draft.dims(index)]
    values, target = draft.get(node.args[2]), draft.get(base)
    draft.other_exits += 1
    if any(
        draft.dims(old[d]) != draft.dims(old[sized[0]])
        or value(old[d]).dim() != value(old[sized[0]]).dim()
        for d in sized
    ):
        raise draft.refuse("its indices broadcast the selected rows against each other")
    if not sized:
        return build.call(INDEX_PUT, target, indices, values, accumulates(node))
    # Only then is the padding of the values that of the index.
    alike = not draft.dims(base) and len(draft.dims(old[sized[0]])) == 1
    if accumulates(node) and alike and draft.dims(node.args[2]):
        values = draft.cleaned(node.args[2])
        return build.call(INDEX_PUT, target, indices, values, True)

    def write(wider: fx.Node, index: fx.Node) -> fx.Node:
        subscript = [index if d == sized[0] else other for d, other in enumerate(indices)]
        return build.call(INDEX_PUT, wider, subscript, values, accumulates(node))

    result = _with_spare_place(draft, target, sized[0], indices[sized[0]], old[sized[0]], write)
    return build.laid_out(result, value(node).stride())


def _masked_accumulate(draft: Draft, node: fx.Node) -> fx.Node:
    """The backward of embedding."""
    base, mask, old, values = draft.build.arguments().values()
    if not draft.dims(mask) or draft.dims(base):
        raise draft.refuse("its gather has a mask that does not cover the selected rows")
    draft.other_exits += 1
    indices = [_place(draft, index, base, d) for d, index in enumerate(old)]
    return draft.build.call(
        node.target, draft.get(base), draft.cleaned(mask, False), indices, draft.get(values)
    )


def _scatter(draft: Draft, node: fx.Node) -> fx.Node:
    """And index_add, whose index is 1-d."""
    build, (base, dim, index, source, *rest) = draft.build, node.args
    assert isinstance(base, fx.Node) and isinstance(index, fx.Node) and isinstance(dim, int)
    dim %= max(value(base).dim(), 1)
    name = operation(node)
    if draft.region.has(value(source)):
        raise draft.refuse("it writes the count")
    if not (is_number(alpha := node.kwargs.get("alpha", 1)) and math.isfinite(alpha)):  # type: ignore[arg-type]
        raise draft.refuse("its alpha may not leave a zero as it is")
    if name != "index_add":
        _require_aligned(draft, dim, base, index, source)
        _require_aligned(draft, -1, index, source)
    draft.other_exits += 1

    def write(target: fx.Node, place: fx.Node, values: Any = None) -> fx.Node:
        values = draft.get(source) if values is None else values
        return build.call(node.target, target, dim, place, values, *rest, **node.kwargs)

    place = _place(draft, index, base, dim)
    if name.endswith("add"):
        return write(draft.get(base), place, draft.cleaned(source))
    if dim not in draft.dims(index):
        return write(draft.get(base), place)
    return build.laid_out(
        _with_spare_place(draft, draft.get(base), dim, place, index, write), value(node).stride()
    )


RULES = {
    "iota": _iota,
    "gather": _gather,
    "_unsafe_masked_index_put_accumulate": _masked_accumulate,
    **dict.fromkeys(("index", "_unsafe_index"), _index),
    **dict.fromkeys(("index_select", "embedding"), _index_select),
    **dict.fromkeys(("index_put", "_unsafe_index_put"), _index_put),
    **dict.fromkeys(("scatter", "scatter_add", "scatter_reduce", "index_add"), _scatter),
}
