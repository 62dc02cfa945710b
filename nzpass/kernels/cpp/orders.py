"""Lowers the primitives that order and group rows."""

import math
from typing import Any

import torch

from nzpass import ops
from nzpass._torch import ir
from nzpass._torch.ir import Value
from nzpass.kernels.cpp import sources
from nzpass.kernels.cpp.calls import mutate, simple
from nzpass.kernels.operands import simplified


def order(values: Value, firsts: Value, count: Any, descending: bool, positions: bool) -> Value:
    rows, length, windows, count = simplified([*values.get_size(), *firsts.get_size(), count])
    return simple(
        "order",
        [ir.contiguous(values), ir.contiguous(firsts)],
        torch.int64 if positions else values.get_dtype(),
        [rows, windows * count],
        sizes=[rows, length, windows, count],
        descending=descending,
        positions=positions,
    )


def group(rows: Value) -> Value:
    sizes = simplified(rows.get_size())
    return simple("group", [ir.contiguous(rows)], torch.int64, [sizes[0] + 1], sizes=sizes)


def search(bounds: Value, values: Value, right: bool) -> Value:
    sizes, inputs = simplified([*bounds.get_size(), *values.get_size()]), (bounds, values)
    stored = list(map(ir.contiguous, inputs))
    return simple("search", stored, torch.int64, sizes[1:], sizes=sizes, right=right)


def suppress(boxes: Value, threshold: Value) -> Value:
    length, inputs = ir.simplify(boxes.get_size()[0]), [ir.contiguous(boxes), ir.stored(threshold)]
    return simple("suppress", inputs, torch.bool, [length], length=length)


def segment_cumsum(values: Value, groups: Value) -> Value:
    dtype, (length, *others) = values.get_dtype(), values.get_size()
    fits = groups.get_dtype() == torch.int64 and groups.get_size() == [length]
    if dtype not in (torch.float32, torch.float64) or not fits:
        return ir.call_eagerly(ops.SEGMENT_CUMSUM, values, groups)
    inputs, sizes = [ir.contiguous(values), ir.contiguous(groups)], [length, math.prod(others)]
    return simple("segment_cumsum", inputs, dtype, values.get_size(), sizes=simplified(sizes))


def accumulate(
    base: Value, index: Value, values: Value, reduction: str, keeps_base: bool, wraps: bool
) -> Value:
    tensors = [
        ir.contiguous(index),
        ir.contiguous(values),
        ir.contiguous(ir.lower(torch.ops.aten.clone.default, base)),
    ]
    length, rows, width = simplified([*index.get_size(), *base.get_size()])
    sizes = [length, rows, width, -rows * int(wraps)]
    dtypes = [tensor.get_dtype() for tensor in tensors]
    mutate(
        sources.kernel(
            "accumulate", dtypes, sizes=sizes, reduction=reduction, keeps_base=keeps_base
        ),
        tensors,
    )
    return tensors[-1]
