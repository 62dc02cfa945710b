"""Rankings along a ragged dimension, for bytes that do not depend on the number of rows.

A value's *ordinal* is how many come before it. Equal values keep their global order, and NaN is the
largest. An op's function takes the `Rows`, the places that a row takes, and the op's arguments.
"""

import math
from typing import Any

import torch
from torch import Tensor, fx

from nzpass import ops
from nzpass._torch.nodes import check
from nzpass.distributed import reductions
from nzpass.distributed.ranks import none_of
from nzpass.distributed.rows import Rows

DIGIT_BITS = 8
DIGITS = 2**DIGIT_BITS
_LAST = torch.iinfo(torch.int64).max


def key_dtype(dtype: torch.dtype) -> torch.dtype:
    return torch.int64 if dtype.itemsize == 8 else torch.int32


def _keys(local: Tensor, dim: int) -> Tensor:
    """Integers that order as the values do, in a matrix whose last dimension is `dim`."""
    local, dtype = local.detach().movedim(dim, -1), key_dtype(local.dtype)
    local = local.reshape(math.prod(local.shape[:-1]), local.shape[-1])
    if not local.is_floating_point():
        return local.to(dtype)
    bits, most = local.to(reductions.widened(local.dtype)).view(dtype), torch.iinfo(dtype).max
    return torch.where(bits < 0, -(bits & most), bits).masked_fill(local.isnan(), most)


def _selected(rows: Rows, times: int, keys: Tensor, ordinals: Tensor) -> Tensor:
    """The places of each line's `ordinals`. The ranks agree on their keys a digit at a time."""
    shape, top = (keys.shape[0], ordinals.shape[-1]), 8 * keys.dtype.itemsize - DIGIT_BITS
    keys, ordinals = keys[:, None], ordinals.expand(shape)[..., None]
    offsets = torch.arange(math.prod(shape), device=keys.device).view(*shape, 1).int() * DIGITS
    prefix = keys.new_zeros(*shape, 1)
    for shift in range(top, -1, -DIGIT_BITS):
        sign = DIGITS // 2 if shift == top else 0
        bins = ((keys >> shift) + sign & DIGITS - 1).int() + offsets
        if shift < top:
            bins = bins.masked_fill(keys >> shift + DIGIT_BITS != prefix, -1)
        counts = rows.sum(ops.HISTOGRAM(bins.flatten(), None, math.prod(shape) * DIGITS))
        counts = counts.view(*shape, DIGITS)
        below = counts.cumsum(-1) <= ordinals
        ordinals = ordinals - (counts * below).sum(-1, keepdim=True)
        digit = below.sum(-1, keepdim=True).clamp(max=DIGITS - 1)
        prefix = (prefix * DIGITS + digit - sign).to(keys.dtype)
    return rows.nth((keys == prefix).flatten(0, 1), ordinals.flatten(), times).view(shape)


def _results(rows: Rows, times: int, local: Tensor, dim: int, places: Tensor, keepdim: bool) -> Any:
    """The values at a matrix of `places`, and those, as an op along `dim` gives them."""
    others = local.movedim(dim, -1).shape[:-1]
    places = places.view(*others, places.shape[-1]).movedim(-1, dim).contiguous()
    found = reductions.with_place(local, dim).gather(dim, rows.find(places, times))
    values = from_owners(rows, found)
    return (values, places) if keepdim else (values.squeeze(dim), places.squeeze(dim))


def own_index(rows: Rows, times: int, index: Tensor, wraps: bool, message: str) -> Tensor:
    """An index into all rows, as one into this rank's rows `with_place`."""
    total = rows.total * times
    index = index.long() + (index < 0) * total * wraps
    return rows.find(index + none_of(((index < 0) | (index >= total)).sum(), message), times)


def from_owners(rows: Rows, found: Tensor) -> Tensor:
    """Joins what each rank has read from its rows `with_place`."""
    return rows.sum(found.to(reductions.widened(found.dtype))).to(found.dtype)


@fx.node.has_side_effect
def require(rows: Rows, times: int, least: int, message: str) -> None:
    none_of((least - rows.total * times).clamp(min=0), message)


def topk(rows: Rows, times: int, self: Tensor, k: int, dim: int, largest: bool, **_: Any) -> Any:
    """Each rank offers its own first `k`."""
    keys = ~_keys(self, dim) if largest else _keys(self, dim)
    length, filler = keys.shape[1], keys.new_full((len(keys), k), torch.iinfo(keys.dtype).max)
    keys, own = (_first(each, k) for each in torch.cat([keys, filler], 1).sort(stable=True))
    places = rows.place_of(own, times).masked_fill(own >= length, _LAST)
    keys, places = rows.stack(torch.stack([keys.long(), places])).permute(1, 2, 0, 3).flatten(2)
    places, order = places.sort()
    order = _first(keys.gather(1, order).argsort(stable=True), k)
    return _results(rows, times, self, dim, places.gather(1, order), True)


def _first(matrix: Tensor, count: int) -> Tensor:
    check(count <= matrix.shape[1])
    return matrix[:, :count]


def kthvalue(rows: Rows, times: int, self: Tensor, k: int, dim: int, keepdim: bool) -> Any:
    places = _selected(rows, times, _keys(self, dim), rows.total.new_full([1], k - 1))
    return _results(rows, times, self, dim, places, keepdim)


def median_along(rows: Rows, times: int, self: Tensor, dim: int, keepdim: bool) -> Any:
    return _results(rows, times, self, dim, _middle(rows, times, self, dim), keepdim)


def median(rows: Rows, times: int, self: Tensor) -> Tensor:
    """Of floats whose first dimension is ragged. Equal values share its gradient."""
    self, times = self.flatten(), times * math.prod(self.shape[1:])
    value = _results(rows, times, self.detach(), 0, _middle(rows, times, self, 0), True)[0]
    value = value.masked_fill(rows.total * times == 0, math.nan)
    return reductions.taken_from_equals(rows, self, value, [0]).squeeze(0)


def _middle(rows: Rows, times: int, local: Tensor, dim: int) -> Tensor:
    """The place of the lower middle, or of the first NaN."""
    total, missing = rows.total * times, rows.sum(local.isnan().sum(dim)).reshape(-1, 1)
    ordinals = torch.where(missing > 0, total - missing, (total - 1) // 2)
    return _selected(rows, times, _keys(local, dim), ordinals)


def order(rows: Rows, times: int, values: Tensor, firsts: Tensor, count: int, **_: Any) -> Tensor:
    """The primitive `_order`, for rising positions."""
    ordinals = (firsts[:, None] + torch.arange(count, device=firsts.device)).flatten()
    return _selected(rows, times, _keys(values, 1), ordinals.minimum(rows.total * times - 1))
