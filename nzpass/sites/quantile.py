"""x[mask].quantile(q)  ->  x[mask][_order(x[mask], from the rank below each q, 2)], interpolated"""

from collections.abc import Mapping, Sequence
from typing import Any

import torch
from torch import Tensor

from nzpass import ops
from nzpass._torch import VERSION, dynamo
from nzpass._torch.dtensors import is_dtensor
from nzpass._torch.dynamo import Call
from nzpass._torch.nodes import check
from nzpass._torch.symbols import is_sized
from nzpass.sites.declaration import Op, Spelled, Spelling, Tracing

# Before torch 2.14, eager computes a rank in the dtype of the values, and so limits their number.
_WIDE_RANKS = VERSION >= (2, 14)
_MOST = 2**53 if _WIDE_RANKS else 2**24
_INTERPOLATIONS = ("linear", "lower", "higher", "midpoint", "nearest")


def quantile(input: Tensor, q: Any, *, interpolation: str = "linear") -> Tensor:
    """The quantile of a whole tensor. Torch cannot trace its own without knowing the size."""
    values, shares = input.flatten(), q if isinstance(q, Tensor) else input.new_full((), q)
    check(values.shape[0] > 0)
    check(values.shape[0] <= _MOST)
    outside = ~((shares >= 0) & (shares <= 1))
    ops.CHECK(outside.sum()[None], 0, 0, 0, "quantile() q values must be in the range [0, 1]")
    last = values.new_full((), values.shape[0] - 1, dtype=torch.int64)
    ranks = (shares.double() if _WIDE_RANKS else shares).flatten() * last
    ranks = torch.where(values.isnan().sum() > 0, last, ranks)
    rounded = {"lower": ranks.floor, "higher": ranks.ceil, "nearest": ranks.round}
    ranks = rounded[interpolation]() if interpolation in rounded else ranks
    below = ranks.long()
    places = ops.ORDER(values.detach()[None], below, 2, False, True).view(-1, 2)
    result = values[places[:, 0]]
    if interpolation not in rounded:
        above = values[torch.where(ranks > below, places[:, 1], places[:, 0])]
        weights = ranks - below if interpolation == "linear" else torch.full_like(ranks, 0.5)
        result = result.lerp(above, weights.to(values.dtype))
    return result.view(shares.shape)


class Quantile(Op):
    """`quantile` of a whole selection, on the CPU or on DTensors."""

    spellings, sized, checks_data, substitutes = ("quantile",), False, True, (quantile,)
    is_companion, overloads = True, (ops.ORDER,)

    def applies(self, spelling: str, args: Sequence[Any], kwargs: Mapping[str, Any]) -> bool:
        given = dict(zip(("input", "q", "dim", "keepdim"), args, strict=False)) | dict(kwargs)
        input, q = given.pop("input"), given.pop("q", None)
        known = given.pop("interpolation", "linear") in _INTERPOLATIONS
        like = (
            isinstance(q, Tensor)
            and q.dim() < 2
            and (q.dtype, q.device) == (input.dtype, input.device)
        )
        placed = is_dtensor(input) or (input.is_cpu and not dynamo.own_dispatch(input))
        real = placed and input.dtype in (torch.float32, torch.float64)
        return (
            known
            and real
            and not given
            and is_sized(input)
            and (like or isinstance(q, (int, float)))
        )

    def trace(self, tracing: Tracing, call: Call) -> Any:
        return call.run() if dynamo.in_transform() else call.run_as(quantile)

    def spell(self, build: Spelling) -> Spelled:
        return Spelled(build.origin, (), "as a selection of two ranks for each share")
