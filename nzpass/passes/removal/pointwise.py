"""Pointwise operations over padded rows, and with the count as an operand."""

from typing import Any

import torch
from torch import fx

from nzpass._torch.fakes import fake_call
from nzpass.graph.overloads import label, operation
from nzpass.graph.sizes import value
from nzpass.ops.predicate import COMPARISONS, HALF_DTYPES
from nzpass.passes.removal.draft import Draft

aten = torch.ops.aten

_DIVISIONS = ("div", "floor_divide", "remainder", "fmod")
# For each operation that may take the count, its overload on two tensors.
_ON_TENSORS = {
    **{name: getattr(aten, name).Tensor for name in (*COMPARISONS, "add", "sub", "mul", "div")},
    **{name: getattr(aten, name).Tensor for name in ("remainder", "fmod")},
    **{"clamp_min": aten.maximum.default, "clamp_max": aten.minimum.default},
    **{"floor_divide": aten.floor_divide.default, "pow": aten.pow.Tensor_Tensor},
}
_NARROW = (torch.bool, torch.uint8, torch.int8, torch.int16)


def rewritten(draft: Draft, node: fx.Node) -> fx.Node:
    build, fake = draft.build, value(node)
    if any(draft.region.has(value(argument)) for argument in node.kwargs.values()):
        raise draft.refuse("it takes the count as a keyword")
    op, arguments = node.target, [_operand(draft, node, argument) for argument in node.args]
    divides = operation(node) in _DIVISIONS and not fake.is_floating_point()
    if divides and not isinstance(arguments[1], fx.Node) and arguments[1] == 0:
        raise draft.refuse("it divides by zero, unless nothing is selected")
    if any(draft.region.has(value(argument)) for argument in node.args):
        op, arguments = _with_count(draft, node, arguments)
    if divides and isinstance(value(arguments[1]), torch.Tensor):
        arguments[1] = draft.padded(build.cast(arguments[1], fake.dtype), 1, node)
    keywords = {name: draft.get(argument) for name, argument in node.kwargs.items()}
    return build.cast(build.call(op, *arguments, **keywords), fake.dtype)


def _operand(draft: Draft, node: fx.Node, old: Any) -> Any:
    if draft.region.has(value(old)):
        return draft.number(value(old).node.expr)
    fake, new = value(node), draft.get(old)
    plain = isinstance(value(old), torch.Tensor) and not draft.dims(old)
    if not (plain and value(old).device == fake.device and fake.is_floating_point()):
        return new
    # With dimensions, a 0-d operand would take part in type promotion.
    if draft.shielded and not value(old).dim() and value(old).is_floating_point():
        new = draft.build.cast(new, fake.dtype)
    return draft.entered(new, node)


def _with_count(draft: Draft, node: fx.Node, arguments: list[Any]) -> tuple[Any, list[Any]]:
    """The overload on tensors, and operands of the type to which eager converts a number."""
    build, name, dtype = draft.build, operation(node), value(node).dtype
    checks_range = name in ("pow", "clamp_min", "clamp_max") and dtype in _NARROW
    if name not in _ON_TENSORS or len(arguments) != 2 or checks_range:
        raise draft.refuse(f"{label(node)} needs the count as a number")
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
