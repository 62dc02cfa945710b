"""Broadcasts a count of 1 where eager would. Tracing by itself asserts that the sizes are equal."""

from __future__ import annotations

import operator
from typing import TYPE_CHECKING, Any

import torch
from torch import Tensor, fx
from torch.fx.experimental.symbolic_shapes import statically_known_true

from nzpass._torch import dynamo
from nzpass._torch.fakes import tree_leaves
from nzpass._torch.nodes import may_mutate, overloads_of
from nzpass._torch.symbols import is_data_dependent
from nzpass.capture.calls.counts import EqualCounts
from nzpass.graph import any_count
from nzpass.graph.indices import is_mask
from nzpass.graph.notes import fake_of
from nzpass.graph.sizes import same_size
from nzpass.report import hints
from nzpass.sites import subscripts

if TYPE_CHECKING:
    from nzpass.capture.calls.tracer import Tracer

LOSSES = "mse_loss", "l1_loss", "smooth_l1_loss", "huber_loss"
EXPANDS = ("expand", "expand_as", "broadcast_to")
_OPERATORS = ("truediv", "floordiv", "mod", "and_", "or_", "xor", "lshift", "rshift")


def _is_pointwise(node: fx.Node) -> bool:
    name = node.target if isinstance(node.target, str) else getattr(node.target, "__name__", "")
    if getattr(operator, name, None) is node.target:
        name = name.removeprefix("i") if may_mutate(node) else name
        if name in _OPERATORS or f"{name}_" in _OPERATORS:
            return True
    elif node.op != "call_method" and getattr(torch, name, None) is not node.target:
        return False
    return any(torch.Tag.pointwise in overload.tags for overload in overloads_of(name))


def let_counts_broadcast(tracer: Tracer, call: dynamo.Call) -> None:
    counts, may_break = (
        tracer.counts,
        not (tracer.fullgraph or dynamo.in_branch() or tracer.body.is_inside),
    )
    if call.writes_values:
        _fit_values(call, counts)
    uncertain = _uncertain(call.node, counts)
    if not uncertain or not _is_pointwise(call.node):
        return
    for place, dim, other in uncertain:
        operands = _operands(call.node)
        if not is_data_dependent(fake_of(operands[other]).shape[dim]):
            call.replace_argument(operands[place], any_count.broadcast_count, dim, operands[other])
        elif may_break:
            dynamo.break_graph(
                "two counts meet here, and the result's size depends on whether one is 1",
                hints.ONE_MASK,
            )


def let_counts_expand(call: dynamo.Call, counts: EqualCounts) -> None:
    """Broadcasts a count of 1 in `expand` and its kin, whose result is then a view of a copy."""
    source, *wanted = tree_leaves(list(call.node.args))
    shape = fake_of(source).shape
    if call.spelling == "expand_as":
        wanted *= fake_of(wanted[0]).dim()
    for dim, other in zip(range(-1, -len(shape) - 1, -1), reversed(wanted), strict=False):
        size = fake_of(other) if isinstance(other, fx.Node) else other
        size = size.shape[dim] if isinstance(size, Tensor) else size
        plain = isinstance(size, (int, torch.SymInt)) and not same_size(size, -1)
        if plain and is_data_dependent(shape[dim]) and not counts.equal(size, shape[dim]):
            source = call.replace_argument(source, any_count.broadcast_count, dim, other)


def _operands(node: fx.Node) -> list[fx.Node]:
    given = [*node.args, *(each for name, each in node.kwargs.items() if name != "out")]
    return [
        each for each in given if isinstance(each, fx.Node) and isinstance(fake_of(each), Tensor)
    ]


def _uncertain(node: fx.Node, counts: EqualCounts) -> list[tuple[int, int, int]]:
    """Each operand and dimension whose count meets another size, and the operand with that."""
    tensors, found = list(map(fake_of, _operands(node))), []
    for number, tensor in enumerate(tensors):
        for dim in range(-tensor.dim(), 0):
            size = tensor.shape[dim]
            if not is_data_dependent(size) or (number == 0 and may_mutate(node)):
                continue
            sizes = {n: t.shape[dim] for n, t in enumerate(tensors) if t.dim() >= -dim}
            met = [n for n, s in sizes.items() if not (same_size(s, 1) or counts.equal(s, size))]
            if met and not statically_known_true(size != 1):
                found.append((number, dim, min(met, key=lambda n: is_data_dependent(sizes[n]))))
    return found


def _fit_values(call: dynamo.Call, counts: EqualCounts) -> None:
    """The backward of `x[a] = y[b]` would assert that the two counts are equal."""
    (target, _, values), parts = call.args[:3], subscripts.parts_of(call.args[1])
    masks = list(filter(is_mask, parts))
    if not (isinstance(values, Tensor) and values.requires_grad and torch.is_grad_enabled()):
        return
    if len(masks) > 1 or not (mask := call.node_of(masks[0])) or not masks[0].dim():
        return
    dim = subscripts.count_dimension(target, parts)
    if dim is not None and values.dim() >= -dim and is_data_dependent(size := values.shape[dim]):
        known = counts.of(mask)
        if not (
            (known is not None and counts.equal(known, size)) or statically_known_true(size != 1)
        ):
            source: Any = call.node.args[2]
            call.replace_argument(source, any_count.broadcast_to_mask, dim, mask)


def speculate_equal_shapes(tracer: Tracer, call: dynamo.Call) -> None:
    """A loss warns if it broadcasts. After a flattened loop, such a call is left to a replay."""
    input, *targets = call.tensors[:2]
    for target in targets if tracer.body.body else ():
        for a, b in (
            zip(input.shape, target.shape, strict=True) if input.dim() == target.dim() else ()
        ):
            if is_data_dependent(a) or is_data_dependent(b):
                tracer.speculate(a == b)
