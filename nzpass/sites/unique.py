"""unique and unique_consecutive.

    x.unique_consecutive()  ->  compress(scan_runs(x), x, count)
    x.unique()              ->  the same, of sort(x)

Counts are the distances between the runs' starts. The inverse repeats each run's number that often.
"""

import operator
from typing import Any

import torch

from nzpass import ops
from nzpass._torch.dynamo import Call
from nzpass.distributed.description import replicated
from nzpass.graph.indices import INDEX, INDEX_PUT
from nzpass.graph.sizes import value
from nzpass.sites.declaration import Arguments, Op, Spelled, Spelling, Tracing, real_obstacle

aten = torch.ops.aten


class Unique(Op):
    """`unique` and `unique_consecutive`, with the inverse and the counts."""

    spellings = ("unique", "unique_consecutive")
    overloads = (
        *(aten._unique.default, aten._unique2.default, aten.unique_consecutive.default),
        *(aten.unique_dim.default, aten.unique_dim_consecutive.default),
    )
    on_shards = {name: replicated(name, "input") for name in spellings}

    def trace(self, tracing: Tracing, call: Call) -> Any:
        with tracing.site(*call.tensors):
            tracing.require_no_gradient()
            return call.run()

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
