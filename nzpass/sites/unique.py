"""unique and unique_consecutive.

    x.unique_consecutive()  ->  compress(scan_runs(x), x, count)
    x.unique()              ->  the same, of sort(x)

Counts are the distances between the runs' starts. The inverse repeats each run's number that often.
"""

import functools
import operator
from typing import Any

import torch
from torch import Tensor

from nzpass import ops
from nzpass.distributed.description import Operation, on_every_rank
from nzpass.graph.indices import INDEX, INDEX_PUT
from nzpass.graph.sizes import value
from nzpass.layout import rules
from nzpass.sites.declaration import Arguments, Op, Spelled, Spelling, real_obstacle

aten = torch.ops.aten


def _on_shards(name: str, input: Any, *args: Any, **kwargs: Any) -> Operation:
    def run(local: Tensor) -> Any:
        return getattr(torch, name)(local, *args, **kwargs)

    return on_every_rank(name, getattr(rules, name), run, {"input": input})


class Unique(Op):
    """`unique` and `unique_consecutive`, with the inverse and the counts."""

    spellings, differentiable = ("unique", "unique_consecutive"), False
    overloads = (
        *(aten._unique.default, aten._unique2.default, aten.unique_consecutive.default),
        *(aten.unique_dim.default, aten.unique_dim_consecutive.default),
    )
    on_shards = {name: functools.partial(_on_shards, name) for name in spellings}

    def obstacle(self, given: Arguments) -> str | None:
        if given.get("dim") is not None:
            return "nzpass has no kernel for unique rows along a dimension"
        return real_obstacle(given)

    def spell(self, build: Spelling) -> Spelled:
        node, given = build.origin, build.arguments()
        source, consecutive = given["self"], node.target is aten.unique_consecutive.default
        values, order = build.flat(source), None
        if not consecutive and given["return_inverse"]:
            order = build.call(ops.SORT, values, True)
            values = build.call(INDEX, values, [order])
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
                    aten.empty.memory_format,
                    [length],
                    dtype=torch.int64,
                    device=value(source).device,
                )
                inverse = build.call(INDEX_PUT, unset, [order], inverse)
            inverse = build.reshape(inverse, value(source).shape)
        results = distinct, inverse, counts if given.get("return_counts") else nothing
        how = "as a scan of runs" if consecutive else "as a sort and a scan of runs"
        return Spelled(selection, results, how)
