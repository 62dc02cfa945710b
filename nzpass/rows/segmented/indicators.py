"""Masks that combine several keys, such as `(pred == k) | (target == k)`, as sums of key masks.

Their counts then follow from those of the key masks, and no round's mask is ever built.
"""

from __future__ import annotations

import itertools
import math
from typing import TYPE_CHECKING, Any

import torch
from torch import Tensor, fx

from nzpass._torch.nodes import label
from nzpass.graph.sizes import same_shape, value
from nzpass.rows.segmented import grouping
from nzpass.rows.segmented.values import Indicator, KeyMask, Rounds, Terms
from nzpass.rows.table import operation

if TYPE_CHECKING:
    from nzpass.rows.segmented.layout import Segmented

_MOST_TERMS = 8
_DTYPES = torch.bool, torch.int32, torch.int64, torch.float32, torch.float64
# For each op, the factors of 1, a, b and a * b in its result.
_OF_BOOLS = {
    **dict.fromkeys(("bitwise_not", "logical_not"), (1, -1, 0, 0)),
    **dict.fromkeys(("bitwise_and", "logical_and", "mul"), (0, 0, 0, 1)),
    **dict.fromkeys(("bitwise_or", "logical_or"), (0, 1, 1, -1)),
    **dict.fromkeys(("bitwise_xor", "logical_xor"), (0, 1, 1, -2)),
}
_OF_NUMBERS = {
    "_to_copy": (0, 1, 0, 0),
    "add": (0, 1, 1, 0),
    "sub": (0, 1, -1, 0),
    "mul": (0, 0, 0, 1),
}


def _terms(found: Any) -> Terms | None:
    if isinstance(found, Indicator):
        return found.terms
    is_closed = isinstance(found, KeyMask) and found.lower and found.upper
    return (
        [(1, found)]
        if is_closed or (isinstance(found, Tensor) and found.dtype == torch.bool)
        else None
    )


def combined(layout: Segmented, node: fx.Node) -> Indicator | KeyMask | None:
    """What a pointwise node gives, if it only combines masks."""
    name, fake = operation(node), value(node)
    if getattr(fake, "dtype", None) not in _DTYPES or layout.dims(None, fake):
        return None
    shape = list(map(layout.size, fake.shape))
    if name == "ne" and (equal := grouping.key_mask(layout, node, "eq")):
        return Indicator([(1, None), (-1, equal)], shape, torch.bool)
    factors = (_OF_BOOLS if fake.dtype == torch.bool else _OF_NUMBERS).get(name)
    fakes, found = list(map(value, node.args)), list(map(layout.get, node.args))
    parts = [terms for terms in map(_terms, found) if terms is not None]
    if not factors or len(parts) < len(found) or "alpha" in node.kwargs:
        return None
    if not all(same_shape(f.shape, fake.shape) and f.device == fake.device for f in fakes):
        return None
    if fake.dtype == torch.bool and any(each.dtype != torch.bool for each in fakes):
        return None
    products = _products(layout, parts[0], parts[-1], shape) if factors[3] else []
    if products is None:
        return None
    pairs: Any = zip(factors, ([(1, None)], parts[0], parts[-1], products), strict=True)
    terms = [(factor * n, mask) for factor, part in pairs if factor for n, mask in part]
    result = Indicator(terms, shape, fake.dtype) if len(terms) <= _MOST_TERMS else None
    return _as_one_mask(result) if result and fake.dtype == torch.bool else result


def _products(layout: Segmented, first: Terms, second: Terms, shape: Any) -> Terms | None:
    found: Terms = []
    for (m, a), (n, b) in itertools.product(*sorted((first, second), key=len)):
        a, b = (a, b) if isinstance(a, KeyMask) or b is None else (b, a)
        both = a if b is None else grouping.both(a, b, shape) if isinstance(a, KeyMask) else a & b  # type: ignore[operator]
        if both is None and b is not None:
            return None
        found.append((m * n, both))
    return found


def _as_one_mask(found: Indicator) -> Indicator | KeyMask:
    """`(pred == k) & (target != k)` is a part of one key mask, and so can select."""
    masks = [mask for _, mask in found.terms if isinstance(mask, KeyMask)]
    if len(masks) < len(found.terms) or len(set(map(grouping.family, masks))) > 1:
        return found
    first, every = masks[0], torch.ones_like(masks[0].source, dtype=torch.int64)
    valid = sum(
        n * (every if m.valid is None else m.valid)
        for (n, _), m in zip(found.terms, masks, strict=True)
    )
    return KeyMask(first.source, first.lower, first.upper, first.is_open, valid != 0)  # type: ignore[arg-type]


def dense(layout: Segmented, found: Indicator) -> Rounds:
    total = layout.full([], 0, torch.int64)
    for factor, mask in found.terms:
        part = grouping.dense(layout, mask).data if isinstance(mask, KeyMask) else mask
        total = total + (factor if part is None else factor * part)
    return Rounds(total.to(found.dtype), layout.scope)


def counted(layout: Segmented, node: fx.Node) -> Rounds | None:
    """The rule for a reduction of a whole mask, which it takes from the counts."""
    name, fake = label(node), value(node)
    if name not in ("sum", "mean", "any", "count_nonzero") or fake.dim():
        return None
    found, source = layout.get(node.args[0]), value(node.args[0])
    terms = _terms(found) if isinstance(found, (KeyMask, Indicator)) else None
    if not terms or (name in ("any", "count_nonzero") and source.dtype != torch.bool):
        return None
    size = math.prod(map(layout.size, source.shape))
    total = layout.scope.numbers * 0
    for factor, mask in terms:
        if isinstance(mask, KeyMask):
            total = total + factor * grouping.selection_of(layout, mask).segments.counts
        else:
            total = total + factor * (size if mask is None else mask.sum())
    total = total > 0 if name == "any" else total.to(fake.dtype) / size if name == "mean" else total
    return layout.wrapped(total, fake, None)
