"""The sites that read through a mask.

mask.nonzero()  ->  coordinates(scan(mask), mask.shape, count)
x[mask]         ->  compress(scan(mask), x, count)
x[mask, index]  ->  x[*coordinates(scan(mask), mask.shape, count).unbind(1), index]
"""

from __future__ import annotations

from typing import Any

import torch
from torch import fx

from nzpass import ops
from nzpass.analysis import sites
from nzpass.analysis.sizes import broadcast_shape, is_contiguous, value
from nzpass.builder import Builder
from nzpass.passes.spelling.spelled import Spelled

aten = torch.ops.aten


def sole_mask(node: fx.Node) -> tuple[fx.Node, int]:
    """The mask in a subscript, and its place there."""
    return next((i, place) for place, i in enumerate(sites.indices_of(node)) if sites.is_mask(i))


def is_mixed(node: fx.Node) -> bool:
    return sum(index is not None for index in sites.indices_of(node)) > 1


def nonzero(build: Builder) -> Spelled:
    node = build.origin
    mask, as_tuple = node.all_input_nodes[0], node.target in sites.NONZERO_TUPLE
    selection = build.scan(mask)
    count = build.count(selection, sites.count_of(node))
    # As a tuple, a 0-d tensor counts as 1-d.
    shape = list(value(mask).shape) or [1] * as_tuple
    result = build.call(ops.COORDINATES, selection, shape, count)
    result = build.call(aten.unbind.int, result, 1) if as_tuple else result
    return Spelled(selection, result, "as scan and coordinates")


def nonzero_static(build: Builder) -> Spelled:
    given = build.arguments()
    selection, shape = build.scan(given["self"]), list(value(given["self"]).shape)
    result = build.call(
        ops.COORDINATES_STATIC, selection, shape, given["size"], given["fill_value"]
    )
    if is_contiguous(value(build.origin)):
        result = build.contiguous(result)
    return Spelled(selection, result, "as scan and coordinates")


def count_nonzero(build: Builder) -> Spelled:
    selection = build.scan(build.origin.all_input_nodes[0])
    return Spelled(selection, build.total(selection), "as a scan")


def masked_select(build: Builder) -> Spelled:
    node = build.origin
    shape = broadcast_shape(*(value(argument).shape for argument in node.args)) or [1]
    source, mask = (build.broadcast(argument, shape) for argument in node.args)
    selection = build.scan(mask)
    count = build.count(selection, sites.count_of(node))
    result = build.compress(selection, source, 0, len(shape), count, [1])
    return Spelled(selection, result, "as scan and compress")


def index(build: Builder) -> Spelled:
    node = build.origin
    source, (mask, dim) = node.all_input_nodes[0], sole_mask(node)
    selection = build.scan(mask)
    count = build.count(selection, sites.count_of(node))
    if is_mixed(node):
        result = build.call(node.target, source, integer_subscript(build, selection, count))
        return Spelled(selection, result, "as scan and coordinates")
    result = build.compress(selection, source, dim, value(mask).dim(), count, value(node).stride())
    return Spelled(selection, result, "as scan and compress")


def integer_subscript(build: Builder, selection: fx.Node, count: Any) -> list[Any]:
    """The origin's subscript, with integers for its mask; Inductor generates the rest."""
    mask, _ = sole_mask(build.origin)
    columns = build.columns(build.call(ops.COORDINATES, selection, list(value(mask).shape), count))
    parts = sites.indices_of(build.origin)
    return [i for part in parts for i in (columns if part is mask else [part])]
