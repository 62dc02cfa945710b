"""Recognises, in Dynamo's graph, a selection of which only sums and sizes are used."""

import operator
from dataclasses import dataclass, field

import torch
from torch import fx

from nzpass._torch.dtensors import FAKE
from nzpass._torch.nodes import assert_scalar
from nzpass._torch.symbols import expression, is_data_dependent


@dataclass
class Totals:
    sums: dict[fx.Node, bool] = field(default_factory=dict)  # and whether it is a mean
    sizes: dict[fx.Node, int] = field(default_factory=dict)  # and how many times the count it is
    bounds: list[fx.Node] = field(default_factory=list)  # sizes that are only checked to be counts
    shards: list[fx.Node] = field(default_factory=list)  # attributes that only those sizes use


def totals_of(selection: fx.Node, length: int) -> Totals | None:
    """The uses of a selection from `length` places, or None if one needs its elements."""
    result = selection.meta[FAKE]
    counts = [size for size in getattr(result, "shape", ()) if is_data_dependent(size)]
    if len(counts) != 1:
        return None
    totals = Totals()
    # Dynamo reads a DTensor's data-dependent size off its shard.
    totals.shards = [user for user in selection.users if user.target is getattr]
    users = [user for user in selection.users if user not in totals.shards]
    for user in (*users, *(user for shard in totals.shards for user in shard.users)):
        fake = user.meta.get(FAKE, user.meta.get("val"))
        reduction = {torch.sum: "sum", torch.mean: "mean"}.get(user.target, user.target)  # type: ignore[arg-type]
        if reduction in ("sum", "mean") and user.args == (selection,) and not user.kwargs:
            totals.sums[user] = reduction == "mean"
        elif (
            isinstance(fake, torch.SymInt)
            and (ratio := expression(fake) / expression(counts[0])).is_Integer
        ):
            if ratio == 1 and all(_is_bound(check, user, length) for check in user.users):
                totals.bounds.append(user)
            else:
                totals.sizes[user] = int(ratio)
        else:
            return None
    return totals


def _is_bound(check: fx.Node, size: fx.Node, length: int) -> bool:
    """Whether `check` only asserts what is true of any count; a user's own check is not that."""
    asserted = all(user.target is assert_scalar for user in check.users)
    return asserted and (check.target, check.args) in (
        (operator.ge, (size, 0)),
        (operator.le, (size, length)),
    )
