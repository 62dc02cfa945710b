"""Runs Dynamo's graph in eager, for a call that its compiled form cannot serve."""

import functools
from collections.abc import Callable, Sequence
from typing import Any

import torch
from torch import Tensor, fx

from nzpass._torch import autograd, dynamo
from nzpass._torch.fakes import storage_of, tree_leaves
from nzpass._torch.nodes import all_nodes
from nzpass._torch.symbols import bound_symbols

# The tracer's notes on a node: the storages that it writes to, whether it is a site, and in a loop.
WRITES, SITE, IN_LOOP = "nzpass_writes", "nzpass_site", "nzpass_in_loop"
_RANDOM = ("rand", "dropout", "bernoulli", "normal", "uniform", "multinomial", "poisson", "gumbel")


def _fake(node: fx.Node) -> Any:
    return node.meta.get("example_value")


def is_rerunnable(module: fx.GraphModule, in_loop: bool) -> bool:
    """Whether stock torch.compile would run some of it in eager, and it has no DTensors."""
    inputs = _tensors(module.graph.find_nodes(op="placeholder"))
    own = in_loop or any(map(bound_symbols, all_nodes(module)))
    return own and not any(map(dynamo.own_dispatch, inputs))


def written_inputs(module: fx.GraphModule) -> list[int]:
    storages = {storage for node in all_nodes(module) for storage in node.meta.get(WRITES, ())}
    inputs = enumerate(module.graph.find_nodes(op="placeholder"))
    return [place for place, node in inputs if storage_of(_fake(node)) in storages - {None}]


def checking(module: fx.GraphModule, in_loop: bool) -> Callable[[Any], Any]:
    """What wraps the compiled form of `module`, which may be a part of a loop that Python runs."""
    if not is_rerunnable(module, in_loop):
        return lambda compiled: compiled
    nodes, inputs = all_nodes(module), module.graph.find_nodes(op="placeholder")
    places = [place for place, node in enumerate(inputs) if storage_of(_fake(node))]
    written = written_inputs(module)
    others = [p for p in places if p not in written and not dynamo.is_parameter(inputs[p])]
    # Stock torch.compile leaves sites, and loops that hold one, to eager.
    tracked = [
        n for n in nodes if n.op != "placeholder" and any(t.requires_grad for t in _tensors([n]))
    ]
    eager = (
        in_loop or any(IN_LOOP in node.meta for node in nodes) or all(map(bound_symbols, tracked))
    )
    random = any(word in str(node.target) for node in nodes for word in _RANDOM)
    twice = (
        tracked
        and eager
        and not random
        and not any(_fake(inputs[p]).requires_grad for p in written)
    )
    autocast = autograd.autocast_state()

    def wrap(compiled: Any) -> Any:
        compiled = _twice_differentiable(module, autocast, written, compiled) if twice else compiled
        return _unless_overlapping(module, written, others, compiled) if written else compiled

    return wrap


def _tensors(nodes: Sequence[fx.Node]) -> list[Tensor]:
    return [t for node in nodes for t in tree_leaves(_fake(node)) if isinstance(t, Tensor)]


def _unless_overlapping(
    module: fx.GraphModule, written: list[int], others: list[int], compiled: Any
) -> Any:
    """A graph sees its writes to one input in no other, unless they overlapped when it compiled."""
    places = [*written, *others]

    @functools.wraps(compiled)
    def call(*args: Any) -> Any:
        if len({args[place].untyped_storage().data_ptr() for place in places}) < len(places):
            pairs = ((args[a], args[b]) for a in written for b in places if a != b)
            if any(autograd.share_memory(*pair) and _overlap(*pair) for pair in pairs):
                return module.forward(*args)
        return compiled(*args)

    return call if len(places) > 1 else compiled


def _overlap(a: Tensor, b: Tensor) -> bool:
    def end(t: Tensor) -> int:
        last = sum((n - 1) * step for n, step in zip(t.shape, t.stride(), strict=True))
        return t.data_ptr() + (last + 1) * t.element_size()

    return a.data_ptr() < end(b) and b.data_ptr() < end(a)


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
            results = self.module.forward(*(views.get(p, a) for p, a in enumerate(args)))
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
