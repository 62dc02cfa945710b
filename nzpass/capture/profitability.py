"""The one judge of what is worth compiling: the time that a graph saves, less that of its call.

The saving is estimated before a graph is compiled, and measured after that where it safely can be.
A graph that saves nothing runs in eager. `accounts` adds the savings up for a whole loop.
"""

import statistics
import time
import warnings
from collections.abc import Callable, Iterable, Sequence
from typing import Any

import sympy
import torch
from torch import Tensor, fx

from nzpass._torch import autograd, bytecode, dynamo
from nzpass._torch.effects import is_higher_order
from nzpass._torch.fakes import is_fake, storage_of
from nzpass._torch.nodes import all_nodes, spelling
from nzpass._torch.symbols import NUMBERS, expression, hinted, symbols_of, typical_size
from nzpass.config import Options
from nzpass.graph.indices import is_mask
from nzpass.graph.notes import (
    is_on_data,
    notes,
    tensors_of,
    writes_to_shared_input,
    written_inputs,
)
from nzpass.kernels.choice import back_end_for
from nzpass.kernels.interface import Costs
from nzpass.runtime import accounts, eager
from nzpass.sites import registry

# Compiled code calls the same kernels for these.
_PRODUCTS = ("linear", "matmul", "mm", "bmm", "addmm", "einsum", "conv1d", "conv2d", "conv3d")
_SORTS = ("sort", "argsort", "topk", "median", "kthvalue")
_REDUCTIONS = ("sum", "mean", "var", "std", "norm", "max", "min", "amax", "amin")
_OF_TORCH = ("torch", "_operator", "builtins", "math", "nzpass")

# How many compiled calls a graph has to save, to repay the wait for its compile too.
_IN_A_LOOP, _ONCE, _IN_A_REGION = 2, 10, 20
_SMALL = 2**16  # elements
_NMS = 500e3  # it compares all pairs of its boxes, whose number may grow at any call
_LARGEST_ON_A_GPU = 2**27  # elements, in all the tensors of a graph that is timed
_TRIALS, _TRIALS_ON_A_GPU, _LONG_TRIAL = 4, 11, 1e8
_STEADY = 1.25
_MARGIN, _LEAST_LOSS = 1.1, 20e3  # a smaller loss may be noise, and is not worth a fallback

# For each frame, the graphs that have been timed and gained next to nothing, by their last lines.
_idle = bytecode.CodeMap()


def forget_timings() -> None:
    _idle.clear()


class Judge:
    """Decides whether one graph is worth compiling. Times are in nanoseconds."""

    def __init__(self, module: fx.GraphModule, options: Options, recorded: bool = False) -> None:
        """A `recorded` graph becomes a CUDA graph, whose first calls say nothing of its speed."""
        self.module, self.nodes, self._recorded = module, all_nodes(module), recorded
        tensors, traces = tensors_of(*self.nodes), (n.stack_trace for n in reversed(self.nodes))
        # This tells apart the graphs of a decorator's frame, which has those of many functions.
        self._name = next(filter(None, traces), "")
        self.device = next((t.device for t in tensors if not t.is_cpu), torch.device("cpu"))
        self.costs = back_end_for(options, self.device).tuning.COSTS
        self.may_decline = not (
            options.strict or options.sync_free or any(map(dynamo.own_dispatch, tensors))
        ) and not any(notes(node).is_loop for node in self.nodes)
        self.saving = self._estimate(self.nodes)[0]

    def _estimate(self, nodes: Iterable[fx.Node]) -> tuple[float, sympy.Expr]:
        """For the sizes at hand, and in picoseconds for any."""
        saved = sum((_saving(node, self.costs) for node in nodes), sympy.S.Zero)
        # A count may be 0, and its site has paid for its source.
        saved = saved.xreplace(dict.fromkeys(symbols_of(saved), sympy.S.One))
        typical = hinted(dynamo.shape_env(), saved)
        return _LONG_TRIAL if typical is None else typical / 1000, saved

    def _saves_less(self, nodes: Iterable[fx.Node], calls: int) -> bool:
        """Whether `nodes` save less than some compiled calls take. Guards the sizes if so."""
        (typical, saved), least = self._estimate(nodes), int(self.costs.graph * calls)
        return typical < least and bool(dynamo.shape_env().evaluate_expr(saved < 1000 * least))

    def is_too_small(self, repeated: bool) -> bool:
        return self.may_decline and self._saves_less(self.nodes, _IN_A_LOOP if repeated else _ONCE)

    def has_only_small_sites(self) -> bool:
        sites = [node for node in self.nodes if notes(node).site]
        return not sites or (self.may_decline and self._saves_less(sites, _IN_A_REGION))

    def has_gained_nothing(self) -> bool:
        """Whether this frame has been compiled for other inputs, and was then hardly faster."""
        return self.may_decline and self._name in _idle.get(dynamo.current_codes()[-1], ())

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
        forms, times = (compiled, eager.in_eager(self.module)), (list[float](), list[float]())
        on_cpu = self.device.type == "cpu"
        try:
            for trial in range(_TRIALS if on_cpu else _TRIALS_ON_A_GPU):
                for form, own in zip(forms, times, strict=True):
                    own.append(self._time(form, inputs))
                least = list(map(min, times))
                loses = least[0] > least[1] * _MARGIN + _LEAST_LOSS
                # The first run is cold, which is felt less in a long one.
                if sum(least) > _LONG_TRIAL and (trial or not loses):
                    break
        except (*eager.ERRORS, NameError):  # the call itself is about to raise this
            return None
        # A GPU's time is by the clock, which also runs while another process has the device.
        if not on_cpu and any(statistics.median(own) > _STEADY * min(own) for own in times):
            return None
        if least[0] * _MARGIN > least[1]:
            code = dynamo.current_codes()[-1]
            _idle[code] = {self._name, *_idle.get(code, ())}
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

        return (
            self.may_decline
            and accounts.may_time()
            and (self.device.type == "cpu" or self._is_bound_by_launches())
            and not autograd.saving_through_hooks()
            and not writes_to_shared_input(self.module)
            and not any(map(is_fake, inputs))
            and all(map(is_pure, self.nodes))
        )

    def _is_bound_by_launches(self) -> bool:
        """A larger graph's trial would hold a share of a GPU's memory."""
        sizes = (typical_size(tensor.numel()) or 0 for tensor in tensors_of(*self.nodes))
        plain = self.device.type == "cuda" and not self._recorded
        return plain and sum(sizes) <= _LARGEST_ON_A_GPU

    def _now(self) -> int:
        if self.device.type == "cpu":
            return time.thread_time_ns()
        torch.cuda.synchronize(self.device)
        return time.perf_counter_ns()

    def _time(self, form: Callable[..., Any], inputs: Sequence[Any]) -> float:
        written, args, leaves = written_inputs(self.module), [], []
        for place, own in enumerate(inputs):
            if isinstance(own, NUMBERS):
                own = own.node.hint
            elif isinstance(own, Tensor):
                own = own.detach().requires_grad_(own.requires_grad)
                leaves += [own] * own.requires_grad
                # Some ops update small statistics, although their schemas do not say so.
                if place in written or (own.numel() <= _SMALL and own.is_contiguous()):
                    own = own.new_empty_strided(own.shape, own.stride()).copy_(own)
            args.append(own)
        with dynamo.as_at_a_call(), warnings.catch_warnings():
            warnings.simplefilter("ignore")
            start = self._now()
            results = [each for each in form(*args) if getattr(each, "requires_grad", False)]
            if results and leaves:
                weights = list(map(torch.ones_like, results))
                torch.autograd.grad(results, leaves, weights, allow_unused=True)
            return self._now() - start


def _saving(node: fx.Node, ns: Costs) -> Any:
    """The picoseconds that compiling a node saves, as an expression of the sizes."""
    results, written, name = tensors_of(node), notes(node).writes, spelling(node)
    if not node.op.startswith("call") or not (results or written) or name in _PRODUCTS:
        return 0
    if registry.foreign_site(node.target):
        return int(1000 * _NMS)
    inputs = [tensor for source in node.all_input_nodes for tensor in tensors_of(source)]
    old = set(map(storage_of, inputs))
    touched = [t for t in results if storage_of(t) not in old]
    if written:
        touched = [t for t in inputs if storage_of(t) not in written or not t.dim()]
        touched += inputs[:1] * (name != "setitem" and not name.startswith(("index", "scatter")))
    elif touched and (notes(node).site or name != "getitem"):
        touched += inputs
    # ATen reduces a mask as slowly as it selects through one.
    slow = is_on_data(node) or name in _SORTS
    slow = slow or (name in ("any", "all", "sum") and is_mask(inputs[0]))
    each = ns.gather / 2 if slow else 12 * ns.byte / max(len(touched), 1)
    # To index with a tensor, or to reduce one, it takes several steps.
    gathers = name in ("getitem", "setitem") and any(t.dim() for t in inputs[1:])
    fixed = ns.call / 2 + ns.call * (gathers or name in _REDUCTIONS) + ns.read * notes(node).site
    return int(1000 * fixed) + sum(expression(t.numel()) for t in touched) * max(
        int(1000 * each), 1
    )
