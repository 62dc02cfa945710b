"""bincount(bins, weights)  ->  histogram(bins, weights, a size from check(tally(bins), ...))"""

from typing import Any

import torch
from torch import Tensor
from torch.fx.experimental.symbolic_shapes import guard_or_false, statically_known_true

from nzpass import ops
from nzpass._torch.dynamo import Call
from nzpass._torch.symbols import is_sized
from nzpass.distributed.description import Operation, replicated, replicated_result
from nzpass.distributed.ranks import Ranks
from nzpass.graph.limits import widest_float
from nzpass.graph.sizes import same_shape, same_size, value
from nzpass.ops.checks import MOST, NUMBER
from nzpass.ops.counting import LARGEST, SMALLEST
from nzpass.sites.declaration import Arguments, Op, Spelled, Spelling, Tracing, real_obstacle

aten = torch.ops.aten

_TOO_WIDE = "its weights would be summed in float64, which the device does not have"


def bincount_of_nothing(input: Tensor, weights: Tensor | None = None, minlength: int = 0) -> Tensor:
    """Eager gives int64 here even with weights, and torch's rule does not."""
    return torch.bincount(input, minlength=minlength)


def _sums_too_wide(bins: Tensor, weights: list[Tensor]) -> bool:
    narrow = widest_float(bins.device) == torch.float32
    return narrow and any(each.dtype != torch.float32 for each in weights)


def _order_matters(bins: Tensor, weights: list[Tensor]) -> bool:
    """Whether the user forbids the atomic sums with which a GPU adds weights."""
    on_gpu = bins.device.type != "cpu"
    return bool(weights) and on_gpu and torch.are_deterministic_algorithms_enabled()


def add_histograms(
    ranks: Ranks, input: Tensor, weights: Tensor | None = None, minlength: int = 0
) -> Any:
    """The bincount of every rank's extremes has the size of the whole one, and its errors."""
    padded = torch.cat([input.long(), input.new_zeros(1, dtype=torch.int64)])
    length = padded.new_full((), input.shape[0])
    summaries = ranks.stack(torch.stack([padded.min(), padded.max(), length]))
    size = torch.bincount(summaries[summaries[:, 2] > 0, :2].flatten(), None, minlength).shape[0]
    if weights is not None and weights.dtype != torch.float32:
        weights = weights.double()
    return replicated_result(ranks.like, ranks.sum(ops.HISTOGRAM(input, weights, size)))


def _on_shards(*args: Any, **kwargs: Any) -> Operation:
    operation = replicated("bincount", "input", "weights")(*args, **kwargs)
    bins, *weights = operation.operands.values()
    integers = not (bins.is_floating_point() or bins.is_complex() or bins.dtype == torch.bool)
    tracked = any(each.requires_grad for each in weights)
    unfit = tracked or same_size(bins.numel(), 0) or _order_matters(bins, weights)
    if integers and bins.dim() == 1 and not unfit:
        operation.merged = add_histograms
    return operation


class Bincount(Op):
    """`bincount`, with weights and `minlength`."""

    spellings, checks_data = ("bincount",), True
    substitutes = (bincount_of_nothing,)
    overloads = (aten.bincount.default,)
    on_shards = {"bincount": _on_shards}

    def trace(self, tracing: Tracing, call: Call) -> Any:
        bins, *weights = call.tensors
        with tracing.site(*call.tensors):
            tracing.require_no_gradient()
            if same_size(bins.numel(), 0):
                return call.run_as(bincount_of_nothing)
            if _sums_too_wide(bins, weights):
                tracing.leave_to_eager(_TOO_WIDE)
            may_be_empty = is_sized(bins) and not statically_known_true(bins.numel() > 0)
            if weights and may_be_empty and not tracing.whole:
                reason = "with weights, its result is int64 if nothing is selected"
                tracing.leave_to_eager(reason)
            if weights and may_be_empty and not tracing.sync_free:
                tracing.speculate(bins.numel() > 0)
            return call.run()

    def obstacle(self, given: Arguments) -> str | None:
        bins, *weights = given.tensors()
        if reason := real_obstacle(given):
            return reason
        if bins.is_floating_point() or bins.dtype == torch.bool or bins.dim() != 1:
            return "eager needs its input to be a vector of integers"
        fitting = all(same_shape(each.shape, bins.shape) for each in weights)
        if not fitting or guard_or_false(given["minlength"] < 0):
            return "its weights may not have its input's length, or its minlength is negative"
        if _sums_too_wide(bins, weights):
            return _TOO_WIDE
        if _order_matters(bins, weights):
            return "its atomic sums would not be deterministic"
        return None

    def spell(self, build: Spelling) -> Spelled:
        bins, weights, minlength = build.arguments().values()
        first, result = build.call(ops.TALLY, bins), value(build.origin)
        cause = f"bincount only supports 1-d non-negative integral inputs, and one is {NUMBER}."
        summary = build.check(first, SMALLEST, 0, 0, cause)
        cause = f"maximum value of input overflowed: bincount has no room for the bin {NUMBER}."
        summary = build.check(summary, LARGEST, -1, MOST - 1, cause)
        sizes = build.call(
            aten.clamp_min.default, build.call(aten.add.Tensor, summary, 1), minlength
        )
        size = build.count(sizes, result.shape[0], LARGEST)
        weights = weights and build.cast(weights, result.dtype)
        return Spelled(
            first, build.call(ops.HISTOGRAM, bins, weights, size), "as tally and histogram"
        )
