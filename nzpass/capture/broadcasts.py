"""Finds where eager would broadcast a count of 1. Tracing asserts that the sizes are equal."""

from __future__ import annotations

import operator

import torch
from torch import Tensor, fx
from torch.fx.experimental.symbolic_shapes import statically_known_true

from nzpass._torch import dynamo
from nzpass._torch.graphs import is_data_dependent, may_mutate
from nzpass.analysis.sizes import same_size
from nzpass.capture.counts import EqualCounts

_OPERATORS = ("truediv", "floordiv", "mod", "and_", "or_", "xor", "lshift", "rshift")


def _is_pointwise(node: fx.Node) -> bool:
    name = node.target if isinstance(node.target, str) else getattr(node.target, "__name__", "")
    if getattr(operator, name, None) is node.target:
        name = name.removeprefix("i") if may_mutate(node) else name
        if name in _OPERATORS or f"{name}_" in _OPERATORS:
            return True
    elif node.op != "call_method" and getattr(torch, name, None) is not node.target:
        return False
    packet = getattr(torch.ops.aten, name, None)
    overloads = (getattr(packet, each) for each in getattr(packet, "overloads", tuple)())
    return any(torch.Tag.pointwise in overload.tags for overload in overloads)


def uncertain(call: dynamo.Call, counts: EqualCounts) -> list[tuple[int, int, int]]:
    """Each argument and dimension whose count meets another size, and the argument with that."""
    tensors = {n: a for n, a in enumerate(call.args) if isinstance(a, Tensor)}
    found = []
    for number, tensor in tensors.items():
        for dim in range(-tensor.dim(), 0):
            size = tensor.shape[dim]
            if not is_data_dependent(size) or (number == 0 and may_mutate(call.node)):
                continue
            sizes = {n: t.shape[dim] for n, t in tensors.items() if t.dim() >= -dim}
            met = [n for n, s in sizes.items() if not (same_size(s, 1) or counts.equal(s, size))]
            if met and not statically_known_true(size != 1):
                found.append((number, dim, min(met, key=lambda n: is_data_dependent(sizes[n]))))
    return found if found and _is_pointwise(call.node) else []
