"""Selections and gathers, for all rounds at once."""

from __future__ import annotations

from collections.abc import Mapping, Sequence
from typing import TYPE_CHECKING, Any

import torch
from torch import Tensor, fx

from nzpass._torch.nodes import read_scalar
from nzpass.graph.indices import is_mask
from nzpass.graph.sizes import same_size, value
from nzpass.rows import table
from nzpass.rows.segmented import grouping
from nzpass.rows.segmented.values import Indicator, KeyMask, Rounds, Segments, Selection

if TYPE_CHECKING:
    from nzpass.rows.segmented.layout import Segmented

aten = torch.ops.aten


def selection(layout: Segmented, mask: fx.Node) -> Selection:
    found = layout.get(mask)
    if isinstance(found, Indicator):
        return grouping.selection_of(layout, layout.tensor(mask))
    if not isinstance(found, (KeyMask, Rounds)):
        raise layout.refuse("it selects by a mask that is the same in every round")
    return grouping.selection_of(layout, layout.values[mask])


def _nonzero(layout: Segmented, node: fx.Node) -> Rounds:
    found, mask = selection(layout, node.all_input_nodes[0]), layout.get(node.args[0])
    places = list(found.places)
    if found.lead is not None:
        places[0] = mask.segments.positions[found.lead]
    result = layout.wrapped(torch.stack(places, 1)[:, None], value(node), found.segments)
    if isinstance(mask, KeyMask) and mask.lower and mask.upper and len(places) == 1:
        result.origin = "rows", grouping.family(mask), id(mask.valid)
    return result


def selected(layout: Segmented, source: Any, found: Selection, dim: int) -> Rounds:
    """The rows of `source` under a mask that covers dimensions from `dim`."""
    covered = range(dim, dim + len(found.places))
    if not isinstance(source, Rounds):
        if found.lead is not None:
            raise layout.refuse("it pairs the rows of a group with those of a fixed tensor")
        rows = source.movedim(tuple(covered), tuple(range(len(covered))))[tuple(found.places)]
    else:
        if source.dim != (None if found.lead is None else dim):
            raise layout.refuse(
                "it selects along one dimension of a group, and has its rows in another"
            )
        data = source.data.movedim(tuple(1 + d for d in covered), tuple(range(1, 1 + len(covered))))
        rows = data[(found.segments.groups if found.lead is None else found.lead, *found.places)]
    return Rounds(rows.unsqueeze(1 + dim), layout.scope, found.segments, dim)


def _index(layout: Segmented, node: fx.Node) -> Any:
    source, indices = layout.arguments().values()
    used = [(dim, index) for dim, index in enumerate(indices) if index is not None]
    if not any(is_mask(index) for _, index in used):
        return gather(layout, node)
    if len(used) > 1:
        raise layout.refuse("it has a mask beside another index")
    ((dim, mask),), found = used, layout.tensor(source)
    rows = selection(layout, mask)
    if rows.lead is not None and getattr(found, "segments", None):
        found = layout.aligned(found, layout.get(mask).segments)
    return selected(layout, found, rows, dim)


def _masked_select(layout: Segmented, node: fx.Node) -> Any:
    source, mask = node.all_input_nodes[0], node.all_input_nodes[-1]
    if value(source).dim() != value(mask).dim() or not all(
        map(same_size, value(source).shape, value(mask).shape)
    ):
        raise layout.refuse("its mask broadcasts")
    return selected(layout, layout.tensor(source), selection(layout, mask), 0)


def _item(layout: Segmented, node: fx.Node) -> Rounds:
    found = layout.tensor(node.args[0])
    if found.segments:
        raise layout.refuse("it takes a group for one number")
    dtype = torch.float64 if found.data.is_floating_point() else found.data.dtype
    dtype = dtype if dtype in (torch.float64, torch.bool) else torch.int64
    same = layout.identity(found) if dtype == found.data.dtype else None
    return Rounds(
        found.data.detach().reshape(layout.scope.size).to(dtype), layout.scope, origin=same
    )


def _assert(layout: Segmented, node: fx.Node) -> None:
    layout.require(layout.tensor(node.args[0]).data != 0)


def inside(layout: Segmented, index: Tensor, size: Any, wraps: bool) -> Tensor:
    """An index from 0, which has to be below `size`."""
    index = index.long()
    index = torch.where(index < 0, index + size, index) if wraps else index
    layout.require(holds := (index >= 0) & (index < size))
    return index * holds


def taken(
    layout: Segmented,
    source: Any,
    indices: Mapping[int, Any],
    segments: Segments | None,
    rank: int,
    wraps: bool,
) -> Tensor:
    """`source` at some indices, which broadcast to `rank` dimensions. Those come first."""
    places = {dim: layout.lifted(index, segments, rank) for dim, index in indices.items()}
    spread = (slice(None), *[None] * rank)
    rounds = (segments.groups if segments else layout.scope.numbers)[spread]
    if not isinstance(source, Rounds):
        places = {
            dim: inside(layout, index, source.shape[dim], wraps) for dim, index in places.items()
        }
        return source.movedim(tuple(places), tuple(range(len(places))))[tuple(places.values())]  # type: ignore[no-any-return]
    own, lead = source.segments, rounds
    for dim, index in places.items():
        size = own.counts[rounds] if own and dim == source.dim else source.data.shape[1 + dim]
        places[dim] = inside(layout, index, size, wraps)
    if own and source.dim in places:
        lead = (own.starts[rounds] + places[source.dim]).clamp(max=source.data.shape[0] - 1)
        places[source.dim] = torch.zeros_like(lead)
    elif own:
        lead = own.rows[spread]
    data = source.data.movedim(tuple(1 + dim for dim in places), tuple(range(1, 1 + len(places))))
    return data[(lead, *places.values())]


def gather(layout: Segmented, node: fx.Node, source: Any = None) -> Rounds:
    """The rule for ops that take integer indices. `source` may stand for the first operand."""
    name, fake, old, flow = (
        table.operation(node),
        value(node),
        table.operands_of(node),
        table.flow_of(node),
    )
    if not flow or name not in ("index", "index_select", "embedding", "gather"):
        raise layout.refuse(f"nzpass has no rule for {name} in all rounds at once")
    source = layout.tensor(old[0]) if source is None else source
    places: Any
    indices = {dim: layout.tensor(old[number]) for number, dim in flow.indices.items()}
    segments, axes = layout.domain(), list(flow.results[0])
    ragged = getattr(source, "dim", None) if isinstance(source, Rounds) else None
    if name == "gather":
        for dim in (dim for dim in range(fake.dim()) if dim not in indices):
            if layout.varies(fake.shape[dim]):
                assert segments is not None
                places = Rounds(
                    segments.positions.view(-1, *[1] * fake.dim()), layout.scope, segments, dim
                )
            else:
                places = torch.arange(layout.size(fake.shape[dim]), device=fake.device).view(
                    -1, *[1] * (fake.dim() - dim - 1)
                )
            indices[dim] = places
        return layout.wrapped(
            taken(layout, source, indices, segments, fake.dim(), False), fake, segments
        )
    if ragged is not None and ragged not in indices and source.segments is not segments:
        raise layout.refuse("it pairs each row of a group with the others")
    new = [axis for axis in axes if axis not in flow.operands[0]]
    data = taken(layout, source, indices, segments, len(new), name == "index")
    order: Sequence[Any] = [*new, *(axis for axis in axes if axis not in new)]
    data = data.permute(0, *(1 + order.index(axis) for axis in axes))
    if name == "embedding" and (ignored := layout.arguments()["padding_idx"]) >= 0:
        data = torch.where(
            (layout.lifted(indices[0], segments) == ignored)[..., None], data.detach(), data
        )
    return layout.wrapped(data.expand(layout.shape(fake, segments)), fake, segments)


RULES = {
    aten.nonzero.default: _nonzero,
    aten.index.Tensor: _index,
    aten.masked_select.default: _masked_select,
    read_scalar: _item,
    aten._assert_async.default: _assert,
    aten._assert_async.msg: _assert,
}
