"""One rule for each operation: it gives the result's layout, or raises LayoutError."""

import functools
from collections.abc import Iterable, Sequence
from typing import NamedTuple

from nzpass.errors import LayoutError
from nzpass.layout.data import Layout


def accept(
    op: str, name: str, layout: Layout | None, whole: Iterable[int] | None, partial: bool = False
) -> Layout:
    """Requires a layout in which the dimensions `whole`, or all, are on every rank."""
    if layout is None:
        raise LayoutError(f"{op} needs the layout of its {name}, which has none.")
    if layout.partial and not partial:
        axis, reduction = layout.partial[0]
        raise LayoutError(
            f"{op} needs the values of its {name}, but every dimension is a Partial({reduction}) "
            f"over mesh axis {axis!r}."
        )
    for dim in range(len(layout.dims)) if whole is None else whole:
        if axes := layout.dims[dim]:
            raise LayoutError(
                f"{op} needs dimension {dim} of its {name} whole, but it is sharded over mesh "
                f"axis {' and '.join(map(repr, axes))}."
            )
    return layout


def _same_mesh(op: str, a: Layout, b: Layout) -> None:
    if (a.mesh_shape, a.axis_names) != (b.mesh_shape, b.axis_names):
        raise LayoutError(
            f"{op} needs its inputs on one mesh, not on {a.axis_names} of shape {a.mesh_shape} "
            f"and {b.axis_names} of shape {b.mesh_shape}."
        )


def _flags(op: str, **flags: object) -> None:
    for name, flag in flags.items():
        if not isinstance(flag, bool):
            raise LayoutError(f"{op} needs a bool for {name}, not {flag!r}.")


def _coordinates(op: str, layout: Layout | None, as_tuple: bool) -> Layout | tuple[Layout, ...]:
    layout = accept(op, "input", layout, None)
    if as_tuple:
        return (layout.with_dims([()]),) * max(len(layout.dims), 1)
    return layout.with_dims([(), ()])


_cached = functools.lru_cache(maxsize=4096, typed=True)


@_cached
def nonzero(input: Layout | None, as_tuple: bool = False) -> Layout | tuple[Layout, ...]:
    """Accepts a replicated input. Gives a replicated 2-d layout, or one 1-d for each dimension."""
    _flags("nonzero", as_tuple=as_tuple)
    return _coordinates("nonzero", input, as_tuple)


@_cached
def argwhere(input: Layout | None) -> Layout | tuple[Layout, ...]:
    """`argwhere` has the rule of `nonzero`."""
    return _coordinates("argwhere", input, False)


@_cached
def where(condition: Layout | None) -> Layout | tuple[Layout, ...]:
    """`where` has the rule of `nonzero` with `as_tuple`."""
    return _coordinates("where", condition, True)


@_cached
def isin(
    elements: Layout | None,
    test_elements: Layout | None = None,
    assume_unique: bool = False,
    invert: bool = False,
) -> Layout:
    """Accepts any `elements` that are not Partial, and gives their layout.

    `test_elements` is replicated, or None for a plain tensor or a scalar.
    """
    _flags("isin", assume_unique=assume_unique, invert=invert)
    elements = accept("isin", "elements", elements, ())
    if test_elements is not None:
        _same_mesh("isin", elements, accept("isin", "test_elements", test_elements, None))
    return elements


@_cached
def masked_select(input: Layout | None, mask: Layout | None) -> Layout:
    """Accepts replicated inputs, and gives a replicated 1-d layout."""
    input = accept("masked_select", "input", input, None)
    _same_mesh("masked_select", input, accept("masked_select", "mask", mask, None))
    return input.with_dims([()])


def _masked_dims(op: str, input: Layout, mask: Layout, dim: int) -> range:
    _same_mesh(op, input, mask)
    if not 0 <= dim <= len(input.dims) - len(mask.dims):
        raise LayoutError(
            f"{op} cannot put a {len(mask.dims)}-d mask at dimension {dim} of a "
            f"{len(input.dims)}-d input."
        )
    return range(dim, dim + len(mask.dims))


@_cached
def index(input: Layout | None, mask: Layout | None, dim: int = 0) -> Layout:
    """`input[:, ..., mask]`, with the mask from dimension `dim` on.

    Accepts a replicated mask, and an input that is whole up to the last masked dimension. The
    later ones keep their sharding: DTensor cannot shard a dimension of data-dependent stride.
    """
    input, mask = accept("index", "input", input, ()), accept("index", "mask", mask, None)
    masked = _masked_dims("index", input, mask, dim)
    accept("index", "input", input, range(masked.stop))
    return input.with_dims([*input.dims[: masked.start], (), *input.dims[masked.stop :]])


@_cached
def index_put(
    input: Layout | None, mask: Layout | None, values: Layout | None = None, dim: int = 0
) -> Layout:
    """`input[:, ..., mask] = values`, which keeps the layout of `input`.

    For one value, `values` is None: `input` is then in any layout but Partial, and the mask is
    replicated or sharded as the masked dimensions are. For more, all three are replicated.
    """
    whole = () if values is None else None
    input = accept("index_put", "input", input, whole)
    mask = accept("index_put", "mask", mask, whole)
    masked = _masked_dims("index_put", input, mask, dim)
    if values is not None:
        _same_mesh("index_put", input, accept("index_put", "values", values, None))
    elif mask.dims != input.dims[masked.start : masked.stop]:
        accept("index_put", "mask, which is not sharded as its input is,", mask, None)
    return input


def _all_replicated(op: str, ndim: int | None, **inputs: Layout | None) -> Layout:
    """Accepts replicated inputs on one mesh. Gives `ndim` dimensions, or those of the first."""
    first, *others = (accept(op, name, layout, None) for name, layout in inputs.items())
    for other in others:
        _same_mesh(op, first, other)
    return first if ndim is None else first.with_dims([()] * ndim)


@_cached
def masked_scatter(input: Layout | None, mask: Layout | None, source: Layout | None) -> Layout:
    """Accepts replicated inputs, and gives the replicated layout that they broadcast to."""
    ndim = max(len(layout.dims) if layout else 0 for layout in (input, mask))
    return _all_replicated("masked_scatter", ndim, input=input, mask=mask, source=source)


@_cached
def unique(input: Layout | None) -> Layout:
    """Accepts a replicated input. Gives the 1-d layout of the values and counts; the inverse has
    that of the input."""
    return _all_replicated("unique", 1, input=input)


@_cached
def unique_consecutive(input: Layout | None) -> Layout:
    """`unique_consecutive` has the rule of `unique`."""
    return _all_replicated("unique_consecutive", 1, input=input)


@_cached
def nonzero_static(input: Layout | None) -> Layout:
    """Accepts a replicated input, and gives a replicated 2-d layout."""
    return _all_replicated("nonzero_static", 2, input=input)


@_cached
def count_nonzero(input: Layout | None) -> Layout:
    """Accepts a replicated input, and gives a replicated 0-d layout."""
    return _all_replicated("count_nonzero", 0, input=input)


@_cached
def bincount(input: Layout | None, weights: Layout | None = None) -> Layout:
    """Accepts a replicated input, with replicated weights or none. Gives a 1-d layout."""
    return _all_replicated("bincount", 1, input=input, **{"weights": weights} if weights else {})


@_cached
def repeat_interleave(
    input: Layout | None, repeats: Layout | None = None, dim: int | None = None
) -> Layout:
    """Accepts replicated inputs; given one, that is the repeats. Gives a replicated layout, which
    is 1-d without a `dim`."""
    inputs = {"input": input, "repeats": repeats} if repeats else {"repeats": input}
    return _all_replicated("repeat_interleave", 1 if dim is None else None, **inputs)


class SlicePlan(NamedTuple):
    layout: Layout
    begin: tuple[int, ...]  # on each rank, if the shards are even
    end: tuple[int, ...]


def slice(
    input: Layout | None, shape: Sequence[int], begin: Sequence[int], end: Sequence[int]
) -> SlicePlan:
    """Accepts a slice that takes each sharded dimension whole, or one whose size is -1, unknown."""
    return _slice(input, tuple(shape), tuple(begin), tuple(end))


@_cached
def _slice(
    input: Layout | None, shape: tuple[int, ...], begin: tuple[int, ...], end: tuple[int, ...]
) -> SlicePlan:
    input = accept("slice", "input", input, (), partial=True)
    if not len(shape) == len(begin) == len(end) == len(input.dims):
        raise LayoutError(
            f"slice needs a size, a begin and an end for {len(input.dims)} dimensions."
        )
    cut = [d for d, size in enumerate(shape) if size != -1 and (begin[d], end[d]) != (0, size)]
    accept("slice", "input", input, cut, partial=True)
    local = (tuple(n // input.shard_count(d) for d, n in enumerate(ends)) for ends in (begin, end))
    return SlicePlan(input, *local)
