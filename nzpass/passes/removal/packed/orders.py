"""Sorts of packed rows. A stable sort leaves the padding last, even among equal values."""

import math
import operator
from typing import Any

import torch
from torch import fx

from nzpass.graph.sizes import value
from nzpass.passes.removal.packed.draft import Packed

aten = torch.ops.aten


def last_in_order(dtype: torch.dtype, descending: bool) -> Any:
    if dtype.is_floating_point:
        return -math.inf if descending else math.nan
    if dtype == torch.bool:
        return not descending
    return torch.iinfo(dtype).min if descending else torch.iinfo(dtype).max


def _sorted(draft: Packed, source: fx.Node, dim: int, descending: bool) -> tuple[fx.Node, ...]:
    values = draft.cleaned(source, last_in_order(value(source).dtype, descending))
    both = draft.build.call(aten.sort.stable, values, stable=True, dim=dim, descending=descending)
    return tuple(draft.build.call(operator.getitem, both, place) for place in (0, 1))


def _sort(draft: Packed, node: fx.Node) -> tuple[fx.Node, ...]:
    given = draft.build.arguments()
    return _sorted(draft, given["self"], given["dim"], given["descending"])


def _topk(draft: Packed, node: fx.Node) -> tuple[fx.Node, ...]:
    """topk itself might prefer padding to a selected value that equals it."""
    given = draft.build.arguments()
    source, dim = given["self"], given["dim"] % value(given["self"]).dim()
    parts = _sorted(draft, source, dim, given["largest"])
    return tuple(draft.taken(source, dim, draft.places(given["k"]), new=part) for part in parts)


# A running result depends only on the rows before it.
ALONG = {
    **{"sort": _sort, "topk": _topk},
    **dict.fromkeys(("cumsum", "cumprod", "logcumsumexp"), Packed.same_call),
}
