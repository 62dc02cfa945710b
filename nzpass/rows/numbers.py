"""Computes on the device what the graph computed from a count on the host."""

import functools
from collections.abc import Mapping
from typing import Any

import sympy
import torch
from torch import fx

from nzpass.graph.limits import widest_float
from nzpass.graph.sizes import value
from nzpass.rows.interpreter import NoRule

aten = torch.ops.aten

# By the names of sympy's classes, and of torch's own.
_CHAINED = {
    **{"Add": aten.add.Tensor, "Mul": aten.mul.Tensor},
    **{"Max": aten.maximum.default, "Min": aten.minimum.default},
    **{"And": aten.logical_and.default, "Or": aten.logical_or.default},
    **{"Equality": aten.eq.Tensor, "Unequality": aten.ne.Tensor},
    **{"LessThan": aten.le.Tensor, "StrictLessThan": aten.lt.Tensor},
    **{"GreaterThan": aten.ge.Tensor, "StrictGreaterThan": aten.gt.Tensor},
    **dict.fromkeys(("Mod", "PythonMod"), aten.remainder.Tensor),
    **dict.fromkeys(("Pow", "PowByNatural", "FloatPow"), aten.pow.Tensor_Tensor),
}
_ROUNDINGS = {"TruncToInt": aten.trunc, "FloorToInt": aten.floor, "CeilToInt": aten.ceil}


def on_device(build: Any, number: Any, tensors: Mapping[sympy.Symbol, Any], like: Any) -> Any:
    """A sympy expression as a tensor, given the `tensors` for some symbols and a `Builder`."""
    real = widest_float(value(like).device)
    if number in tensors:
        return tensors[number]
    if number in (sympy.true, sympy.false):
        return build.full([], bool(number), torch.bool, like)
    if number.is_Symbol or number.is_Integer:
        return build.full([], build.expression(number), torch.int64, like)
    if number.is_Number:
        return build.full([], float(number), real, like)
    name, parts = type(number).__name__, [on_device(build, a, tensors, like) for a in number.args]
    if name in ("FloorDiv", "CleanDiv"):
        return build.call(aten.div.Tensor_mode, *parts, rounding_mode="floor")
    if name in _CHAINED:
        return functools.reduce(functools.partial(build.call, _CHAINED[name]), parts)
    if name in ("IntTrueDiv", "FloatTrueDiv"):
        return build.call(aten.div.Tensor, *(build.cast(part, real) for part in parts))
    if name == "Not":
        return build.call(aten.logical_not.default, *parts)
    if name == "ToFloat":
        return build.cast(parts[0], real)
    if name == "OpaqueUnaryFn_sqrt":
        return build.call(aten.sqrt.default, build.cast(parts[0], real))
    if name in _ROUNDINGS:
        return build.cast(build.call(_ROUNDINGS[name].default, parts[0]), torch.int64)
    raise NoRule(build.origin, f"{name} of the count has no form on the device")


def host_scalars(node: fx.Node) -> list[fx.Node]:
    """The nodes that compute on the CPU from `node`, which move to the device if it does."""
    found, pending = set(), list(node.users)
    while pending:
        user = pending.pop()
        if user not in found and getattr(value(user), "is_cpu", user.op == "output"):
            found.add(user)
            pending += user.users
    return sorted(found)
