"""isin, and the unique functions.

    x.unique_consecutive()  ->  compress(scan_runs(x), x, count)
    x.unique()              ->  the same, of sort(x)

Counts are the distances between the runs' starts. The inverse repeats each run's number that often.
"""

from __future__ import annotations

import operator
from typing import Any

import torch
from torch import fx
from torch.fx.experimental.symbolic_shapes import guard_or_false

from nzpass import ops
from nzpass._torch.graphs import fake_call
from nzpass.analysis import sites
from nzpass.analysis.sizes import value
from nzpass.builder import Builder
from nzpass.passes.spelling.spelled import Spelled

aten = torch.ops.aten

# From this many members, eager tests one element by sorting, and so promotes as cat does.
_EAGER_SORTS_FROM = 10


def isin(build: Builder) -> Spelled:
    elements, members, _, invert = build.arguments().values()
    fakes = [_promoted_as(value(argument)) for argument in (elements, members)]
    if getattr(fakes[0], "ndim", 0) == 0 < getattr(fakes[1], "ndim", 0):
        many = guard_or_false(fakes[1].numel() >= _EAGER_SORTS_FROM)
        dtype = getattr(
            fakes[0], "dtype", torch.float64 if isinstance(fakes[0], float) else torch.int64
        )
        fakes[0] = fake_call(fakes[1].new_empty, 1, dtype=dtype) if many else fakes[0]
    dtype = fake_call(torch.result_type, *fakes)
    found = build.call(
        ops.ISIN, _as_tensor(build, elements, dtype), _as_tensor(build, members, dtype)
    )
    result = build.call(aten.logical_not.default, found) if invert else found
    return Spelled(found, result, "as a search of its set")


def _promoted_as(fake: Any) -> Any:
    return {torch.SymInt: 0, torch.SymFloat: 0.0}.get(type(fake), fake)


def _as_tensor(build: Builder, argument: Any, dtype: torch.dtype) -> fx.Node:
    if not isinstance(fake := value(argument), torch.Tensor):
        # From the widest type, so that it wraps or rounds as in eager.
        exact = torch.float64 if isinstance(_promoted_as(fake), float) else torch.int64
        argument = build.full([], argument, exact, build.origin)
    return build.cast(argument, dtype)


def unique(build: Builder) -> Spelled:
    node, given = build.origin, build.arguments()
    source, consecutive = given["self"], node.target is aten.unique_consecutive.default
    values, order = build.flat(source), None
    if not consecutive and given["return_inverse"]:
        order = build.call(ops.SORT, values, True)
        values = build.call(sites.INDEX, values, [order])
    elif not consecutive:
        values = build.call(ops.SORT, values, False)
    selection, length = build.call(ops.SCAN_RUNS, values), value(values).shape[0]
    count = build.count(selection, value(node)[0].shape[0])
    distinct = build.compress(selection, values, 0, 1, count, [1])

    inverse = counts = nothing = build.full([0], 0, torch.int64, source)
    if given["return_inverse"] or given.get("return_counts"):
        one_more = build.arithmetic(operator.add, count, 1)
        (bounds,) = build.columns(
            build.call(ops.COORDINATES_STATIC, selection, [length], one_more, length)
        )
        ends, starts = (
            build.call(aten.as_strided.default, bounds, [count], [1], n) for n in (1, 0)
        )
        counts = build.call(aten.sub.Tensor, ends, starts)
    if given["return_inverse"]:
        inverse = build.call(ops.REPEAT, build.call(ops.TALLY, counts), counts, None, 0, length)
        if order is not None:
            unset = build.call(
                aten.empty.memory_format, [length], dtype=torch.int64, device=value(source).device
            )
            inverse = build.call(sites.INDEX_PUT, unset, [order], inverse)
        inverse = build.reshape(inverse, value(source).shape)
    results = distinct, inverse, counts if given.get("return_counts") else nothing
    how = "as a scan of runs" if consecutive else "as a sort and a scan of runs"
    return Spelled(selection, results, how)
