"""The primitives that order and group rows. A compile emits them if its back end has them."""

import torch
from torch import Tensor


@torch.library.custom_op("nzpass::_order", mutates_args=())
def order(values: Tensor, firsts: Tensor, count: int, descending: bool, positions: bool) -> Tensor:
    """For each row and each of `firsts`, `count` values from that rank of the stable order, or
    their `positions`. A rank outside the row is the nearest inside. An empty row gives anything."""
    if not values.shape[1]:
        return _ordered(values, firsts, count, descending, positions).zero_()
    ranks = (firsts[:, None] + torch.arange(count, device=firsts.device)).flatten()
    ordered = values.sort(stable=True, descending=descending)[positions]
    return ordered[:, ranks.clamp(0, values.shape[1] - 1)].contiguous()


@order.register_fake
def _ordered(
    values: Tensor, firsts: Tensor, count: int, descending: bool, positions: bool
) -> Tensor:
    dtype = torch.int64 if positions else values.dtype
    return values.new_empty(values.shape[0], firsts.shape[0] * count, dtype=dtype)


@torch.library.custom_op("nzpass::_group", mutates_args=())
def group(rows: Tensor) -> Tensor:
    """The number of each row of integers among the sorted distinct ones, and then their count."""
    distinct, inverse = rows.unique(dim=0, return_inverse=True)
    return torch.cat([inverse, inverse.new_full([1], len(distinct))])


group.register_fake(lambda rows: rows.new_empty(rows.shape[0] + 1, dtype=torch.int64))


@torch.library.custom_op("nzpass::_search", mutates_args=())
def search(bounds: Tensor, values: Tensor, right: bool) -> Tensor:
    """`searchsorted` of one vector in another."""
    return torch.searchsorted(bounds.contiguous(), values.contiguous(), right=right)


search.register_fake(
    lambda bounds, values, right: values.new_empty(values.shape, dtype=torch.int64)
)


@torch.library.custom_op("nzpass::_suppress", mutates_args=())
def suppress(boxes: Tensor, threshold: Tensor) -> Tensor:
    """Which boxes overlap no earlier one that is kept by more than a float64 threshold."""
    areas, keep = (
        (boxes[:, 2:] - boxes[:, :2]).prod(1),
        boxes.new_ones(len(boxes), dtype=torch.bool),
    )
    for i, box in enumerate(boxes):
        sides = box[2:].minimum(boxes[:i, 2:]) - box[:2].maximum(boxes[:i, :2])
        shared = sides.clamp(min=0).prod(1)
        overlaps = (shared / (areas[:i] + areas[i] - shared)).double() > threshold
        keep[i] = not (overlaps & keep[:i]).any()
    return keep


suppress.register_fake(lambda boxes, threshold: boxes.new_empty(boxes.shape[0], dtype=torch.bool))


@torch.library.custom_op("nzpass::_accumulate", mutates_args=())
def accumulate(
    base: Tensor, index: Tensor, values: Tensor, reduction: str, keeps_base: bool, wraps: bool
) -> Tensor:
    """A matrix with each row of `values` combined, by "sum", "amax" or "amin", into the row that
    `index` names. If that `wraps`, a negative index counts from the end."""
    index = index.long() + (index < 0) * len(base) * wraps
    places = index[:, None].expand_as(values)
    return base.scatter_reduce(0, places, values, reduction, include_self=keeps_base).contiguous()


accumulate.register_fake(lambda base, *rest: base.new_empty(base.shape))
