"""Hooks into Dynamo that apply to one backend's frames, and only while they compile.

Dynamo reads its capture flags before it calls a backend, and `torch.compile` gives a backend no
way to set them. So `intercept` wraps the method that compiles a frame. Calls of compiled code
pay nothing, and frames of other backends compile as if the wrapper were absent.
"""

from __future__ import annotations

import contextlib
import dis
import functools
import inspect
import operator
import re
import sys
import types
from collections.abc import Callable, Collection, Hashable, Iterator
from dataclasses import dataclass, field
from typing import Any, NoReturn
from unittest import mock

import torch
from torch import fx
from torch._dynamo import (
    config,
    convert_frame,
    eval_frame,
    exc,
    symbolic_convert,
    trace_rules,
    utils,
)
from torch._dynamo.symbolic_convert import InstructionTranslator, break_graph_if_unsupported
from torch._dynamo.types import FrameAction, FrameExecStrategy
from torch._guards import TracingContext
from torch.fx.experimental import symbolic_shapes
from torch.utils._python_dispatch import is_traceable_wrapper_subclass

from nzpass._torch import autograd
from nzpass._torch.fakes import quietly, right_dtypes
from nzpass._torch.graphs import MEMOS, forget_symbols_outside, may_mutate, symbols_of, tree_leaves
from nzpass.report import Location

# What this module replaces or reads by name, so that a torch without it is refused at once.
HOOKED = [
    (convert_frame, "ConvertFrameAssert", "input_codes"),
    (eval_frame, "OptimizeContext", "innermost_backend", "set_code_exec_strategy"),
    (utils, "run_node", "graph_break_reasons", "set_example_value"),
    (config, "capture_dynamic_output_shape_ops", "capture_scalar_outputs"),
]


@dataclass
class Frame:
    """A frame that Dynamo is about to compile."""

    backend: Any
    backend_kwargs: dict[str, Any]
    fullgraph: bool
    code: types.CodeType
    compile: Callable[[], Any]


@functools.cache
def intercept(backend_type: type, compile_frame: Callable[[Frame], Any]) -> None:
    """From now on, frames whose backend is a `backend_type` go through `compile_frame`."""
    convert, wrap = convert_frame.ConvertFrameAssert.__call__, eval_frame.OptimizeContext.__call__

    def backend_of(callback: Any) -> tuple[object, dict[str, Any]]:
        wrapper = eval_frame.innermost_backend(callback)
        if splitter := getattr(getattr(wrapper, "__self__", None), "backend_compile_fn", None):
            wrapper = eval_frame.innermost_backend(splitter)  # under DDP
        return getattr(wrapper, "compiler_fn", wrapper), getattr(wrapper, "kwargs", {})

    @functools.wraps(convert)
    def convert_in_scope(self: Any, python_frame: Any, *args: Any, **kwargs: Any) -> Any:
        backend, backend_kwargs = backend_of(self)
        run = functools.partial(convert, self, python_frame, *args, **kwargs)
        if not isinstance(backend, backend_type):
            return run()
        with config.patch(_STATIC if python_frame.f_code in _static_code else {}):
            return compile_frame(
                Frame(backend, backend_kwargs, self._one_graph, python_frame.f_code, run)
            )

    @functools.wraps(wrap)
    def wrap_afresh(self: Any, fn: Any) -> Any:
        if isinstance(backend_of(self.callback)[0], backend_type):
            _try_again(fn.forward if isinstance(fn, torch.nn.Module) else fn)
        return wrap(self, fn)

    convert_frame.ConvertFrameAssert.__call__ = convert_in_scope  # type: ignore[assignment, method-assign]
    eval_frame.OptimizeContext.__call__ = wrap_afresh  # type: ignore[method-assign]


_static_code = convert_frame.Tracker()
_STATIC = {
    "assume_static_by_default": True,
    "automatic_dynamic_shapes": False,
    "recompile_limit": config.accumulated_recompile_limit,
}


def keep_static() -> None:
    """Has the frame that is being traced compile anew for each shape, as often as it takes."""
    _static_code.add(InstructionTranslator.current_tx().output.root_tx.f_code)


def _try_again(function: Any) -> None:
    """Dynamo remembers a function that it gave up on, as stock does at a mask in a loop."""
    code = getattr(function, "__code__", None)
    if code is not None and code in convert_frame.input_codes:
        default = FrameAction.DEFAULT
        eval_frame.set_code_exec_strategy(code, FrameExecStrategy(default, default))


@dataclass
class Call:
    """An operation that Dynamo is adding to its graph, with its fake arguments."""

    node: fx.Node
    args: tuple[Any, ...]
    kwargs: dict[str, Any]
    _run: Callable[[Any, Any], Any]
    is_site: bool = False
    asserted: set[Any] = field(default_factory=set)  # of sizes, by torch as it ran the call
    written: list[torch.Tensor] = field(default_factory=list)  # the arguments that it may change

    @property
    def name(self) -> str:
        return getattr(self.node.target, "__name__", str(self.node.target))

    @property
    def stack_trace(self) -> str:
        return self.node.meta.get("stack_trace") or ""

    def node_of(self, fake: torch.Tensor) -> fx.Node | None:
        """The input node that one of the fake arguments belongs to."""
        return next(
            (n for n in self.node.all_input_nodes if n.meta.get("example_value") is fake), None
        )

    def run(self) -> Any:
        """The fake result."""
        tensors = [t for t in tree_leaves([self.args, self.kwargs]) if isinstance(t, torch.Tensor)]
        before, versions = conditions(), list(map(version, tensors))
        result = self._run(self.args, self.kwargs)
        self.asserted = conditions() - before
        # Versions miss batch norm's statistics, and a tensor made in inference mode has none.
        changed = [t for t, old in zip(tensors, versions, strict=True) if version(t) != old]
        if may_mutate(self.node) or self.kwargs.get("inplace") or "out" in self.kwargs:
            in_place = self.node.op == "call_method" or self.node.target is operator.setitem
            changed = changed or (tensors[:1] if in_place else tensors)
        self.written = changed
        return result

    def set_arguments(self, *args: Any) -> None:
        self.node.args, self.node.kwargs = args, {}
        self._read_arguments()

    def _read_arguments(self) -> None:
        arguments = self.node.args, self.node.kwargs
        self.args, self.kwargs = fx.map_arg(arguments, lambda node: node.meta["example_value"])

    def run_as(self, function: Callable[..., Any]) -> Any:
        """Puts a call of `function` in the graph instead, and returns its fake result."""
        self.node.op, self.node.target = "call_function", function
        result = self.run()
        forget_symbols_outside(shape_env(), result)
        return result

    def rename_keywords(self, names: dict[str, str]) -> None:
        self.kwargs, self.node.kwargs = (
            {names.get(name, name): argument for name, argument in given.items()}
            for given in (self.kwargs, self.node.kwargs)
        )

    def precede_with(self, function: Callable[..., Any], *args: Any) -> fx.Node:
        """Adds a call before this one, on the same line; `args` are nodes or numbers."""
        with self.node.graph.inserting_before(self.node):
            node = self.node.graph.call_function(function, args)
        node.meta = dict(self.node.meta)
        fakes = fx.map_arg(node.args, lambda each: each.meta["example_value"])
        utils.set_example_value(node, function(*fakes))
        return node

    def replace_argument(self, old: fx.Node, function: Callable[..., Any], *more: Any) -> fx.Node:
        """Passes `function(old, *more)` for an argument."""
        node = self.precede_with(function, old, *more)
        self.use_instead(old, node)
        return node

    def use_instead(self, old: fx.Node, new: fx.Node) -> None:
        self.node.replace_input_with(old, new)
        self._read_arguments()


def shape_env() -> Any:
    return TracingContext.get().fake_mode.shape_env  # type: ignore[union-attr]


def new_sizes() -> list[torch.SymInt]:
    """The data-dependent sizes that the last call introduced."""
    pending = shape_env().pending_fresh_unbacked_symbols
    return [shape_env().create_symintnode(symbol, hint=None) for symbol in pending]


def forget_new_sizes() -> None:
    shape_env().pending_fresh_unbacked_symbols.clear()


def _tracers() -> Iterator[Any]:
    """That of the graph which is being traced, and then those around it."""
    tracer: Any = InstructionTranslator.current_tx().output.current_tracer
    while tracer is not None:
        yield tracer
        tracer = tracer.parent


def _branch() -> Any:
    names = {"cond", "while_loop", "map", "map_impl", "scan"}
    found = (t for t in _tracers() if getattr(t.source_target, "__name__", None) in names)
    return next(found, None)


def in_branch() -> bool:
    """Whether the code that is being traced is an arm of `cond`, or the body of a loop op."""
    return _branch() is not None


def sizes_outside_branch() -> set[Any]:
    """The data-dependent sizes that such a branch takes from the graph around it."""
    inputs = _branch().graph.find_nodes(op="placeholder") if in_branch() else ()
    return {symbol for node in inputs for symbol in symbols_of(node.meta.get("example_value"))}


def inputs() -> list[Any]:
    """The fake inputs of the graphs that are being traced."""
    nodes = (node for tracer in _tracers() for node in tracer.graph.find_nodes(op="placeholder"))
    return [node.meta.get("example_value") for node in nodes]


def is_parameter(input: fx.Node) -> bool:
    return isinstance(input.meta.get("example_value"), torch.nn.Parameter)


def in_transform() -> bool:
    """Whether this is inside torch.func.grad, vmap or their kin, or in forward mode."""
    return torch._C._are_functorch_transforms_active() or autograd.in_forward_mode()


def current_codes() -> list[types.CodeType]:
    """The functions that are being traced, the innermost first."""
    frame: Any = InstructionTranslator.current_tx().output.current_tx
    codes = []
    while frame is not None:
        codes.append(frame.f_code)
        frame = getattr(frame, "parent", None)
    return codes


def conditions() -> set[Any]:
    """All that the trace has asserted of data-dependent sizes so far."""
    asserts = shape_env().deferred_runtime_asserts
    return {check.expr for checks in asserts.values() for check in checks}


def known_count(mask: torch.Tensor) -> int | torch.SymInt | None:
    """The count that an earlier use of this fake mask was given."""
    return getattr(mask, "nonzero_memo", None)


def epoch() -> int:
    """A number that changes whenever fake tensors forget their counts."""
    return TracingContext.get().fake_mode.epoch  # type: ignore[union-attr]


def forgot_a_count(fake: torch.Tensor) -> bool:
    return any(getattr(fake, f"_{memo}_epoch", None) not in (None, epoch()) for memo in MEMOS)


def is_constant(fake: torch.Tensor) -> bool:
    return getattr(fake, "constant", None) is not None


def own_dispatch(fake: torch.Tensor) -> str | None:
    """The kind of tensor, if it is one whose operations do not simply run ATen's kernels."""
    if torch._C._functorch.is_batchedtensor(fake):
        return "tensor under vmap"
    if torch.__version__ < "2.13" and torch._C._functorch.is_gradtrackingtensor(fake):
        return "tensor under torch.func.grad"
    return type(fake).__name__ if is_traceable_wrapper_subclass(fake) or fake.is_nested else None


def version(fake: object) -> Hashable:
    """A value that changes when a fake tensor is written to, unless that is in inference mode."""
    return next(iter(autograd.versions([fake])), None)


def current_stack() -> list[Location]:
    """The lines that are being traced, the innermost last."""
    return [Location(f.filename, f.lineno or 0) for f in TracingContext.extract_stack()]


def current_location() -> Location:
    return current_stack()[-1]


def break_graph(reason: str, hint: str) -> NoReturn:
    """Leaves the current call to eager; with fullgraph=True, that is an error."""
    raise exc.Unsupported(f"{reason}\n  Hint: {hint}")


@contextlib.contextmanager
def tracing(
    on_call: Callable[[Call], Any], capture: bool, at_assert: Callable[[], Any]
) -> Iterator[None]:
    """Lets `on_call` give each call's fake result; `capture` traces through data-dependent sizes.

    An assert statement on such a size leaves a call of `at_assert()` in the graph.
    Dynamo holds its compile lock throughout, so no other thread sees the patch.
    """
    run_node, stock_expect_true = utils.run_node, symbolic_shapes.expect_true

    def run_hooked(tracer: Any, node: fx.Node, args: Any, kwargs: Any, module: Any) -> Any:
        return on_call(Call(node, args, kwargs, lambda a, k: run_node(tracer, node, a, k, module)))

    def expect_true(condition: Any, skip: int = 0) -> bool:
        caller = sys._getframe(1)
        if caller.f_globals is vars(symbolic_convert) and symbols_of(condition):
            proxy = caller.f_locals["value"].as_proxy()
            caller.f_locals["self"].output.create_proxy("call_function", at_assert(), (proxy,), {})
        return stock_expect_true(condition, skip + 1)

    flags = config.patch(capture_dynamic_output_shape_ops=capture, capture_scalar_outputs=capture)
    operators = mock.patch.object(InstructionTranslator, "dispatch_table", _resuming_at_operators())
    with (
        flags,
        operators,
        right_dtypes(),
        quietly(),
        mock.patch.object(utils, "run_node", run_hooked),
        mock.patch.object(symbolic_shapes, "expect_true", expect_true),
    ):
        yield


def not_inlining(functions: Collection[Any]) -> contextlib.AbstractContextManager[Any]:
    """Has Dynamo put a call of each in its graph."""
    stock = trace_rules.is_callable_allowed

    def allowed(function: Any) -> bool:
        return any(function is each for each in functions) or stock(function)

    return mock.patch.object(trace_rules, "is_callable_allowed", allowed)


@contextlib.contextmanager
def leaving_no_trace() -> Iterator[None]:
    """Runs part of a graph, which may switch off gradients or start autocast, and undoes that."""
    with torch.set_grad_enabled(torch.is_grad_enabled()), contextlib.ExitStack() as scope:
        for device in autograd.AUTOCAST_DEVICES:
            scope.callback(torch.set_autocast_enabled, device, torch.is_autocast_enabled(device))
        yield


@functools.cache
def _resuming_at_operators() -> list[Any]:
    """Dynamo resumes after a break at a call, but not at an operator. With this table it does."""
    resumable = break_graph_if_unsupported(push=True, msg_prefix="The graph breaks at an operator")
    table: list[Any] = list(InstructionTranslator.dispatch_table)  # type: ignore[attr-defined]
    for name, code in dis.opmap.items():
        if re.fullmatch("(BINARY|INPLACE)_(?!SUBSCR|SLICE).*|COMPARE_OP", name):
            table[code] = resumable(table[code])
    return table


@contextlib.contextmanager
def graph_breaks(on_break: Callable[[Location, str], None]) -> Iterator[None]:
    """Reports the place and Dynamo's message for each graph break, or frame given up on."""

    def report(stack: Any, message: str) -> None:
        if stack:
            on_break(Location(stack[-1].filename, stack[-1].lineno or 0), message)

    first = len(utils.graph_break_reasons)
    try:
        yield
    except (exc.Unsupported, exc.UserError) as error:
        report(getattr(error, "real_stack", None), str(error))
        raise
    finally:
        for reason in utils.graph_break_reasons[first:]:
            report(reason.user_stack, reason.reason)


@contextlib.contextmanager
def extra_compile() -> Iterator[dict[str, Any]]:
    """Yields `torch.compile` arguments for a compile that leaves the recompile limit to others."""
    if "isolate_recompiles" in inspect.signature(torch.compile).parameters:
        yield {"isolate_recompiles": True}
    else:
        with config.patch(recompile_limit=config.accumulated_recompile_limit):
            yield {}
