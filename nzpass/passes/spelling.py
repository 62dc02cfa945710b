"""Spell each site with the selection primitives.

    mask.nonzero()        ->  coordinates(scan(mask), mask.shape, count)
    x[mask]               ->  compress(scan(mask), x, count)
    x[mask, index]        ->  x[*coordinates(scan(mask), mask.shape, count).unbind(1), index]
    x[mask] = f(y[mask])  ->  expand(scan(mask), f(y[mask]), x)

The count is read from the selection, and takes over the symbol that the site defined, so the
rest of the graph stays as it was traced. A write is spelled only where it provably has one value
for each selected place, as the backward of a read does: eager would broadcast a single value.
"""

from __future__ import annotations

from collections import defaultdict
from collections.abc import Hashable
from typing import Any

import torch
from torch import fx

from nzpass import ops
from nzpass._torch.graphs import expression, is_data_dependent
from nzpass.analysis import sites
from nzpass.analysis.sizes import Size, broadcast_shape, broadcasts_to, same_size, value
from nzpass.analysis.values import Values
from nzpass.builder import Builder, accumulates
from nzpass.kernels.choice import require_kernels
from nzpass.ops.move import packed_shape
from nzpass.passes.context import Context

aten = torch.ops.aten


def spell(graph: fx.Graph, context: Context) -> None:
    nodes = [node for node in graph.nodes if node in context.sites and sites.is_site(node)]
    nodes = [node for node in nodes if sites.obstacle(node) is None]
    writes = _counts_of_writes(graph, nodes)
    for node in nodes:
        site, build = context.sites[node], Builder(node)
        if node.target is sites.INDEX_PUT:
            if node not in writes:
                site.reason = "it may not have exactly one value for each selected place"
                continue
            selection, result, how = _write(build, writes[node])
        elif node.target is sites.INDEX:
            selection, result, how = _index(build)
        elif node.target is sites.MASKED_SELECT:
            selection, result, how = _masked_select(build)
        else:
            selection, result, how = _nonzero(build)
        require_kernels(context.options.kernels, value(selection).device, site)
        build.replace(result)
        context.sites[selection] = context.sites.pop(node)
        site.action, site.reason = "lowered", f"as scan and {how}"
    _use_counts(graph)


def _sole_mask(node: fx.Node) -> tuple[fx.Node, int]:
    """The mask in a subscript, and its place there."""
    return next((i, place) for place, i in enumerate(sites.indices_of(node)) if sites.is_mask(i))


def _is_mixed(node: fx.Node) -> bool:
    return sum(index is not None for index in sites.indices_of(node)) > 1


def _packed_shape(write: fx.Node, count: Size) -> list[Size]:
    mask, dim = _sole_mask(write)
    return packed_shape(value(write.args[0]).shape, dim, value(mask).dim(), count)


def _counts_of_writes(graph: fx.Graph, nodes: list[fx.Node]) -> dict[fx.Node, Size]:
    """The writes whose values fit the count of an earlier read of their mask, with that count."""
    values = Values(graph)
    counts: dict[Hashable, list[Size]] = defaultdict(list)
    matched = {}
    for node in nodes:
        if node.target in (sites.INDEX, sites.INDEX_PUT):
            mask, _ = _sole_mask(node)
        else:
            mask = node.all_input_nodes[-1]
            if not broadcasts_to(value(node.args[0]).shape, value(mask).shape):
                continue  # masked_select counts a mask that it has broadcast
        known = counts[values.mask(mask, node)]
        if node.target is not sites.INDEX_PUT:
            known.append(sites.count_of(node))
            continue
        for count in known:
            if _is_mixed(node):
                fits = any(same_size(size, count) for size in value(node.args[2]).shape)
            else:
                fits = sites.values_fit(node, _packed_shape(node, count))
            if fits:
                matched[node] = count
    return matched


def _nonzero(build: Builder) -> tuple[fx.Node, fx.Node, str]:
    node = build.origin
    mask, as_tuple = node.all_input_nodes[0], node.target in sites.NONZERO_TUPLE
    selection = build.scan(mask)
    count = build.count(selection, sites.count_of(node))
    # As a tuple, a 0-d tensor counts as 1-d.
    shape = list(value(mask).shape) or [1] * as_tuple
    result = build.call(ops.COORDINATES, selection, shape, count)
    return selection, build.call(aten.unbind.int, result, 1) if as_tuple else result, "coordinates"


def _masked_select(build: Builder) -> tuple[fx.Node, fx.Node, str]:
    node = build.origin
    shape = broadcast_shape(*(value(argument).shape for argument in node.args)) or [1]
    source, mask = (build.broadcast(argument, shape) for argument in node.args)
    selection = build.scan(mask)
    count = build.count(selection, sites.count_of(node))
    return selection, build.compress(selection, source, 0, len(shape), count, [1]), "compress"


def _index(build: Builder) -> tuple[fx.Node, fx.Node, str]:
    node = build.origin
    source, (mask, dim) = node.all_input_nodes[0], _sole_mask(node)
    selection = build.scan(mask)
    count = build.count(selection, sites.count_of(node))
    if _is_mixed(node):
        return _through_coordinates(build, selection, count)
    ndim, strides = value(mask).dim(), value(node).stride()
    return selection, build.compress(selection, source, dim, ndim, count, strides), "compress"


def _write(build: Builder, count: Size) -> tuple[fx.Node, fx.Node, str]:
    node = build.origin
    base, (mask, dim) = node.all_input_nodes[0], _sole_mask(node)
    selection = build.scan(mask)
    if _is_mixed(node):
        return _through_coordinates(build, selection, count)
    values = build.broadcast(node.args[2], _packed_shape(node, count))
    result = build.expand(selection, values, base, dim, value(mask).dim(), accumulates(node))
    return selection, result, "expand"


def _through_coordinates(
    build: Builder, selection: fx.Node, count: Any
) -> tuple[fx.Node, fx.Node, str]:
    """The same index or index_put, with integers for its mask; Inductor generates that."""
    node, (mask, _) = build.origin, _sole_mask(build.origin)
    columns = build.columns(build.call(ops.COORDINATES, selection, list(value(mask).shape), count))
    integers = [i for part in sites.indices_of(node) for i in (columns if part is mask else [part])]
    result = build.call(node.target, node.args[0], integers, *node.args[2:], **node.kwargs)
    return selection, result, "coordinates"


def _use_counts(graph: fx.Graph) -> None:
    """Takes each data-dependent size from its first definition, not from a tensor that has it.

    Otherwise a tensor that is only measured would still have to be built.
    """
    first: dict[object, fx.Node] = {}
    for node in list(graph.nodes):
        if is_data_dependent(value(node)):
            earlier = first.setdefault(expression(value(node)), node)
            if earlier is not node and node.target is aten.sym_size.int:
                Builder(node).replace(earlier)
