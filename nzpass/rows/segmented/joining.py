"""Puts the values of several arms together, in the order of their rounds."""

from __future__ import annotations

from collections.abc import Sequence
from typing import TYPE_CHECKING, Any

import torch
from torch import Tensor

from nzpass.rows.segmented.values import Rounds, Scope

if TYPE_CHECKING:
    from nzpass.rows.segmented.layout import Segmented


def joined(
    layout: Segmented, items: Sequence[tuple[Scope, Any]], dim: int | None
) -> tuple[Tensor, Tensor | None]:
    """The data of the items. If their sizes differ in `dim`, their rows and their counts."""
    rounds = [scope.rounds for scope, _ in items]
    data = [
        item.data if isinstance(item, Rounds) else item.expand(scope.size, *item.shape)
        for scope, item in items
    ]
    data = [each.to(layout.scope.device) for each in data]
    if dim is None:
        return _in_order(data, rounds), None
    counts, owners = [], []
    for number, (scope, item) in enumerate(items):
        if isinstance(item, Rounds) and item.segments:
            item.segments.require_order()
            counts.append(item.segments.counts)
            owners.append(scope.rounds[item.segments.groups])
        else:
            length = data[number].shape[1 + dim]
            data[number] = data[number].movedim(1 + dim, 1).flatten(0, 1).unsqueeze(1 + dim)
            counts.append(torch.full_like(scope.rounds, length))
            owners.append(scope.rounds[:, None].expand(scope.size, length).flatten())
    return _in_order(data, owners), _in_order(counts, rounds)


def _in_order(parts: list[Tensor], rounds: list[Tensor]) -> Tensor:
    return parts[0] if len(parts) == 1 else torch.cat(parts)[torch.cat(rounds).argsort(stable=True)]
