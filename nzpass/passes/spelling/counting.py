"""The sites whose size comes from a tensor of counts.

repeat_interleave(counts)  ->  repeat(check(tally(counts), smallest >= 0), counts, total)
bincount(bins, weights)    ->  histogram(bins, weights, size from check(tally(bins), ...))
"""

from __future__ import annotations

import torch

from nzpass import ops
from nzpass.analysis.sizes import same_size, value
from nzpass.builder import Builder
from nzpass.ops.checks import MOST, NUMBER
from nzpass.ops.counting import LARGEST, SMALLEST, TOTAL
from nzpass.passes.spelling.spelled import Spelled

aten = torch.ops.aten


def repeat_interleave(build: Builder) -> Spelled:
    given = build.arguments()
    counts, source, dim = given["repeats"], given.get("self"), given.get("dim")
    if source is not None:
        source, dim = (
            (build.flat(source), 0) if dim is None else (source, dim % value(source).dim())
        )
        counts = build.broadcast(counts, [value(source).shape[dim]])
    dim, promised = dim or 0, given["output_size"]
    first = build.call(ops.TALLY, counts)
    summary = build.check(
        first, SMALLEST, 0, 0, f"repeats can not be negative, and one is {NUMBER}."
    )
    if promised is not None and not same_size(value(counts).numel(), 0):
        cause = (
            "allocated size does not match required size: the repeats add up to "
            f"{NUMBER}, which is not the output_size."
        )
        summary = build.check(summary, TOTAL, promised, promised, cause)
    total = build.count(summary, value(build.origin).shape[dim], TOTAL)
    result = build.repeat(summary, counts, source, dim, total)
    return Spelled(first, result, "as tally and repeat")


def bincount(build: Builder) -> Spelled:
    bins, weights, minlength = build.arguments().values()
    first, result = build.call(ops.TALLY, bins), value(build.origin)
    cause = f"bincount only supports 1-d non-negative integral inputs, and one is {NUMBER}."
    summary = build.check(first, SMALLEST, 0, 0, cause)
    cause = f"maximum value of input overflowed: bincount has no room for the bin {NUMBER}."
    summary = build.check(summary, LARGEST, -1, MOST - 1, cause)
    sizes = build.call(aten.clamp_min.default, build.call(aten.add.Tensor, summary, 1), minlength)
    size = build.count(sizes, result.shape[0], LARGEST)
    weights = weights and build.cast(weights, result.dtype)
    return Spelled(first, build.call(ops.HISTOGRAM, bins, weights, size), "as tally and histogram")
