"""A slice of a DTensor is DTensor's own, once the dimensions that it cuts have been gathered."""

from typing import Any

from torch import Tensor

from nzpass._torch.dtensors import is_dtensor, is_supported
from nzpass._torch.symbols import is_data_dependent
from nzpass.distributed.description import Operation
from nzpass.distributed.shards import layout_of
from nzpass.layout import Layout, rules
from nzpass.sites.declaration import Op
from nzpass.sites.subscripts import parts_of


def _slice(source: Any, key: Any) -> Operation | None:
    parts = parts_of(key)
    if not all(isinstance(part, slice) or part is Ellipsis for part in parts):
        return None
    slices = [part for part in parts if part is not Ellipsis]
    place = next((i for i, part in enumerate(parts) if part is Ellipsis), len(slices))
    slices[place:place] = [slice(None)] * (source.dim() - len(slices))
    bounds = [bound for part in slices for bound in (part.start, part.stop, part.step)]
    usual = is_dtensor(source) and is_supported(source)
    if len(slices) != source.dim() or any(isinstance(b, Tensor) for b in bounds) or not usual:
        return None
    layout = layout_of(source)
    if layout.partial or not layout.sharding_axes():
        return None

    def is_whole(part: slice, size: int) -> bool:
        limits = (part.start, part.stop, part.step, size)
        if any(map(is_data_dependent, limits)):
            return False
        from_start = part.start in (None, 0) or part.start <= -size
        to_end = part.stop is None or part.stop >= size
        return bool(size == 0 or (from_start and to_end and part.step in (None, 1)))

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
