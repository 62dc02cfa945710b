"""What the ops that order a dimension have in common."""

from typing import Any

import torch
from torch import fx

from nzpass import ops
from nzpass._torch.symbols import is_data_dependent
from nzpass.graph.builder import Builder
from nzpass.graph.sizes import value
from nzpass.sites.declaration import Arguments, real_obstacle

aten = torch.ops.aten


def order_obstacle(given: Arguments) -> str | None:
    source = given["self"]
    if not source.dim() or sum(map(is_data_dependent, source.shape)) > 1:
        return "it has no dimension, or several counts"
    return real_obstacle(given)


def is_used(node: fx.Node, place: int) -> bool:
    return any(item.args[1] == place and item.users for item in node.users)


def ranked(
    build: Builder,
    source: fx.Node,
    dim: int,
    first: Any,
    count: Any,
    descending: bool,
    positions: bool,
) -> tuple[fx.Node, fx.Node]:
    """The values at `count` ranks from `first` along a dimension, and their positions.

    Unless the `positions` are asked for, the values stand in their place too.
    """
    shape = list(value(source).shape)
    order = [*(d for d in range(len(shape)) if d != dim), dim]
    others = [shape[d] for d in order[:-1]]
    rows = build.reshape(build.permute(source, order), [build.product(others), shape[dim]])
    firsts = build.full([1], build.size(first), torch.int64, source)
    found = build.call(ops.ORDER, rows, firsts, count, descending, positions)
    values = build.call(aten.gather.default, rows, 1, found) if positions else found
    back = [order.index(d) for d in range(len(shape))]
    values, found = (
        build.permute(build.reshape(t, [*others, count]), back) for t in (values, found)
    )
    return values, found


def like_results(build: Builder, results: tuple[fx.Node, ...]) -> list[fx.Node]:
    """`results`, with the shapes and strides of the origin's."""
    fakes = value(build.origin)
    shaped = (build.reshape(r, fake.shape) for r, fake in zip(results, fakes, strict=True))
    return [build.laid_out(r, fake.stride()) for r, fake in zip(shaped, fakes, strict=True)]
