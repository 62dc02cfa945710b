"""Lowers `_select` and `_trim`: one pass into a result whose size is estimated from a sample.

The scan packs its source as it goes. A compress then runs only if that did not fit.
"""

from collections.abc import Sequence
from typing import Any

import sympy
import torch

from nzpass._torch import cpp_calls, ir
from nzpass._torch.ir import Value
from nzpass._torch.symbols import typical_size
from nzpass.graph.sizes import is_contiguous, same_size
from nzpass.kernels.cpp import sources, tuning
from nzpass.kernels.operands import (
    flat,
    operands_of,
    rows_of,
    rows_under,
    selection_shape,
    simplified,
)
from nzpass.ops.predicate import decode


def suits(operands: list[torch.Tensor], source: int) -> bool:
    length = operands[source].numel()
    flat = (is_contiguous(t) and same_size(t.numel(), length) for t in operands if not _is_one(t))
    return all(flat) and (ir.one_thread() or typical_size(length) >= tuning.THREADED_PASS_FROM)  # type: ignore[operator]


def _is_one(operand: torch.Tensor) -> bool:
    return same_size(operand.numel(), 1)


def _slack(source: Value) -> sympy.Expr:
    elements = tuning.ELEMENTS_PER_SPARE_BYTE * source.get_dtype().itemsize
    return ir.FloorDiv(ir.simplify(source.get_numel()), elements)


def select(
    tensors: Sequence[Value], text: str, sizes: Any, source: Value, formula: str
) -> tuple[Value, Value]:
    """The wrapper holds what was packed, for which a tensor that is never stored stands here."""
    predicate, shape, finish = decode(text), simplified(sizes), decode(formula) if formula else None
    number, length = [t is source for t in tensors].index(True), sympy.Mul(*shape)
    tensors, operands = operands_of(list(map(ir.contiguous, tensors)), predicate, shape)
    spare = ir.FloorDiv(_slack(source), 2)
    kernel = sources.select(predicate, operands, length, number, spare, finish)
    dtype = (finish[-1] if finish else operands[number]).dtype
    call = cpp_calls.select_call(kernel, dtype)
    selection = cpp_calls.produce(call, tensors, kernel.sizes, torch.int64, selection_shape(length))
    return selection, ir.full(source, dtype, [length], 0)


def trim(bounded: Value, selection: Value, source: Value, formula: str, count: Any) -> Value:
    source, count = flat(source), ir.simplify(count)
    if formula:
        shape = simplified(source.get_size())
        second = sources.compress_map(decode(formula), [rows_under(source, 1, shape)], shape, count)
    else:
        second = sources.move("compress", rows_of(source, 0, 1), count)
    inputs = [ir.contiguous(selection), source]
    return cpp_calls.selected(second, inputs, bounded.get_dtype(), count, _slack(source))
