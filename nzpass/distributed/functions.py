"""Describes nonzero, argwhere, where, masked_select and isin on DTensors."""

from __future__ import annotations

import functools
from collections.abc import Callable
from typing import Any

import torch
from torch import Tensor

from nzpass._torch.dtensors import is_dtensor
from nzpass.analysis.sizes import same_shape
from nzpass.distributed import shards
from nzpass.distributed.description import (
    Operand,
    Operation,
    checked_layout,
    replicated_result,
    whole_operand,
)
from nzpass.distributed.shards import layout_of
from nzpass.layout import rules


def _coordinates(name: str, rule: Callable[..., Any], input: Any, as_tuple: bool) -> Operation:
    def local(input: Any) -> Any:
        return replicated_result(input, input.to_local().nonzero(as_tuple=as_tuple))

    return Operation(name, {"input": whole_operand(name, "input", input, True)}, rule, local)


def nonzero(input: Any, *, as_tuple: bool = False) -> Operation:
    return _coordinates(
        "nonzero", functools.partial(rules.nonzero, as_tuple=as_tuple), input, as_tuple
    )


def argwhere(input: Any) -> Operation:
    return _coordinates("argwhere", rules.argwhere, input, False)


def where(condition: Any, *values: Any, **named_values: Any) -> Operation | None:
    return None if values or named_values else _coordinates("where", rules.where, condition, True)


def masked_select(input: Any, mask: Any) -> Operation:
    name = "masked_select"
    operands = {
        "input": whole_operand(name, "input", input),
        "mask": whole_operand(name, "mask", mask, True),
    }
    if mask.dtype != torch.bool:
        raise RuntimeError("masked_select: expected BoolTensor for mask")
    shape = torch.broadcast_shapes(input.shape, mask.shape, (1,))

    def local(input: Any, mask: Any) -> Any:
        kept = input.to_local().expand(shape)[mask.to_local().expand(shape)]
        return replicated_result(input, kept)

    masked = range(input.dim()) if same_shape(input.shape, shape) else None
    return Operation(name, operands, rules.masked_select, local, masked)


def isin(elements: Any, test_elements: Any, **flags: Any) -> Operation:
    if not isinstance(elements, Tensor):
        operands = {"test_elements": whole_operand("isin", "test_elements", test_elements)}

        def any_equal(tests: Any) -> Any:
            return replicated_result(tests, torch.isin(elements, tests.to_local(), **flags))

        return Operation(
            "isin", operands, lambda t: rules.isin(t.with_dims([]), t), any_equal, None, False
        )

    operands = {
        "elements": Operand(elements, checked_layout("isin", "elements", elements).replicated(()))
    }
    if is_dtensor(test_elements):
        operands["test_elements"] = whole_operand("isin", "test_elements", test_elements)

    def local(elements: Any, tests: Any = test_elements) -> Any:
        found = torch.isin(
            elements.to_local(), tests.to_local() if is_dtensor(tests) else tests, **flags
        )
        return shards.wrap(found, elements, layout_of(elements), elements.shape)

    return Operation("isin", operands, functools.partial(rules.isin, **flags), local, None, False)
