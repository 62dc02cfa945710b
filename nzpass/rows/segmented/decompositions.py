"""Spells the ops that have no rule for all rounds at once, with ops that have."""

from collections.abc import Callable
from typing import Any

import torch
from torch import Tensor

from nzpass.rows import decompositions

aten = torch.ops.aten
_NONE, _MEAN = 0, 1  # of a loss's `reduction`


def _nll_loss(x: Tensor, target: Tensor, weight: Any, reduction: int, ignored: int) -> Any:
    counted = target != ignored
    places = target.long() * counted
    weights = counted.to(x.dtype) if weight is None else weight[places] * counted
    losses = torch.where(counted, -x.gather(-1, places[..., None])[..., 0] * weights, 0)
    total = weights.sum()
    return (
        losses
        if reduction == _NONE
        else losses.sum() / total
        if reduction == _MEAN
        else losses.sum(),
        total,
    )


TABLE: dict[Any, Callable[..., Any]] = decompositions.TABLE | {
    aten.nll_loss_forward.default: _nll_loss
}
