"""Registers the lowerings of _reduce, _reduce_all and _map, which only the C++ kernels have."""

from __future__ import annotations

import functools
from collections.abc import Sequence
from typing import Any

from torch import fx

from nzpass import ops
from nzpass._torch import ir
from nzpass._torch.graphs import same_storage
from nzpass._torch.ir import Value
from nzpass.analysis.sizes import value
from nzpass.analysis.values import is_view
from nzpass.lowering import cpp
from nzpass.lowering.layouts import simplified
from nzpass.ops.predicate import decode


@ir.lowers(ops.REDUCE)
def reduce(
    selection: Value,
    operands: Sequence[Value],
    ndims: Sequence[int],
    formula: str,
    shape: Any,
    reduction: str,
) -> Value:
    return cpp.reduce(selection, operands, ndims, decode(formula), simplified(shape), reduction)


@ir.lowers(ops.REDUCE_ALL)
def reduce_all(operands: Sequence[Value], formula: str, shape: Any, reduction: str) -> Value:
    return cpp.reduce_all(operands, decode(formula), simplified(shape), reduction)


def map_rows(
    selection: Value,
    operands: Sequence[Value],
    ndims: Sequence[int],
    formula: str,
    base: Value,
    ndim: int,
    *,
    in_place: bool,
) -> Value:
    return cpp.map_rows(selection, operands, ndims, decode(formula), base, ndim, in_place)


def _reads_each_row_before_writing_it(node: fx.Node) -> bool:
    operands, ndims, _, base, ndim = node.args[1:]
    assert isinstance(base, fx.Node)
    pairs = zip(operands, ndims, strict=True)  # type: ignore[arg-type]
    others = [operand for operand, n in pairs if (operand, n) != (base, ndim)]
    return not is_view(base) and not any(same_storage(value(o), value(base)) for o in others)


ir.lowers(ops.MAP)(functools.partial(map_rows, in_place=False))
ir.lowers(ops.MAP_IN_PLACE)(functools.partial(map_rows, in_place=True))
ir.may_run_in_place(ops.MAP, ops.MAP_IN_PLACE, 4, _reads_each_row_before_writing_it)
