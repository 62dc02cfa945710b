"""A compiled backward has no derivative. Under create_graph, eager's takes its place."""

from collections.abc import Sequence
from dataclasses import dataclass
from typing import Any

import torch
from torch import Tensor, fx

from nzpass._torch import autograd, bytecode
from nzpass._torch.nodes import all_nodes
from nzpass.graph.notes import fake_of, is_on_data, notes, tensors_of, written_inputs
from nzpass.runtime.eager import has_plain_inputs, in_eager


@dataclass
class DoubleBackward:
    module: fx.GraphModule
    autocast: Any
    written: list[int]  # the places of the inputs that the graph writes to

    @classmethod
    def of(cls, module: fx.GraphModule, replaces_eager: bool) -> "DoubleBackward | None":
        """The double backward of a graph, if stock would have left some of it to eager."""
        nodes, inputs = all_nodes(module), module.graph.find_nodes(op="placeholder")
        computed, written = tensors_of(*set(nodes).difference(inputs)), written_inputs(module)
        wanted = replaces_eager or any(map(is_on_data, nodes))
        repeatable = not any(notes(node).random or notes(node).unknown for node in nodes)
        repeatable &= not any(fake_of(inputs[place]).requires_grad for place in written)
        if wanted and repeatable and any(t.requires_grad for t in computed):
            return (
                cls(module, autograd.autocast_state(), written)
                if has_plain_inputs(module)
                else None
            )
        return None

    def saved(self, args: Sequence[Any]) -> Sequence[Any]:
        written = self.written
        return [a.clone() if p in written else a for p, a in enumerate(args)] if written else args

    def attach(self, saved: Sequence[Any], results: Sequence[Any]) -> None:
        steps = [getattr(result, "grad_fn", None) for result in results]
        step = next(filter(autograd.is_compiled, steps), None)
        if step and {*steps} <= {step, None} and not autograd.saving_through_hooks():
            numbers = {r.output_nr: p for p, r in enumerate(results) if steps[p] is step}
            step.register_hook(_EagerBackward(self.module, self.autocast, saved, numbers))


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
