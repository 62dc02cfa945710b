"""A slice of a DTensor is DTensor's own, once the dimensions that it cuts have been gathered."""

from typing import Any

import torch
from torch import Tensor

from nzpass._torch.dtensors import is_dtensor, is_supported
from nzpass._torch.symbols import is_data_dependent
from nzpass.distributed.description import Operation
from nzpass.distributed.shards import layout_of
from nzpass.layout import Layout, rules
from nzpass.sites.declaration import Op
from nzpass.sites.subscripts import parts_of


def _slice(source: Any, key: Any) -> Operation | None:
    parts = list(parts_of(key))
    if not all(type(part) in (slice, int) or part is Ellipsis or part is None for part in parts):
        return None
    place = next((i for i, part in enumerate(parts) if part is Ellipsis), len(parts))
    parts = [part for part in parts if part is not Ellipsis]
    parts[place:place] = [slice(None)] * (source.dim() - sum(part is not None for part in parts))
    slices = [part for part in parts if part is not None]
    bounds = [b for p in slices if isinstance(p, slice) for b in (p.start, p.stop, p.step)]
    usual = is_dtensor(source) and is_supported(source)
    if len(slices) != source.dim() or any(isinstance(b, Tensor) for b in bounds) or not usual:
        return None
    layout = layout_of(source)
    sharded = [d for d, axes in enumerate(layout.dims) if axes]
    if layout.partial or not sharded or any(isinstance(slices[d], int) for d in sharded):
        return None
    # DTensor gathers a dimension of dynamic size even if the subscript takes it whole.
    constant = all(isinstance(source.shape[d], int) for d in sharded)
    if constant and not all(isinstance(part, slice) for part in parts):
        return None

    def is_whole(part: slice, size: int) -> bool:
        limits = (part.start, part.stop, part.step, size)
        if any(map(is_data_dependent, limits)):
            return False
        from_start = part.start in (None, 0) or part.start <= -size
        to_end = part.stop is None or part.stop >= size
        return bool(size == 0 or (from_start and to_end and part.step in (None, 1)))

    bounded = [d for d in sharded if slices[d] != slice(None)]
    cut = [d for d in bounded if not is_whole(slices[d], source.shape[d])]

    def rule(layout: Layout) -> Layout:
        ends = [0 if d in cut else 1 for d in range(source.dim())]
        return rules.slice(layout, [1] * len(ends), [0] * len(ends), ends).layout

    def local(input: Any) -> Any:
        view, dim = input[...], source.dim()
        for part in reversed(parts):
            dim -= part is not None
            if part is None:
                view = view.unsqueeze(dim)
            elif isinstance(part, int):
                view = view.select(dim, part)
            elif dim in cut or not (dim in sharded or part == slice(None)):
                step = 1 if part.step is None else part.step
                view = torch.ops.aten.slice.Tensor(view, dim, part.start, part.stop, step)
        return view

    return Operation("slice", {"input": source}, rule, local, view=True)


def _narrow(input: Any, dim: int, start: Any, length: Any) -> Operation | None:
    if not (
        isinstance(start, int) and isinstance(length, int) and -input.dim() <= dim < input.dim()
    ):
        return None
    size = input.shape[dim]
    if is_data_dependent(size) or not 0 <= start <= start + length <= size:
        return None
    return _slice(input, (*[slice(None)] * (dim % input.dim()), slice(start, start + length)))


class Slice(Op):
    """A slice or `narrow` of a DTensor that cuts a sharded dimension."""

    is_view = True
    on_shards = {"getitem": _slice, "narrow": _narrow}
