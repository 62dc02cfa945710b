"""Ops that evaluate a formula at the selected rows alone, with no packed copy of its operands.

_reduce reduces the values, _map writes them in their places, and _compress_map packs them.

The first `ndims[i]` dimensions of operand i are under the selection, and the others broadcast to
`row`. An operand with no such dimension is the same for every row.
"""

import math
from collections.abc import Sequence
from typing import Any

import torch
from torch import Tensor

from nzpass.ops.predicate import decode, evaluate, require_broadcast, require_operands_fit
from nzpass.ops.selection import bits_of, require


def identity(reduction: str, dtype: torch.dtype) -> float:
    """What a reduction of nothing gives."""
    if reduction in ("sum", "prod"):
        return int(reduction == "prod")
    if dtype == torch.bool:
        return reduction == "amin"
    if dtype.is_floating_point:
        return torch.inf if reduction == "amin" else -torch.inf
    return torch.iinfo(dtype).max if reduction == "amin" else torch.iinfo(dtype).min


def _reduced(values: Tensor, reduction: str) -> Tensor:
    padded = torch.cat([values.flatten(), values.new_full([1], identity(reduction, values.dtype))])
    return getattr(padded, reduction)()


def _require_rows_fit(
    operands: Sequence[Tensor], ndims: Sequence[int], length: int, row: Sequence[int]
) -> None:
    for operand, ndim in zip(operands, ndims, strict=True):
        if ndim:
            require(math.prod(operand.shape[:ndim]) == length, "an operand has too few rows")
        require_broadcast(operand.shape[ndim:], row)


def _selected(
    mask: Tensor, operands: Sequence[Tensor], ndims: Sequence[int], formula: str, row: Sequence[int]
) -> Tensor:
    rows = [t.flatten(0, n - 1)[mask] if n else t for t, n in zip(operands, ndims, strict=True)]
    return evaluate(decode(formula), [*rows, mask]).expand(int(mask.sum()), *row)


@torch.library.custom_op("nzpass::_reduce", mutates_args=())
def reduce(
    selection: Tensor,
    operands: Sequence[Tensor],
    ndims: Sequence[int],
    formula: str,
    shape: Sequence[int],
    reduction: str,
) -> Tensor:
    """The "sum", "amax" or "amin" of all the values. `shape` is the length, and then the row."""
    values = _selected(bits_of(selection, shape[0]), operands, ndims, formula, shape[1:])
    return _reduced(values, reduction)


@reduce.register_fake
def _(selection: Tensor, operands: Any, ndims: Any, formula: str, shape: Any, _: str) -> Tensor:
    _require_rows_fit(operands, ndims, shape[0], shape[1:])
    return selection.new_empty((), dtype=decode(formula)[-1].dtype)


@torch.library.custom_op("nzpass::_reduce_all", mutates_args=())
def reduce_all(
    operands: Sequence[Tensor], formula: str, shape: Sequence[int], reduction: str
) -> Tensor:
    """`_reduce` with no selection: the formula itself gives the identity where it has to."""
    return _reduced(evaluate(decode(formula), operands).expand(shape), reduction)


@reduce_all.register_fake
def _(operands: Sequence[Tensor], formula: str, shape: Sequence[int], reduction: str) -> Tensor:
    require_operands_fit(formula, [operand.shape for operand in operands], shape)
    return operands[0].new_empty((), dtype=decode(formula)[-1].dtype)


@torch.library.custom_op("nzpass::_compress_map", mutates_args=())
def compress_map(
    selection: Tensor,
    operands: Sequence[Tensor],
    ndims: Sequence[int],
    formula: str,
    shape: Sequence[int],
    count: int,
) -> Tensor:
    """The values themselves, `count` rows of them."""
    values = _selected(bits_of(selection, shape[0]), operands, ndims, formula, shape[1:])
    return values.clone(memory_format=torch.contiguous_format)


@compress_map.register_fake
def _(selection: Tensor, operands: Any, ndims: Any, formula: str, shape: Any, count: int) -> Tensor:
    _require_rows_fit(operands, ndims, shape[0], shape[1:])
    return selection.new_empty((count, *shape[1:]), dtype=decode(formula)[-1].dtype)


@torch.library.custom_op("nzpass::_map", mutates_args=())
def map_(
    selection: Tensor,
    operands: Sequence[Tensor],
    ndims: Sequence[int],
    formula: str,
    base: Tensor,
    ndim: int,
) -> Tensor:
    """A copy of `base`, with the values in the selected places of its first `ndim` dimensions."""
    mask, result = bits_of(selection, base.shape[:ndim].numel()), base.clone()
    values = _selected(mask, operands, ndims, formula, base.shape[ndim:])
    result[mask.view(base.shape[:ndim])] = values
    return result


@map_.register_fake
def _(selection: Tensor, operands: Any, ndims: Any, _: str, base: Tensor, ndim: int) -> Tensor:
    _require_rows_fit(operands, ndims, math.prod(base.shape[:ndim]), base.shape[ndim:])
    return torch.empty_like(base)


torch.library.define(
    "nzpass::_map_",
    "(Tensor selection, Tensor[] operands, SymInt[] ndims, str formula, Tensor(a!) base, "
    "SymInt ndim) -> Tensor(a!)",
)
torch.library.register_fake("nzpass::_map_", lambda *arguments: arguments[4])
