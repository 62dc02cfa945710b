"""The sites that write through a mask.

    x[mask] = f(y[mask])            ->  expand(scan(mask), f(y[mask]), x)
    x[mask] = values                ->  the same, after check(count == len(values))
    x[mask] = row                   ->  where(mask, row, x)
    x.masked_scatter(mask, source)  ->  expand_static(check(scan(mask), count <= ...), source, x)

Eager broadcasts a single value or row, so a length that is itself a count may turn out to be 1.
"""

from __future__ import annotations

import operator
from collections import defaultdict
from collections.abc import Hashable
from typing import Any

import torch
from torch import fx

from nzpass import ops
from nzpass._torch.graphs import in_backward, is_data_dependent
from nzpass.analysis import sites
from nzpass.analysis.sizes import Size, broadcast_shape, broadcasts_to, same_size, value
from nzpass.analysis.values import Values
from nzpass.builder import Builder, accumulates
from nzpass.ops.checks import NUMBER
from nzpass.passes.spelling.reads import integer_subscript, is_mixed, sole_mask
from nzpass.passes.spelling.spelled import Spelled

aten = torch.ops.aten

_READS = (sites.INDEX, sites.MASKED_SELECT, *sites.NONZERO, *sites.NONZERO_TUPLE)


def known_counts(graph: fx.Graph, nodes: list[fx.Node]) -> dict[fx.Node, list[Size]]:
    """For each write through a subscript, the counts that earlier reads found for its mask."""
    values = Values(graph)
    counts: dict[Hashable, list[Size]] = defaultdict(list)
    known = {}
    for node in nodes:
        if node.target in sites.PUTS:
            known[node] = list(counts[values.mask(sole_mask(node)[0], node)])
        elif node.target in _READS:
            mask = sole_mask(node)[0] if node.target is sites.INDEX else node.all_input_nodes[-1]
            # masked_select counts a mask that it has broadcast.
            if node.target is sites.INDEX or broadcasts_to(
                value(node.args[0]).shape, value(mask).shape
            ):
                counts[values.mask(mask, node)].append(sites.count_of(node))
    return known


def _count_dim(write: fx.Node) -> int:
    return next(d for d, size in enumerate(sites.indexed_shape(write, None)) if size is None)


def _lengths(write: fx.Node) -> list[Size]:
    """The sizes of the values and of other indices that have to match the count."""
    length = (sites.aligned_values(write) or [])[_count_dim(write)]
    return sites.index_lengths(write) + [length] * (not same_size(length, 1))


def _matched(write: fx.Node, counts: list[Size]) -> bool:
    return any(all(same_size(n, count) for n in _lengths(write)) for count in counts)


def unmatched(write: fx.Node, counts: list[Size]) -> str | None:
    """Why a write that is otherwise fit to spell cannot be, if it cannot."""
    if is_mixed(write) and sites.index_lengths(write) and not _matched(write, counts):
        return "its mask's count has to broadcast with another index"
    return None


def index_put(build: Builder, counts: list[Size]) -> Spelled:
    node = build.origin
    base, (mask, dim), lengths = node.all_input_nodes[0], sole_mask(node), _lengths(node)
    values: Any = node.args[2]
    if value(values).device != value(base).device:
        values = build.call(torch.ops.prims.device_put.default, values, value(base).device)
    shape = sites.aligned_values(node) or []
    for _ in range(value(values).dim() - len(shape)):
        values = build.call(aten.squeeze.dim, values, 0)
    if not lengths and not is_mixed(node):
        return _fill(build, values, shape)

    selection = checked = build.scan(mask)
    # A backward repeats the sizes of its forward, which has checked them.
    if lengths and (_matched(node, counts) or in_backward(node)):
        count = lengths[0]
    elif not lengths:
        count = counts[0] if counts else build.new_count(selection)
    else:
        checked, values, count = _fitted(build, selection, values, shape)
    if is_mixed(node):
        subscript = integer_subscript(build, checked, count)
        result = build.call(sites.INDEX_PUT, base, subscript, values, accumulates(node))
        return Spelled(selection, result, "as scan and coordinates")
    values = build.broadcast(values, sites.indexed_shape(node, value(count)))
    result = build.expand(checked, values, base, dim, value(mask).dim(), accumulates(node))
    return Spelled(selection, result, "as scan and expand")


def _fitted(
    build: Builder, selection: fx.Node, values: fx.Node, shape: list[Size]
) -> tuple[fx.Node, fx.Node, Any]:
    """The selection once it is known to fit the values, one value for each place, and the count."""
    dim = _count_dim(build.origin)
    length = build.size(shape[dim])
    given = length if isinstance(length, int) else "another number of"
    cause = (
        f"shape mismatch: the mask selects {NUMBER} places, and {given} values cannot be broadcast "
        "to them."
    )
    if not is_data_dependent(shape[dim]):
        return build.check(selection, -1, length, length, cause), values, shape[dim]

    # `single` is 1 if there is one value, which fits any count, and otherwise 0.
    do, last = build.arithmetic, build.arithmetic(operator.sub, length, 1)
    single = do(torch.sym_max, do(operator.sub, 1, do(operator.mul, last, last)), 0)
    most = do(operator.add, length, do(operator.mul, single, 2**62))
    checked = build.check(selection, -1, do(operator.sub, length, single), most, cause)
    count = build.new_count(checked)
    numbers = build.call(aten.clamp_max.default, build.numbers(count, values), last)
    before = dim - (len(shape) - value(values).dim())
    return checked, build.call(sites.INDEX, values, [*[None] * before, numbers]), count


def _fill(build: Builder, values: fx.Node, shape: list[Size]) -> Spelled:
    node = build.origin
    base, (mask, dim) = node.all_input_nodes[0], sole_mask(node)
    ndim = value(mask).dim()
    values = build.reshape(values, [*shape[:dim], *[1] * ndim, *shape[dim + 1 :]])
    if accumulates(node):
        values = build.call(aten.add.Tensor, base, values)
    if in_backward(node):
        mask = build.saved_mask(build.scan(mask), value(mask).shape)
    for _ in range(value(base).dim() - dim - ndim):
        mask = build.call(aten.unsqueeze.default, mask, -1)
    result = build.call(aten.where.self, build.cast(mask, torch.bool), values, base)
    how = "it writes the same to every selected place, so it is a where"
    return Spelled(result, build.laid_out(result, value(node).stride()), how, "removed")


def _by_rows(build: Builder, mask: fx.Node, shape: list[Size]) -> tuple[fx.Node, list[Size]]:
    """A mask over the fewest first dimensions of `shape`, and the shape of the rows under it."""
    mask = build.broadcast(mask, shape)
    while value(mask).dim() > 1 and same_size(value(mask).stride(-1), 0):
        width = value(mask).shape[-1]
        if is_data_dependent(width) or same_size(width, 0):
            break
        mask = build.call(aten.select.int, mask, -1, 0)
    return mask, shape[value(mask).dim() :]


def masked_scatter(build: Builder) -> Spelled:
    given = build.arguments()
    shape = broadcast_shape(value(given["self"]).shape, value(given["mask"]).shape) or [1]
    mask, row = _by_rows(build, given["mask"], shape)
    selection = build.scan(mask)
    source, width = build.flat(given["source"]), build.product(row)
    rows = build.arithmetic(operator.floordiv, value(source).shape[0], width)
    if not same_size(value(rows) * value(width), value(source).shape[0]):
        source = build.call(
            aten.as_strided.default,
            build.call(aten.clone.default, source),
            [build.product([rows, width])],
            [1],
        )
    cause = (
        "Number of elements of source < number of ones in mask: masked_scatter has too few values "
        f"for the {NUMBER} {'rows' if row else 'places'} that its mask selects."
    )
    checked = selection if in_backward(build.origin) else build.check(selection, -1, 0, rows, cause)
    base, values = (
        build.contiguous(build.broadcast(given["self"], shape)),
        build.reshape(source, [rows, *row]),
    )
    result = build.expand(checked, values, base, 0, value(mask).dim(), False, ops.EXPAND_STATIC)
    return Spelled(
        selection, build.reshape(result, value(build.origin).shape), "as scan and expand"
    )


def masked_scatter_backward(build: Builder) -> Spelled:
    grad, mask, sizes = build.arguments().values()
    shape = broadcast_shape(value(grad).shape, value(mask).shape) or [1]
    mask, row = _by_rows(build, mask, shape)
    selection, numel, width = build.scan(mask), build.product(sizes), build.product(row)
    rows = build.arithmetic(operator.floordiv, numel, width)
    strides = [0] * (len(row) + 1)
    grad = build.broadcast(grad, shape)
    result = build.compress(
        selection, grad, 0, value(mask).dim(), rows, strides, ops.COMPRESS_STATIC
    )
    if not same_size(value(rows) * value(width), value(numel)):
        unused = build.arithmetic(operator.sub, numel, build.product([rows, width]))
        zeros = build.full([unused], 0, value(grad).dtype, grad)
        result = build.call(aten.cat.default, [build.flat(result), zeros])
    return Spelled(selection, build.reshape(result, sizes), "as scan and compress")
