"""The one judge of what is worth compiling: the time that a graph saves, less that of its call.

The saving is estimated before a graph is compiled, and measured after that where it safely can be.
A graph that saves nothing runs in eager, and a loop whose graphs together lose runs as written.
"""

import math
import time
import warnings
from collections.abc import Callable, Sequence
from typing import Any

import sympy
import torch
from torch import Tensor, fx

from nzpass._torch import bytecode, dynamo
from nzpass._torch.bytecode import set_frame_compiler
from nzpass._torch.effects import is_higher_order
from nzpass._torch.fakes import is_fake, storage_of
from nzpass._torch.nodes import all_nodes, spelling
from nzpass._torch.symbols import NUMBERS, bound_symbols, expression, hinted, symbols_of
from nzpass.capture import reruns
from nzpass.capture.notes import notes, storages_of, tensors_of, written_inputs
from nzpass.config import Options
from nzpass.graph.indices import is_mask
from nzpass.kernels.choice import back_end_for
from nzpass.kernels.interface import Costs

# Compiled code calls the same kernels for these.
PRODUCTS = ("linear", "matmul", "mm", "bmm", "addmm", "einsum", "conv1d", "conv2d", "conv3d")
_SORTS = ("sort", "argsort", "topk", "median", "kthvalue")
_OF_TORCH = ("torch", "_operator", "builtins", "math", "nzpass")

# How many compiled calls a graph has to save, to repay the wait for its compile too.
_IN_A_LOOP, _ONCE = 3, 10
_TRIALS, _LONG_TRIAL = 4, 1e8
_MARGIN, _LEAST_LOSS = 1.1, 20e3  # a smaller loss may be noise, and is not worth a fallback
_EVIDENCE = 32  # so many calls' time has a loop to lose, before it runs as written
_RECHECKS = {16**power for power in range(1, 9)}  # a later run may take a branch with more work

_balance = [0.0]  # what all the calls of graphs in loops have saved, in units of a compiled call
_idle = bytecode.CodeMap()  # for each frame that has been timed, whether it gained next to nothing


def forget_timings() -> None:
    _idle.clear()


class Judge:
    """Of one graph. Times are in nanoseconds."""

    def __init__(self, module: fx.GraphModule, options: Options) -> None:
        self.module, self.nodes = module, all_nodes(module)
        tensors = tensors_of(*self.nodes)
        self.device = next((t.device for t in tensors if not t.is_cpu), torch.device("cpu"))
        self.costs = back_end_for(options, self.device).tuning.COSTS
        self.may_decline = not (
            options.strict or options.sync_free or any(map(dynamo.own_dispatch, tensors))
        )
        self._estimate = sum((_saving(node, self.costs) for node in self.nodes), sympy.S.Zero)
        # A count may be 0, and its site has paid for its source.
        self._estimate = self._estimate.xreplace(dict.fromkeys(symbols_of(self._estimate), 1))
        typical = hinted(dynamo.shape_env(), sympy.sympify(self._estimate))
        self.saving = math.inf if typical is None else typical / 1000

    def is_too_small(self, repeated: bool) -> bool:
        """If so, this guards the sizes that the estimate depends on."""
        least = int(self.costs.graph * (_IN_A_LOOP if repeated else _ONCE))
        small = self.may_decline and self.saving < least
        return small and bool(dynamo.shape_env().evaluate_expr(self._estimate < 1000 * least))

    def has_gained_nothing(self) -> bool:
        """Whether this frame has been compiled for other inputs, and was then hardly faster."""
        return self.may_decline and bool(_idle.get(dynamo.current_codes()[-1]))

    def slowdown(self, compiled: Any, inputs: Sequence[Any], backward: bool) -> float | None:
        """How many times as long as eager `compiled` takes for these inputs, if that is longer.

        In that case the graph compiles again for inputs that are several times as large.
        A graph with a gradient is timed only with its `backward`.
        """
        tracked = any(
            t.requires_grad for t in tensors_of(*self.module.graph.output_node().all_input_nodes)
        )
        if not self._can_be_timed(inputs) or (tracked and not backward):
            return None
        forms, least = (compiled, reruns.in_eager(self.module)), [math.inf, math.inf]
        try:
            for trial in range(_TRIALS):
                for number, form in enumerate(forms):
                    least[number] = min(least[number], self._time(form, inputs))
                loses = least[0] > least[1] * _MARGIN + _LEAST_LOSS
                # The first run is cold, which is felt less in a long one.
                if sum(least) > _LONG_TRIAL and (trial or not loses):
                    break
        except (*reruns.ERRORS, NameError):  # the call itself is about to raise this
            return None
        _idle[dynamo.current_codes()[-1]] = least[0] * _MARGIN > least[1]
        if not loses:
            self.saving = least[1] - least[0]
            return None
        size = sum(
            expression(t.numel())
            for t in tensors_of(*self.module.graph.find_nodes(op="placeholder"))
        )
        dynamo.shape_env().evaluate_expr(
            size <= 8 * (hinted(dynamo.shape_env(), sympy.sympify(size)) or 0)
        )
        return least[0] / least[1]

    def _can_be_timed(self, inputs: Sequence[Any]) -> bool:
        """Whether a trial leaves no trace, and its verdict may differ from run to run."""

        def is_pure(node: fx.Node) -> bool:
            module = getattr(node.target, "__module__", None) or ""
            own = node.op != "call_function" or module.partition(".")[0] in _OF_TORCH
            opaque = is_higher_order(node.target) or "hook" in dynamo.name_of(node)
            return own and not (
                opaque or notes(node).random or notes(node).unknown or notes(node).reshapes
            )

        given = self.module.graph.find_nodes(op="placeholder")
        shared = any(
            storages_of(given[place]) & storages_of(*given[:place], *given[place + 1 :])
            for place in written_inputs(self.module)
        )
        return (
            self.may_decline
            and self.device.type == "cpu"
            and not (
                shared or torch.are_deterministic_algorithms_enabled() or any(map(is_fake, inputs))
            )
            and all(map(is_pure, self.nodes))
        )

    def _time(self, form: Callable[..., Any], inputs: Sequence[Any]) -> float:
        written, args, leaves = written_inputs(self.module), [], []
        for place, given in enumerate(inputs):
            if isinstance(given, Tensor):
                own = given.detach().requires_grad_(given.requires_grad)
                leaves += [own] * own.requires_grad
                if place in written:
                    own = own.new_empty_strided(own.shape, own.stride()).copy_(own)
            args.append(
                own
                if isinstance(given, Tensor)
                else given.node.hint
                if isinstance(given, NUMBERS)
                else given
            )
        with dynamo.as_at_a_call(), warnings.catch_warnings():
            warnings.simplefilter("ignore")
            start = time.thread_time_ns()
            results = [each for each in form(*args) if getattr(each, "requires_grad", False)]
            if results and leaves:
                weights = list(map(torch.ones_like, results))
                torch.autograd.grad(results, leaves, weights, allow_unused=True)
            return time.thread_time_ns() - start


def _saving(node: fx.Node, ns: Costs) -> Any:
    """In picoseconds, as an expression of the sizes."""
    results, written, name = tensors_of(node), notes(node).writes, spelling(node)
    if not node.op.startswith("call") or not (results or written) or name in PRODUCTS:
        return 0
    inputs = [tensor for source in node.all_input_nodes for tensor in tensors_of(source)]
    old = set(map(storage_of, inputs))
    touched = [t for t in results if storage_of(t) not in old]
    if written:
        touched = [t for t in inputs if storage_of(t) not in written or not t.dim()]
        touched += inputs[:1] * (name != "setitem" and not name.startswith(("index", "scatter")))
    elif touched and (notes(node).site or name != "getitem"):
        touched += inputs
    # ATen reduces a mask as slowly as it selects through one.
    slow = notes(node).site or bool(bound_symbols(node)) or name in _SORTS
    slow = slow or (name in ("any", "all", "sum") and is_mask(inputs[0]))
    each = ns.gather / 2 if slow else 12 * ns.byte / max(len(touched), 1)
    fixed = ns.call / 2 + (ns.read + ns.call) * notes(node).site
    return int(1000 * fixed) + sum(expression(t.numel()) for t in touched) * max(
        int(1000 * each), 1
    )


def accounted(graph: Callable[..., Any], gain: float) -> Callable[..., Any]:
    """What a frame calls for its graph. Each call saves `gain` times what a compiled call takes."""

    def call(*args: Any) -> Any:
        _balance[0] += gain
        outer = set_frame_compiler(None)
        try:
            return graph(*args)
        finally:
            set_frame_compiler(outer)

    bytecode.never_compiled(call.__code__)
    return call


class LoopAccount:
    """What the graphs of one loop have saved, kept apart for inputs of different scales."""

    def __init__(self) -> None:
        self._runs, self._saved = dict[int, int](), dict[int, float]()

    def start(self, *inputs: Any) -> tuple[int, float] | None:
        """None if the loop should run as written, and otherwise what `stop` takes."""
        elements, plain = 0, True
        for value in inputs:
            for each in value[:4] if type(value) in (list, tuple) else (value,):
                if isinstance(each, Tensor):
                    plain &= type(each) in (Tensor, torch.nn.Parameter) and not each.is_nested
                    elements += each.numel() if plain else 0
        scale = elements.bit_length() if plain else -1
        if plain and self._saved.get(scale, 0) <= -_EVIDENCE:
            self._runs[scale] = runs = self._runs.get(scale, 0) + 1
            if runs not in _RECHECKS:
                return None
        return scale, _balance[0]

    def stop(self, start: tuple[int, float]) -> None:
        """A run also has parts with no graph, which are taken for four calls."""
        scale, balance = start
        saved = _balance[0] - balance - 4
        self._saved[scale] = max(self._saved.get(scale, 0), -_EVIDENCE) + saved


for _method in (LoopAccount.start, LoopAccount.stop):
    bytecode.never_compiled(_method.__code__)
