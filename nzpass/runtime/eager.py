"""Runs Dynamo's graph in eager, for a call that its compiled form cannot serve."""

from collections.abc import Callable, Sequence
from typing import Any

from torch import Tensor, fx

from nzpass._torch import autograd, dynamo
from nzpass._torch.nodes import forward_of
from nzpass.graph.notes import is_setting, storages_of, tensors_of, written_inputs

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


def overlap_test(module: fx.GraphModule) -> Callable[[Sequence[Any]], bool] | None:
    """A function that says whether a call's written inputs overlap others, if they ever can.

    A graph sees its writes to one input in no other, unless they shared a storage at first.
    """
    inputs, written = module.graph.find_nodes(op="placeholder"), written_inputs(module)
    places = written + [
        place
        for place, node in enumerate(inputs)
        if storages_of(node) and place not in written and not dynamo.is_parameter(node)
    ]

    def overlap(args: Sequence[Any]) -> bool:
        # By their addresses, since two storages may lie in one array of NumPy's.
        storages, reach = [args[place].untyped_storage() for place in places], 0
        for start, length in sorted([(each.data_ptr(), each.nbytes()) for each in storages]):
            if start < reach:
                return any(_overlap(args[a], args[b]) for a in written for b in places if a != b)
            reach = start + length
        return False

    return overlap if written and len(places) > 1 and has_plain_inputs(module) else None


def _overlap(a: Tensor, b: Tensor) -> bool:
    def end(t: Tensor) -> int:
        last = sum((n - 1) * step for n, step in zip(t.shape, t.stride(), strict=True))
        return t.data_ptr() + (last + 1) * t.element_size()

    return a.device == b.device and a.data_ptr() < end(b) and b.data_ptr() < end(a)
