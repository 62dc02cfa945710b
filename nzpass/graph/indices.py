"""The subscripts of ATen's index and index_put, in which a mask may stand among integers."""

from collections.abc import Sequence
from typing import Any

import torch
from torch import fx

from nzpass import ops
from nzpass.graph.builder import Builder
from nzpass.graph.limits import tensor_obstacle
from nzpass.graph.sizes import Size, broadcasts_to, same_size, value

aten = torch.ops.aten

INDEX = aten.index.Tensor
INDEX_PUT = aten.index_put.default
MASK_DTYPES = (torch.bool, torch.uint8)
UNMATCHED = "its mask's count has to broadcast with another index"


def is_mask(index: Any) -> bool:
    fake = value(index)
    return isinstance(fake, torch.Tensor) and fake.dtype in MASK_DTYPES


def indices_of(node: fx.Node) -> list[Any]:
    """The subscript of an index or index_put node: None for a dimension taken whole."""
    return list(node.args[1])  # type: ignore[arg-type]


def sole_mask(node: fx.Node) -> tuple[fx.Node, int]:
    """The mask in a subscript, and its place there."""
    return next((i, place) for place, i in enumerate(indices_of(node)) if is_mask(i))


def is_mixed(node: fx.Node) -> bool:
    return sum(index is not None for index in indices_of(node)) > 1


def accumulates(index_put: fx.Node) -> bool:
    return bool(
        index_put.args[3] if len(index_put.args) > 3 else index_put.kwargs.get("accumulate")
    )


def values_fit(index_put: fx.Node, shape: Sequence[Size]) -> bool:
    """Whether the values that `index_put` writes provably fill an indexed part of `shape`."""
    base, values = value(index_put.args[0]), value(index_put.args[2])
    alike = (values.dtype, values.device) == (base.dtype, base.device)
    return alike and broadcasts_to(values.shape, shape)


def index_lengths(node: fx.Node) -> list[Size]:
    """The lengths of a subscript's integer indices that its mask's count has to match."""
    integers = [value(i) for i in indices_of(node) if i is not None and not is_mask(i)]
    return [i.shape[-1] for i in integers if i.dim() and not same_size(i.shape[-1], 1)]


def mask_obstacle(node: fx.Node) -> str | None:
    """Why the kernels cannot take the masks in a subscript, if they cannot."""
    masks = list(dict.fromkeys(filter(is_mask, indices_of(node))))
    if reason := tensor_obstacle([value(node.args[0]), *map(value, masks)]):
        return reason
    if any(value(mask).dim() == 0 for mask in masks):
        return "its mask has no dimensions"
    return UNMATCHED if len(masks) > 1 else None


def integer_subscript(build: Builder, selection: fx.Node, count: Any) -> list[Any]:
    """The origin's subscript, with integers for its mask; Inductor generates the rest."""
    mask, _ = sole_mask(build.origin)
    columns = build.columns(build.call(ops.COORDINATES, selection, list(value(mask).shape), count))
    parts = indices_of(build.origin)
    return [i for part in parts for i in (columns if part is mask else [part])]
