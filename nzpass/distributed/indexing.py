"""Describes masked reads and writes, and slices, of DTensors."""

from __future__ import annotations

import functools
from collections.abc import Callable, Sequence
from typing import Any

import torch
from torch import Tensor

from nzpass import subscripts
from nzpass._torch.dtensors import is_dtensor
from nzpass._torch.graphs import is_data_dependent
from nzpass.analysis.sites import is_mask
from nzpass.distributed import shards
from nzpass.distributed.description import (
    Operand,
    Operation,
    checked_layout,
    replicated_result,
    whole_operand,
)
from nzpass.distributed.shards import layout_of, shape_of
from nzpass.layout import Layout, rules
from nzpass.ops.move import packed_shape
from nzpass.subscripts import parts_of


def _mask_alone(source: Any, key: Any) -> tuple[Any, int] | None:
    """The mask and its first dimension, if the rest of the subscript takes dimensions whole."""
    parts = parts_of(key)
    others = [
        i
        for i, p in enumerate(parts)
        if not (p is Ellipsis or (isinstance(p, slice) and p == slice(None)))
    ]
    if len(others) != 1:
        return None
    (place,) = others
    mask = parts[place]
    if getattr(mask, "dtype", None) != torch.bool or mask.dim() == 0:
        return None
    after_ellipsis = any(part is Ellipsis for part in parts[:place])
    dim = source.dim() - mask.dim() - (len(parts) - place - 1) if after_ellipsis else place
    subscripts.require_mask_fits(mask, source, dim)
    return mask, dim


def through_whole(
    name: str, source: Any, key: Any, values: Any, local: Callable[..., Any]
) -> Operation:
    """Any other subscript with a mask. `local` takes the input, and the local key and values."""
    operands = {"input": whole_operand(name, "input", source)}
    for place, part in enumerate(parts_of(key)):
        if isinstance(part, Tensor):
            role = f"{'mask' if is_mask(part) else 'index'} {place}"
            operands[role] = whole_operand(name, role, part, part.dtype == torch.bool)
    if isinstance(values, Tensor) and (values.dim() or is_dtensor(values)):
        operands["values"] = whole_operand(name, "values", values)

    def rule(*layouts: Layout) -> None:
        for role, layout in zip(operands, layouts, strict=True):
            rules.accept(name, role, layout, None)

    def run(input: Any, *others: Any) -> Any:
        locals_ = (tensor.to_local() for tensor in others)
        local_key = tuple(
            next(locals_) if isinstance(part, Tensor) else part for part in parts_of(key)
        )
        return local(input, local_key, next(locals_, values))

    return Operation(name, operands, rule, run)


def _is_selected(index: Any) -> bool:
    """Whether an index has a data-dependent size, which DTensor cannot gather with."""
    return isinstance(index, Tensor) and any(map(is_data_dependent, index.shape))


def index_select(input: Any, dim: int, index: Any) -> Operation | None:
    if not (_is_selected(index) and index.dim() == 1 and -input.dim() <= dim < input.dim()):
        return None
    return getitem(input, (*[slice(None)] * (dim % input.dim()), index))


def getitem(source: Any, key: Any) -> Operation | None:
    if all(isinstance(part, slice) or part is Ellipsis for part in parts_of(key)):
        return _slice(source, parts_of(key))
    if not any(is_mask(part) or _is_selected(part) for part in parts_of(key)):
        return None
    if not (alone := _mask_alone(source, key)):

        def from_whole(input: Any, key: Any, _: None) -> Any:
            return replicated_result(input, subscripts.index(input.to_local(), key))

        return through_whole("index", source, key, None, from_whole)

    mask, dim = alone
    masked = range(dim, dim + mask.dim())
    needed = checked_layout("index", "input", source).replicated(range(masked.stop))
    operands = {
        "input": Operand(source, needed),
        "mask": whole_operand("index", "mask", mask, True),
    }

    def local(input: Any, mask: Any) -> Any:
        kept = input.to_local()[(*[slice(None)] * dim, mask.to_local())]
        # With the count outermost in memory no stride depends on it, which DTensor cannot trace.
        kept = kept.movedim(dim, 0).contiguous().movedim(0, dim)
        layout = rules.index(needed, layout_of(mask), dim)
        return shards.wrap(kept, input, layout, packed_shape(shape_of(input), dim, len(masked), 0))

    return Operation("index", operands, functools.partial(rules.index, dim=dim), local, masked)


def _slice(source: Any, parts: Sequence[Any]) -> Operation | None:
    """Slices themselves are DTensor's. This gathers the dimensions that they cut, and no others."""
    slices = [part for part in parts if part is not Ellipsis]
    place = next((i for i, part in enumerate(parts) if part is Ellipsis), len(slices))
    slices[place:place] = [slice(None)] * (source.dim() - len(slices))
    bounds = [bound for part in slices for bound in (part.start, part.stop, part.step)]
    usual = is_dtensor(source) and all(
        type(p).__name__ in ("Shard", "Replicate", "Partial") for p in source.placements
    )
    if len(slices) != source.dim() or any(isinstance(b, Tensor) for b in bounds) or not usual:
        return None
    layout = layout_of(source)
    if layout.partial or not layout.sharding_axes():
        return None

    def is_whole(part: slice, size: int) -> bool:
        limits = (part.start, part.stop, part.step, size)
        return not any(map(is_data_dependent, limits)) and range(size)[part] == range(size)

    sharded = [d for d, axes in enumerate(layout.dims) if axes]
    bounded = [d for d in sharded if slices[d] != slice(None)]
    cut = [d for d in bounded if not is_whole(slices[d], source.shape[d])]

    def rule(layout: Layout) -> Layout:
        ends = [0 if d in cut else 1 for d in range(source.dim())]
        return rules.slice(layout, [1] * len(ends), [0] * len(ends), ends).layout

    def local(input: Any) -> Any:
        key = tuple(
            slice(None) if d in sharded and d not in cut else s for d, s in enumerate(slices)
        )
        return input[key]

    return Operation(
        "slice",
        {"input": Operand(source, layout.replicated(cut))},
        rule,
        local,
        None,
        bool(bounded),
    )


def narrow(input: Any, dim: int, start: Any, length: Any) -> Operation | None:
    if not (
        isinstance(start, int) and isinstance(length, int) and -input.dim() <= dim < input.dim()
    ):
        return None
    size = shape_of(input)[dim]
    if is_data_dependent(size) or not 0 <= start <= start + length <= size:
        return None
    return _slice(input, (*[slice(None)] * (dim % input.dim()), slice(start, start + length)))


def setitem(target: Any, key: Any, values: Any) -> Operation | None:
    if not any(map(is_mask, parts_of(key))):
        return None
    layout = checked_layout("index_put", "input", target)
    one_value = not isinstance(values, Tensor) or values.dim() == 0
    alone = _mask_alone(target, key)
    if not (alone and one_value):

        def write_whole(input: Any, key: Any, values: Any) -> None:
            whole = input.to_local().clone()
            whole[key] = values
            written = replicated_result(input, whole)
            shards.write_back(target, written)

        return through_whole("index_put", target, key, values, write_whole)

    mask, dim = alone
    needed = checked_layout("index_put", "mask", mask).replicated(())
    if needed.dims != layout.dims[dim : dim + mask.dim()]:
        needed = needed.replicated()
    operands = {
        "input": Operand(target, layout.replicated(())),
        "mask": Operand(mask, needed, True),
    }
    if is_dtensor(values):
        operands["values"] = whole_operand("index_put", "values", values)

    def rule(input: Layout, mask: Layout, value: Layout | None = None) -> Layout:
        if value:
            rules.accept("index_put", "value", value, None)
        return rules.index_put(input, mask, dim=dim)

    def fill(input: Any, mask: Any, value: Any = values) -> None:
        from torch.distributed.tensor import Partial

        if isinstance(value, Tensor) and not is_dtensor(value):
            value = replicated_result(input, value.to(input.device))
        if is_dtensor(value):  # each rank's gradient covers the places that it filled
            summed = [Partial() if p.is_shard() else p for p in input.placements]
            value = value.to_local(grad_placements=summed)
        covered = shards.local_mask(mask, input, dim, mask.dim())
        covered = covered[(..., *[None] * (input.dim() - dim - mask.dim()))]
        filled = input.to_local().masked_fill(covered, value)
        written = shards.wrap(filled, input, layout_of(input), shape_of(input))
        shards.write_back(target, written)

    return Operation("index_put", operands, rule, fill)
