"""Registers the lowerings of the primitives that take no selection."""

from typing import Any

import torch

from nzpass import ops
from nzpass._torch import checks, ir
from nzpass._torch.inductor import force_stride_order
from nzpass._torch.ir import Value
from nzpass.config import Options
from nzpass.kernels.choice import back_end_for, current_options, lowering_of
from nzpass.kernels.operands import flat, simplified
from nzpass.ops.checks import NUMBER
from nzpass.ops.move import packed_shape

aten, int64 = torch.ops.aten, torch.int64


@ir.lowers(ops.CHECK)
@ir.unquoted()
def check(numbers: Value, place: int, least: Any, most: Any, message: str) -> Value:
    numbers = ir.contiguous(numbers)
    place = ir.simplify(numbers.get_numel() + place if place < 0 else place)
    (least, most), parts = simplified([least, most]), message.split(NUMBER, 1)
    # Without a read on the host, only the device's own kernels can raise.
    own = back_end_for(Options(), numbers.get_device()).lowering.TABLE[ops.CHECK]
    (own if current_options().sync_free else checks.on_host)(numbers, place, least, most, parts)
    return numbers


@ir.lowers(ops.AFTER)
def after(numbers: Value, checked: Value) -> Value:
    checks.wait(numbers := ir.contiguous(numbers), ir.stored(checked))
    return numbers


@ir.lowers(ops.LARGEST)
def largest(values: Value, dim: list[int]) -> Value:
    return ir.lower(aten.amax.default, values, dim, True)


@ir.lowers(ops.STORED)
def stored(values: Value, order: list[int]) -> Value:
    ranks = [len(order) - order.index(dim) for dim in range(len(order))]
    return ir.lower(force_stride_order, values, ranks)


@ir.lowers(ops.SORT)
def sort(values: Value, positions: bool) -> Value:
    return lowering_of(ops.SORT, values)(flat(values), positions)


@ir.lowers(ops.TALLY)
def tally(counts: Value) -> Value:
    return lowering_of(ops.TALLY, counts)(flat(counts))


@ir.lowers(ops.REPEAT)
def repeat(summary: Value, counts: Value, source: Value | None, dim: int, total: Any) -> Value:
    total = ir.simplify(total)
    like = counts if source is None else source
    if 0 in simplified(like.get_size()):
        return ir.empty(like, like.get_dtype(), packed_shape(like.get_size(), dim, 1, total))
    return lowering_of(ops.REPEAT, counts)(summary, counts, source, dim, total)


@ir.lowers(ops.HISTOGRAM)
def histogram(bins: Value, weights: Value | None, size: Any) -> Value:
    dtype = int64 if weights is None else weights.get_dtype()
    if ir.simplify(bins.get_numel()) == 0:
        return ir.full(bins, dtype, [size], 0)
    on_gpu = bins.get_device().type != "cpu"
    if weights is not None and on_gpu and torch.are_deterministic_algorithms_enabled():
        return ir.call_eagerly(ops.HISTOGRAM, bins, weights, size)  # from a stored program
    return lowering_of(ops.HISTOGRAM, bins)(
        [bins] if weights is None else [bins, weights], dtype, ir.simplify(size)
    )
