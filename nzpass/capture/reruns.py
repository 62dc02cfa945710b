"""Runs Dynamo's graph in eager, for a call that its compiled form cannot serve."""

import functools
from collections.abc import Callable
from typing import Any

import torch
from torch import Tensor, fx

from nzpass._torch import autograd, bytecode, dynamo
from nzpass._torch.nodes import all_nodes, forward_of
from nzpass.capture.notes import (
    fake_of,
    is_on_data,
    is_setting,
    notes,
    storages_of,
    tensors_of,
    written_inputs,
)

# What a call may raise. Others steer the program, as the one that ends a checkpoint's second run.
ERRORS = RuntimeError, IndexError, ValueError, ArithmeticError, AssertionError


class _LeavingModes(fx.Interpreter):
    """If a call fails, it still leaves the modes that it has entered, as a `with` would."""

    def run_node(self, node: fx.Node) -> Any:
        try:
            return super().run_node(node)
        except Exception:
            for later in (each for each in self.graph.nodes if each > node and is_setting(each)):
                self.env[later] = super().run_node(later)
            raise


def in_eager(module: fx.GraphModule) -> Callable[..., Any]:
    """Runs the graph as it is."""
    settings = (node for node in module.graph.nodes if is_setting(node))
    if all(node.target is autograd.set_grad_enabled for node in settings):
        return forward_of(module)  # a replay restores that one

    def run(*args: Any) -> Any:
        interpreter = _LeavingModes(module)
        interpreter.extra_traceback = False
        return interpreter.run(*args)

    return run


def has_plain_inputs(module: fx.GraphModule) -> bool:
    inputs = tensors_of(*module.graph.find_nodes(op="placeholder"))
    return not any(map(dynamo.own_dispatch, inputs))


def with_second_derivative(module: fx.GraphModule, in_loop: bool, compiled: Any) -> Any:
    """For a graph that stock torch.compile would have left to eager, in whole or in part."""
    nodes, inputs = all_nodes(module), module.graph.find_nodes(op="placeholder")
    tracked = [
        n for n in nodes if n.op != "placeholder" and any(t.requires_grad for t in tensors_of(n))
    ]
    eager = in_loop or any(map(is_on_data, nodes))
    repeatable = not any(notes(node).random or notes(node).unknown for node in nodes)
    written = written_inputs(module)
    if not (tracked and eager and repeatable and has_plain_inputs(module)):
        return compiled
    if any(fake_of(inputs[place]).requires_grad for place in written):
        return compiled
    return _twice_differentiable(module, autograd.autocast_state(), written, compiled)


def unless_overlapping(module: fx.GraphModule, compiled: Any) -> Any:
    """A graph sees its writes to one input in no other, unless they shared a storage at first."""
    inputs, written = module.graph.find_nodes(op="placeholder"), written_inputs(module)
    others = [
        place
        for place, node in enumerate(inputs)
        if storages_of(node) and place not in written and not dynamo.is_parameter(node)
    ]
    places, eager = [*written, *others], functools.cache(lambda: in_eager(module))

    @functools.wraps(compiled)
    def call(*args: Any) -> Any:
        # By their addresses, since two storages may lie in one array of NumPy's.
        storages = [args[place].untyped_storage() for place in places]
        reach = 0
        for start, length in sorted([(each.data_ptr(), each.nbytes()) for each in storages]):
            if start < reach:
                pairs = ((args[a], args[b]) for a in written for b in places if a != b)
                return (eager() if any(_overlap(*p) for p in pairs) else compiled)(*args)
            reach = start + length
        return compiled(*args)

    return call if written and len(places) > 1 and has_plain_inputs(module) else compiled


def _overlap(a: Tensor, b: Tensor) -> bool:
    def end(t: Tensor) -> int:
        last = sum((n - 1) * step for n, step in zip(t.shape, t.stride(), strict=True))
        return t.data_ptr() + (last + 1) * t.element_size()

    return a.device == b.device and a.data_ptr() < end(b) and b.data_ptr() < end(a)


def _twice_differentiable(
    module: fx.GraphModule, autocast: Any, written: list[int], compiled: Any
) -> Any:
    """A compiled backward has no derivative. Under create_graph, eager's takes its place."""

    @functools.wraps(compiled)
    def call(*args: Any) -> Any:
        before = (
            [a.clone() if place in written else a for place, a in enumerate(args)]
            if written
            else args
        )
        results = compiled(*args)
        steps = [getattr(result, "grad_fn", None) for result in results]
        step = next(filter(autograd.is_compiled, steps), None)
        if step and {*steps} <= {step, None} and not autograd.saving_through_hooks():
            numbers = {r.output_nr: p for p, r in enumerate(results) if steps[p] is step}
            step.register_hook(_EagerBackward(module, autocast, before, numbers))
        return results

    return call


class _EagerBackward:
    def __init__(self, module: Any, autocast: Any, args: Any, numbers: dict[int, int]) -> None:
        self.module, self.autocast, self.args, self.numbers = module, autocast, args, numbers
        self.versions = autograd.versions(args)

    def __call__(self, compiled: Any, gradients: Any) -> Any:
        args = self.args
        if not autograd.keeps_graph():
            self.args = ()
        if not torch.is_grad_enabled() or autograd.versions(args) != self.versions:
            return None
        # Views, so that no gradient also flows through one input into another.
        views = {p: a.view_as(a) for p, a in enumerate(args) if getattr(a, "requires_grad", False)}
        with autograd.autocasting(self.autocast):
            results = in_eager(self.module)(*(views.get(p, a) for p, a in enumerate(args)))
        given = {p: gradients[n] for n, p in self.numbers.items() if gradients[n] is not None}
        found = torch.autograd.grad(
            [results[place] for place in given],
            list(views.values()),
            list(given.values()),
            create_graph=True,
            materialize_grads=True,
        )
        totals: dict[Any, Tensor] = {}
        for place, gradient in zip(views, found, strict=True):
            edge = torch.autograd.graph.get_gradient_edge(args[place])[:2]
            totals[edge] = totals[edge] + gradient if edge in totals else gradient
        edges = autograd.running_node().next_functions
        return tuple(
            None if old is None else totals.pop(edge) if edge in totals else torch.zeros_like(old)
            for edge, old in zip(edges, compiled, strict=True)
        )


bytecode.never_compiled(_EagerBackward.__call__.__code__, callees=False)
