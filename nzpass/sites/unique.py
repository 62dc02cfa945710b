"""unique and unique_consecutive.

    x.unique_consecutive()  ->  compress(scan_runs(x), x, count)
    x.unique()              ->  the same, of sort(x)

Counts are the distances between the runs' starts. The inverse repeats each run's number that often.
For rows of integers, or for an inverse, `_group` gives the inverse, and the rest follows from that.
"""

import math
import operator
from typing import Any

import torch
from torch import fx
from torch.fx.experimental.symbolic_shapes import statically_known_true

from nzpass import ops
from nzpass._torch.dynamo import Call
from nzpass._torch.nodes import check
from nzpass._torch.symbols import bound_symbols, suggest_size, typical_size
from nzpass.distributed.description import Operation, replicated, replicated_result
from nzpass.distributed.ranks import Ranks
from nzpass.graph.indices import INDEX, INDEX_PUT
from nzpass.graph.sizes import Size, value
from nzpass.sites.declaration import Arguments, Op, Spelled, Spelling, Tracing, real_obstacle

aten = torch.ops.aten

_MOST_COLUMNS = 8  # where each takes a sort of its own


def merge_uniques(ranks: Ranks, *args: Any, **kwargs: Any) -> Any:
    """The distinct values among each rank's distinct values, with the sums of their counts."""
    given = _named(args, kwargs)
    own, own_counts = torch.unique(given["input"], return_counts=True)
    lengths = ranks.lengths(own)
    values = ranks.cat(own, lengths)
    if not given.get("return_counts"):
        return replicated_result(ranks.like, torch.unique(values))
    counts = ranks.cat(own_counts, lengths)
    check(counts.shape[0] == values.shape[0])
    distinct, inverse = torch.unique(values, return_inverse=True)
    totals = counts.new_zeros(distinct.shape).index_add(0, inverse, counts)
    return replicated_result(ranks.like, (distinct, totals))


def _named(args: Any, kwargs: dict[str, Any]) -> dict[str, Any]:
    names = "input", "sorted", "return_inverse", "return_counts", "dim"
    return dict(zip(names, args, strict=False)) | kwargs


def _on_shards(*args: Any, **kwargs: Any) -> Operation:
    operation, given = replicated("unique", "input")(*args, **kwargs), _named(args, kwargs)
    if given.get("dim") is None and not given.get("return_inverse"):
        operation.merged = merge_uniques
    return operation


class Unique(Op):
    """`unique` and `unique_consecutive`, with inverse and counts, also along a dimension."""

    spellings = ("unique", "unique_consecutive")
    overloads = (
        *(aten._unique.default, aten._unique2.default, aten.unique_consecutive.default),
        *(aten.unique_dim.default, aten.unique_dim_consecutive.default),
    )
    on_shards = {
        "unique": _on_shards,
        "unique_consecutive": replicated("unique_consecutive", "input"),
    }

    def trace(self, tracing: Tracing, call: Call) -> Any:
        with tracing.site(*call.tensors):
            tracing.require_no_gradient()
            return call.run()

    def obstacle(self, given: Arguments) -> str | None:
        source, dim = given["self"], given.get("dim")
        if dim is not None:
            others = [
                size for d, size in enumerate(source.shape) if d != dim % max(source.dim(), 1)
            ]
            if not source.dim() or not all(statically_known_true(size > 0) for size in others):
                return "its rows may be empty"
            if source.is_floating_point() and given.node.target is aten.unique_dim.default:
                return "nzpass has no kernel for unique rows of floats"
        return real_obstacle(given)

    def spell(self, build: Spelling) -> Spelled | str:
        node, given = build.origin, build.arguments()
        source, dim, fakes = given["self"], given.get("dim"), value(node)
        consecutive = node.target in (
            aten.unique_consecutive.default,
            aten.unique_dim_consecutive.default,
        )
        if dim is None:
            order, rows = [0], build.flat(source)
        else:
            dim %= value(source).dim()
            order = [dim, *(d for d in range(value(source).dim()) if d != dim)]
            rows = build.permute(source, order)
        size = fakes[0].shape[dim or 0]
        integers = not value(source).is_floating_point()
        if (
            not consecutive
            and build.orders
            and integers
            and (dim is not None or given["return_inverse"])
        ):
            first, *results = _grouped(build, rows, size)
            how = "as ranks of packed keys"
        elif (
            dim is not None
            and not consecutive
            and (typical_size(math.prod(value(rows).shape[1:])) or 0) > _MOST_COLUMNS
        ):
            return f"these kernels sort rows of at most {_MOST_COLUMNS} columns"
        else:
            first, *results = _in_runs(build, rows, size, consecutive)
            how = "as a scan of runs" if consecutive else "as a sort and a scan of runs"
        distinct = build.permute(results[0], [order.index(d) for d in range(len(order))])
        nothing = build.full([0], 0, torch.int64, source)
        inverse = build.reshape(results[1], fakes[1].shape) if given["return_inverse"] else nothing
        counts = results[2] if given.get("return_counts") else nothing
        unused = [r for r in results[1:] if r is not None]
        spelled = (build.laid_out(distinct, fakes[0].stride()), inverse, counts)
        return Spelled(first, [*spelled, *unused], how)


def _matrix(build: Spelling, rows: fx.Node) -> fx.Node:
    length, *row = value(rows).shape
    return build.reshape(rows, [length, build.product(row)])


def _empty(build: Spelling, shape: list[Any], dtype: torch.dtype, like: fx.Node) -> fx.Node:
    return build.call(aten.empty.memory_format, shape, dtype=dtype, device=value(like).device)


def _grouped(build: Spelling, rows: fx.Node, size: Size) -> tuple[fx.Node, ...]:
    """The first primitive, the distinct rows, the inverse and the counts."""
    (length, *row), dtype = value(rows).shape, value(rows).dtype
    keys = build.cast(_matrix(build, rows), torch.uint8 if dtype == torch.bool else dtype)
    numbers = build.call(ops.GROUP, keys)
    count = build.count(numbers, size)
    if bound_symbols(build.origin):
        suggest_size(count, length // 2)
    inverse = build.call(aten.as_strided.default, numbers, [length], [1], 0)
    distinct = build.call(
        aten._unsafe_index_put.default, _empty(build, [count, *row], dtype, rows), [inverse], rows
    )
    return numbers, distinct, inverse, build.call(ops.HISTOGRAM, inverse, None, count)


def _sorted(build: Spelling, rows: fx.Node) -> tuple[fx.Node, fx.Node | None]:
    """The sorted values and their positions. Rows are sorted by each column, from the last."""
    if value(rows).dim() == 1 and not build.arguments()["return_inverse"]:
        return build.call(ops.SORT, rows, False), None
    order, matrix = None, _matrix(build, rows)
    for column in reversed(range(value(matrix).shape[1])):
        keys = build.call(aten.select.int, matrix, 1, column)
        step = build.call(ops.SORT, build.call(INDEX, keys, [order]) if order else keys, True)
        order = build.call(INDEX, order, [step]) if order else step
    return build.call(INDEX, rows, [order]), order


def _runs(build: Spelling, rows: fx.Node) -> fx.Node:
    """The selection of the first row, and of each that differs from the one before it."""
    if value(rows).dim() == 1:
        return build.call(ops.SCAN_RUNS, rows)
    matrix, places = _matrix(build, rows), build.numbers(value(rows).shape[0], rows)
    before = build.call(aten.clamp_min.default, build.call(aten.sub.Tensor, places, 1), 0)
    differ = build.call(aten.ne.Tensor, matrix, build.call(INDEX, matrix, [before]))
    changes = build.call(aten.sum.dim_IntList, differ, [1], dtype=torch.int32)
    return build.scan(
        build.call(aten.logical_or.default, changes, build.call(aten.eq.Scalar, places, 0))
    )


def _in_runs(build: Spelling, rows: fx.Node, size: Size, consecutive: bool) -> tuple[Any, ...]:
    """What `_grouped` gives, from runs of equal rows. It leaves out what is not asked for."""
    given, (rows, order) = build.arguments(), (rows, None) if consecutive else _sorted(build, rows)
    selection, length = _runs(build, rows), value(rows).shape[0]
    count = build.count(selection, size)
    distinct = build.compress(selection, rows, 0, 1, count, [0] * value(rows).dim())
    inverse = counts = None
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
            inverse = build.call(
                INDEX_PUT, _empty(build, [length], torch.int64, rows), [order], inverse
            )
    return selection, distinct, inverse, counts
