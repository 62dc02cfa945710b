"""Pointwise operations and fills over padded rows, and with the count as an operand."""

from __future__ import annotations

from typing import TYPE_CHECKING, Any

import torch
from torch import fx

from nzpass._torch.fakes import fake_call
from nzpass._torch.nodes import label
from nzpass.graph.sizes import value
from nzpass.ops.predicate import COMPARISONS, HALF_DTYPES
from nzpass.rows.numbers import host_scalars
from nzpass.rows.table import integer_divisor, is_pointwise, operation

if TYPE_CHECKING:
    from nzpass.rows.padded.layout import Padded

aten = torch.ops.aten

# For each operation that may take the count, its overload on two tensors.
_ON_TENSORS = {
    **{name: getattr(aten, name).Tensor for name in (*COMPARISONS, "add", "sub", "mul", "div")},
    **{name: getattr(aten, name).Tensor for name in ("remainder", "fmod")},
    **{"clamp_min": aten.maximum.default, "clamp_max": aten.minimum.default},
    **{"floor_divide": aten.floor_divide.default, "pow": aten.pow.Tensor_Tensor},
}
_NARROW = (torch.bool, torch.uint8, torch.int8, torch.int16)


def rewritten(layout: Padded, node: fx.Node) -> fx.Node:
    build, fake = layout.build, value(node)
    if any(layout.region.has(value(argument)) for argument in node.kwargs.values()):
        raise layout.refuse("it takes the count as a keyword")
    op, arguments = node.target, [_operand(layout, node, argument) for argument in node.args]
    divides = integer_divisor(node) is not None
    if divides and not isinstance(arguments[1], fx.Node) and arguments[1] == 0:
        raise layout.refuse("it divides by zero, unless nothing is selected")
    if any(layout.region.has(value(argument)) for argument in node.args):
        op, arguments = _with_count(layout, node, arguments)
        if any(value(each).device != fake.device for each in arguments):
            _require_movable(layout, node, "it computes with the count on another device")
    if divides and isinstance(value(arguments[1]), torch.Tensor):
        arguments[1] = layout.padded(build.cast(arguments[1], fake.dtype), 1, node)
    keywords = {name: layout.get(argument) for name, argument in node.kwargs.items()}
    return build.cast(build.call(op, *arguments, **keywords), fake.dtype)


def _operand(layout: Padded, node: fx.Node, old: Any) -> Any:
    if layout.region.has(value(old)):
        return layout.number(value(old).node.expr)
    fake, new = value(node), layout.get(old)
    plain = isinstance(value(old), torch.Tensor) and not layout.dims(old)
    if not (plain and value(old).device == fake.device and fake.is_floating_point()):
        return new
    # With dimensions, a 0-d operand would take part in type promotion.
    if layout.shielded and not value(old).dim() and value(old).is_floating_point():
        new = layout.build.cast(new, fake.dtype)
    return layout.entered(new, node)


def _with_count(layout: Padded, node: fx.Node, arguments: list[Any]) -> tuple[Any, list[Any]]:
    """The overload on tensors, and operands of the type to which eager converts a number."""
    build, name, dtype = layout.build, operation(node), value(node).dtype
    checks_range = name in ("pow", "clamp_min", "clamp_max") and dtype in _NARROW
    if name not in _ON_TENSORS or len(arguments) != 2 or checks_range:
        raise layout.refuse(f"{label(node)} needs the count as a number")
    if name in COMPARISONS:
        numbers = {torch.SymInt: 0, torch.SymFloat: 0.0, torch.SymBool: False}
        dtype = fake_call(
            torch.result_type, *(numbers.get(type(v), v) for v in map(value, node.args))
        )
    elif dtype in HALF_DTYPES:
        dtype = torch.float32  # a count may not fit in half precision

    def as_tensor(operand: Any) -> fx.Node:
        if not isinstance(value(operand), torch.Tensor):
            real = isinstance(value(operand), (float, torch.SymFloat))
            operand = build.full([], operand, dtype if real else torch.int64, node)
        return build.cast(operand, dtype)

    op = aten.div.Tensor_mode if "rounding_mode" in node.kwargs else _ON_TENSORS[name]
    return op, list(map(as_tensor, arguments))


def _require_movable(layout: Padded, node: fx.Node, reason: str) -> None:
    """A 0-d tensor on the CPU can move to the count's device, if only arithmetic uses it there."""
    if value(node).dim() or not all(
        is_pointwise(n) and not value(n).dim() and "device" not in n.kwargs
        for n in host_scalars(node)
    ):
        raise layout.refuse(reason)


def filled(layout: Padded, node: fx.Node) -> fx.Node:
    build, given, fake = layout.build, layout.build.arguments(), value(node)
    number, shape = given.get("fill_value", given.get("s")), layout.get(list(fake.shape))
    if number is None:
        return layout.same_call(node)
    if not layout.region.has(value(number)):
        return build.full(shape, number, fake.dtype, node)
    filler = build.cast(layout.number(value(number).node.expr), fake.dtype)
    if value(filler).device != fake.device:  # torch makes a CPU scalar of a count, to compute with
        _require_movable(layout, node, "it fills a tensor on another device with the count")
    return build.call(aten.clone.default, build.call(aten.expand.default, filler, shape))
