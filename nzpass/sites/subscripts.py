"""Python subscripts, as eager reads them: what the ops that index have in common."""

from collections.abc import Callable
from typing import Any

import torch
from torch import SymInt, Tensor
from torch.fx.experimental.symbolic_shapes import statically_known_true

from nzpass import ops
from nzpass._torch.dtensors import is_dtensor
from nzpass.distributed.description import Operation, on_every_rank
from nzpass.graph.indices import is_mask
from nzpass.layout import Layout, rules

LITERALS = (bool, list, tuple, range)  # parts of a subscript that eager makes tensors of


def parts_of(key: Any) -> tuple[Any, ...]:
    """The parts of a subscript. Eager takes a list that holds tensors as a tuple."""
    holds_tensors = isinstance(key, list) and any(isinstance(part, Tensor) for part in key)
    return tuple(key) if isinstance(key, tuple) or holds_tensors else (key,)


def index(source: Tensor, key: Any) -> Tensor:
    """torch cannot trace masks that are uint8 or 0-d, or a count that has to broadcast."""
    parts = [_as_tensor(part) for part in parts_of(key)]
    spanned = sum(map(_dimensions_spanned, parts))
    basic: list[Any] = []
    indices: list[Tensor | None] = []
    for part in parts:
        if is_mask(part):
            # A 0-d mask adds a dimension and selects from that.
            basic += [slice(None)] * part.dim() or [None]
            indices.append(torch.atleast_1d(part.bool()))
        elif isinstance(part, Tensor) and part.dim() > 0:
            basic.append(slice(None))
            indices.append(part)
        else:
            basic.append(part)
            if part is Ellipsis:
                indices += [None] * (source.dim() - spanned)
            elif part is None or isinstance(part, slice):
                indices.append(None)
    view = source[tuple(basic)]
    if sum(part is not None for part in indices) > 1:
        indices = _broadcast_integers(view, indices)
    return torch.ops.aten.index.Tensor(view, indices)


def _as_tensor(part: Any) -> Any:
    if not isinstance(part, LITERALS):
        return part
    return torch.tensor(part, dtype=torch.int64 if part in ([], (), range(0)) else None)


def _dimensions_spanned(part: Any) -> int:
    return part.dim() if is_mask(part) else int(part is not None and part is not Ellipsis)


def count_dimension(source: Tensor, parts: tuple[Any, ...]) -> int | None:
    """Where one mask among slices and integers leaves its count, from the end of the result."""
    (mask,) = (place for place, part in enumerate(parts) if is_mask(part))
    others, later = parts[:mask] + parts[mask + 1 :], parts[mask + 1 :]
    if any(isinstance(part, (Tensor, *LITERALS)) for part in others):
        return None
    unnamed = source.dim() - sum(map(_dimensions_spanned, parts))
    before = any(part is Ellipsis for part in parts[:mask])
    return -1 - unnamed * (not before) - sum(p is None or isinstance(p, slice) for p in later)


def counted_places(source: Tensor, key: Any) -> list[tuple[Any, int]]:
    """The symbolic integers of a subscript, each with its dimension.

    Torch refuses one that depends on the data, and beside other parts makes a constant of any.
    """
    parts = parts_of(key)
    if not any(isinstance(part, SymInt) for part in parts):
        return []
    spans = [_dimensions_spanned(_as_tensor(part)) for part in parts]
    places, dim = [], 0
    for part, span in zip(parts, spans, strict=True):
        if isinstance(part, SymInt):
            places.append((part, dim))
        dim += source.dim() - sum(spans) if part is Ellipsis else span
    return places


def _at_counted_places(source: Tensor, key: Any) -> tuple[Tensor, tuple[Any, ...]]:
    for place, dim in reversed(counted_places(source, key)):
        source = source.select(dim, place)
    return source, tuple(part for part in parts_of(key) if not isinstance(part, SymInt))


def _is_constant_view(part: Any) -> bool:
    numbers = (part.start, part.stop, part.step) if isinstance(part, slice) else (part,)
    return all(type(each) is int or each is None or each is Ellipsis for each in numbers)


def read_at_counts(source: Tensor, key: Any) -> Tensor:
    """A subscript with `counted_places`."""
    parts = parts_of(key)
    places = [part for part in parts if isinstance(part, SymInt)]
    constants = len(places) + sum(map(_is_constant_view, parts)) == len(parts)
    if constants and not all(statically_known_true(place >= 0) for place in places):
        # Such a place gives the offset a symbol, which torch loses if a later part adds to it.
        source = source[tuple(slice(None) if isinstance(p, SymInt) else p for p in parts)]
        left = (part for part in parts if type(part) is not int)
        key = tuple(p if p is Ellipsis or isinstance(p, SymInt) else slice(None) for p in left)
    view, rest = _at_counted_places(source, key)
    return index(view, rest) if any(map(is_mask, rest)) else view[rest]


def write_at_counts(target: Tensor, key: Any, values: Any) -> None:
    view, rest = _at_counted_places(target, key)
    view[rest] = values


def require_mask_fits(mask: Tensor, source: Tensor, dim: int) -> None:
    """Raises eager's error unless `mask` has the shape of `source` from dimension `dim`."""
    if dim < 0 or mask.shape != source.shape[dim : dim + mask.dim()]:
        raise IndexError(
            f"The shape of the mask {list(mask.shape)} does not match the shape of the indexed "
            f"tensor {list(source.shape)} at index {max(dim, 0)}"
        )


def _broadcast_integers(source: Tensor, indices: list[Tensor | None]) -> list[Tensor | None]:
    integers: list[Tensor | None] = []
    for part in indices:
        if part is None or not is_mask(part):
            integers.append(part)
            continue
        require_mask_fits(part, source, len(integers))
        # Through a view, so that no later use of the mask takes a count that stays in here.
        integers += part[...].nonzero().unbind(1)
    present = [part.to(source.device) for part in integers if part is not None]
    broadcast = iter(ops.BROADCAST_INDICES(present))
    return [None if part is None else next(broadcast) for part in integers]


def mask_alone(source: Any, key: Any) -> tuple[Any, int] | None:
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
    require_mask_fits(mask, source, dim)
    return mask, dim


def through_whole(
    name: str, source: Any, key: Any, values: Any, run: Callable[..., Any], written: Any = None
) -> Operation:
    """A subscript on DTensors that are all replicated. `run` takes plain source, key, values."""
    operands = {"input": source}
    for place, part in enumerate(parts_of(key)):
        if isinstance(part, Tensor):
            operands[f"{'mask' if is_mask(part) else 'index'} {place}"] = part
    tested = [role for role, t in operands.items() if role != "input" and t.dtype == torch.bool]
    if isinstance(values, Tensor) and (values.dim() or is_dtensor(values)):
        operands["values"] = values

    def rule(*layouts: Layout) -> None:
        for role, layout in zip(operands, layouts, strict=True):
            rules.accept(name, role, layout, None)

    def local(input: Tensor, *others: Tensor) -> Any:
        rest = iter(others)
        local_key = tuple(next(rest) if isinstance(p, Tensor) else p for p in parts_of(key))
        return run(input, local_key, next(rest, values))

    return on_every_rank(name, rule, local, operands, written, tested=tested)
