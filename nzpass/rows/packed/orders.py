"""Sorts of packed rows. A stable sort leaves the padding last, even among equal values."""

from __future__ import annotations

import math
import operator
from typing import TYPE_CHECKING, Any

import torch
from torch import fx

from nzpass.graph.sizes import value

if TYPE_CHECKING:
    from nzpass.rows.packed.layout import Packed

aten = torch.ops.aten


def last_in_order(dtype: torch.dtype, descending: bool) -> Any:
    if dtype.is_floating_point:
        return -math.inf if descending else math.nan
    if dtype == torch.bool:
        return not descending
    return torch.iinfo(dtype).min if descending else torch.iinfo(dtype).max


def _sorted(layout: Packed, source: fx.Node, dim: int, descending: bool) -> tuple[fx.Node, ...]:
    values = layout.cleaned(source, last_in_order(value(source).dtype, descending))
    both = layout.build.call(aten.sort.stable, values, stable=True, dim=dim, descending=descending)
    return tuple(layout.build.call(operator.getitem, both, place) for place in (0, 1))


def _sort(layout: Packed, node: fx.Node) -> tuple[fx.Node, ...]:
    given = layout.build.arguments()
    return _sorted(layout, given["self"], given["dim"], given["descending"])


def _topk(layout: Packed, node: fx.Node) -> tuple[fx.Node, ...]:
    """topk itself might prefer padding to a selected value that equals it."""
    given = layout.build.arguments()
    source, dim = given["self"], given["dim"] % value(given["self"]).dim()
    parts = _sorted(layout, source, dim, given["largest"])
    return tuple(layout.taken(source, dim, layout.places(given["k"]), new=part) for part in parts)


# A running result depends only on the rows before it.
ALONG = {
    **{"sort": _sort, "topk": _topk},
    **dict.fromkeys(
        ("cumsum", "cumprod", "logcumsumexp"), lambda layout, node: layout.same_call(node)
    ),
}
