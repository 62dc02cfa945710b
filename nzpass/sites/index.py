"""Reads through a mask.

x[mask]         ->  compress(scan(mask), x, count)
x[mask, index]  ->  x[*coordinates(scan(mask), mask.shape, count).unbind(1), index]
"""

import functools
from collections.abc import Mapping, Sequence
from typing import Any

import torch
from torch import Tensor, fx

from nzpass._torch import dynamo
from nzpass._torch.dynamo import Call
from nzpass._torch.symbols import is_data_dependent, is_sized
from nzpass.distributed import shards
from nzpass.distributed.description import Operation
from nzpass.distributed.shards import layout_of
from nzpass.graph.indices import (
    INDEX,
    UNMATCHED,
    index_lengths,
    indices_of,
    integer_subscript,
    is_mask,
    is_mixed,
    mask_obstacle,
    sole_mask,
)
from nzpass.graph.sizes import Size, same_size, value
from nzpass.layout import rules
from nzpass.ops.move import packed_shape
from nzpass.sites import subscripts
from nzpass.sites.declaration import Arguments, Op, Spelled, Spelling, Tracing
from nzpass.sites.subscripts import mask_alone, parts_of, through_whole


def _is_selected(index: Any) -> bool:
    """Whether an index has a data-dependent size, which DTensor cannot gather with."""
    return isinstance(index, Tensor) and is_sized(index)


def _index_select(input: Any, dim: int, index: Any) -> Operation | None:
    if not (_is_selected(index) and index.dim() == 1 and -input.dim() <= dim < input.dim()):
        return None
    return _on_shards(input, (*[slice(None)] * (dim % input.dim()), index))


def _on_shards(source: Any, key: Any) -> Operation | None:
    if not any(is_mask(part) or _is_selected(part) for part in parts_of(key)):
        return None
    if not (alone := mask_alone(source, key)):
        return through_whole("index", source, key, None, lambda x, key, _: subscripts.index(x, key))
    mask, dim = alone
    rule, masked = functools.partial(rules.index, dim=dim), range(dim, dim + mask.dim())

    def local(input: Any, mask: Any) -> Any:
        kept = input.to_local()[(*[slice(None)] * dim, mask.to_local())]
        # With the count outermost in memory no stride depends on it, which DTensor cannot trace.
        kept = kept.movedim(dim, 0).contiguous().movedim(0, dim)
        shape = packed_shape(input.shape, dim, len(masked), 0)
        return shards.wrap(kept, input, rule(layout_of(input), layout_of(mask)), shape)

    return Operation("index", {"input": source, "mask": mask}, rule, local, ["mask"], masked)


def _torch_traces(parts: tuple[Any, ...], masks: list[Tensor]) -> bool:
    """Whether torch's own rule is right for a subscript: see `subscripts.index`."""
    mask, count = masks[0], dynamo.known_count(masks[0])
    integers = [part for part in parts if isinstance(part, Tensor) and not is_mask(part)]
    lengths = [index.shape[-1] for index in integers if index.dim()]
    return (
        all(other is mask for other in masks)
        and mask.dtype == torch.bool
        and mask.dim() > 0
        and not any(isinstance(part, subscripts.LITERALS) for part in parts)
        and all(same_size(n, 1) or (count is not None and same_size(n, count)) for n in lengths)
    )


class Index(Op):
    """`x[mask]`, `x[:, mask]` and `x[mask, index]`, with a bool or uint8 mask of any rank."""

    spellings, substitutes = ("getitem",), (subscripts.index, subscripts.read_at_counts)
    overloads = (INDEX,)
    on_shards = {"getitem": _on_shards, "index_select": _index_select}

    def applies(self, spelling: str, args: Sequence[Any], kwargs: Mapping[str, Any]) -> bool:
        return any(map(is_mask, parts_of(args[1])))

    def trace(self, tracing: Tracing, call: Call) -> Any:
        source, key = call.args
        masks = list(filter(is_mask, parts_of(key)))
        with tracing.site(*call.tensors):
            if subscripts.counted_places(source, key):
                return call.run_as(subscripts.read_at_counts)
            if _torch_traces(parts_of(key), masks):
                return tracing.counted(call.run(), masks[0], masks[0].numel())
            return call.run_as(subscripts.index)

    def is_site(self, given: Arguments) -> bool:
        return any(map(is_mask, given["indices"]))

    def obstacle(self, given: Arguments) -> str | None:
        if (reason := mask_obstacle(given.node)) or not is_mixed(given.node):
            return reason
        mask, count = self.selects(given.node)
        counted = is_data_dependent(count) or same_size(value(mask).numel(), 0)
        matched = counted and all(same_size(n, count) for n in index_lengths(given.node))
        return None if matched else UNMATCHED

    def selects(self, node: fx.Node) -> tuple[fx.Node, Size]:
        indices = indices_of(node)
        places = [place for place, index in enumerate(indices) if index is not None]
        rank = max(1 if is_mask(indices[p]) else value(indices[p]).dim() for p in places)
        # Index dimensions stay in place if they are adjacent, and otherwise come first.
        adjacent = places[-1] - places[0] == len(places) - 1
        return sole_mask(node)[0], value(node).shape[(places[0] if adjacent else 0) + rank - 1]

    def spell(self, build: Spelling) -> Spelled:
        node = build.origin
        source, (mask, dim) = node.all_input_nodes[0], sole_mask(node)
        selection = build.scan(mask)
        count = build.count(selection, self.selects(node)[1])
        if is_mixed(node):
            result = build.call(node.target, source, integer_subscript(build, selection, count))
            return Spelled(selection, result, "as scan and coordinates")
        result = build.compress(
            selection, source, dim, value(mask).dim(), count, value(node).stride()
        )
        return Spelled(selection, result, "as scan and compress")
