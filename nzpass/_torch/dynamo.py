"""The call that Dynamo is tracing, and the state of the trace."""

import contextlib
import enum
import operator
import sys
import types
from collections.abc import Callable, Collection, Hashable, Iterator
from dataclasses import dataclass, field
from typing import Any, NoReturn
from unittest import mock

import torch
from torch import fx
from torch._dynamo import config, current_scope_id, exc, pgo, utils
from torch._dynamo.guards import GuardBuilder, install_guard
from torch._dynamo.source import AttrSource, RandomValueSource
from torch._dynamo.symbolic_convert import InstructionTranslator
from torch._guards import TracingContext, tracing
from torch.utils._python_dispatch import is_traceable_wrapper_subclass

from nzpass._torch import VERSION, autograd, bytecode
from nzpass._torch.effects import Effects, is_higher_order
from nzpass._torch.fakes import MEMOS, storage_of, tree_leaves
from nzpass._torch.nodes import innermost, is_ours, may_mutate, spelling
from nzpass._torch.symbols import forget_symbols_outside, is_sized, symbols_of, typical_size
from nzpass.report import Location

_REFUSAL = "nzpass does not flatten this loop: "


@dataclass
class Call:
    """An operation that Dynamo is adding to its graph, with its fake arguments."""

    node: fx.Node
    args: tuple[Any, ...]
    kwargs: dict[str, Any]
    _run: Callable[[Any, Any], Any]
    is_site: bool = False
    is_sharded_site: bool = False
    writes_values: bool = False  # through a mask, to whose count they broadcast
    asserted: set[Any] = field(default_factory=set)  # of sizes, by torch as it ran the call
    written: list[torch.Tensor] = field(default_factory=list)  # the arguments that it may change
    rebinds: bool = False  # whether an argument has other memory after it, or newly a count
    effects: Effects = field(default_factory=Effects)

    @property
    def name(self) -> str:
        return name_of(self.node)

    @property
    def spelling(self) -> str:
        return spelling(self.node)

    @property
    def tensors(self) -> list[torch.Tensor]:
        named = sorted(self.kwargs.items(), key=lambda pair: pair[0] != "input")
        return [t for t in tree_leaves([self.args, named]) if isinstance(t, torch.Tensor)]

    @property
    def stack_trace(self) -> str:
        return self.node.meta.get("stack_trace") or ""

    def named(self, *names: str) -> dict[str, Any]:
        """The arguments that it was given, by name. `names` are those of the positional ones."""
        return dict(zip(names, self.args, strict=False)) | self.kwargs

    def node_of(self, fake: torch.Tensor) -> fx.Node | None:
        """The input node that one of the fake arguments belongs to."""
        return next(
            (n for n in self.node.all_input_nodes if n.meta.get("example_value") is fake), None
        )

    def run(self) -> Any:
        """The fake result."""
        tensors = self.tensors
        before, versions = conditions(), list(map(version, tensors))
        layouts = [(storage_of(t), is_sized(t)) for t in tensors]
        # The calls in a subgraph are seen one by one.
        watched = not (is_higher_order(self.node.target) or any(map(own_dispatch, tensors)))
        with self.effects if watched else contextlib.nullcontext():
            result = self._run(self.args, self.kwargs)
        if is_higher_order(self.node.target):
            self.effects.note(self.node.target, self.args, self.kwargs)
        self.asserted = conditions() - before
        self.rebinds = any(
            storage_of(t) != storage or is_sized(t) > sized
            for t, (storage, sized) in zip(tensors, layouts, strict=True)
        )
        # Versions miss batch norm's statistics, and a tensor made in inference mode has none.
        changed = [t for t, old in zip(tensors, versions, strict=True) if version(t) != old]
        if watched:
            storages = set(map(storage_of, self.effects.written)) - {None}
            changed = changed or [t for t in tensors if storage_of(t) in storages]
        if may_mutate(self.node) or self.kwargs.get("inplace") or "out" in self.kwargs:
            in_place = self.node.op == "call_method" or self.node.target is operator.setitem
            changed = changed or (tensors[:1] if in_place else [] if watched else tensors)
        self.written = changed
        return result

    def set_arguments(self, *args: Any) -> None:
        self.node.args, self.node.kwargs = args, {}
        self.read_arguments()

    def read_arguments(self) -> None:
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
        self.read_arguments()


def name_of(node: fx.Node) -> str:
    return getattr(node.target, "__name__", str(node.target))


def shape_env() -> Any:
    return TracingContext.get().fake_mode.shape_env  # type: ignore[union-attr]


def new_sizes() -> list[torch.SymInt]:
    """The data-dependent sizes that the last call introduced."""
    pending = shape_env().pending_fresh_unbacked_symbols
    return [shape_env().create_symintnode(symbol, hint=None) for symbol in pending]


def forget_new_sizes() -> None:
    shape_env().pending_fresh_unbacked_symbols.clear()


def _tracers() -> Iterator[Any]:
    """The tracer of the graph that is being traced, and then those of the graphs around it."""
    tracer: Any = InstructionTranslator.current_tx().output.current_tracer
    while tracer is not None:
        yield tracer
        tracer = tracer.parent


def is_outermost() -> bool:
    """Whether the graph that is being traced is no subgraph."""
    return len(list(_tracers())) == 1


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


def _frames() -> Iterator[Any]:
    frame: Any = InstructionTranslator.current_tx().output.current_tx
    while frame is not None:
        yield frame
        frame = getattr(frame, "parent", None)


def current_codes() -> list[types.CodeType]:
    """The functions that are being traced, the innermost first."""
    return [frame.f_code for frame in _frames()]


def looping_codes() -> list[types.CodeType]:
    """The functions that are being traced, and are inside a loop of their own."""

    def is_looping(frame: Any) -> bool:
        here = (frame.instruction_pointer or 1) - 1
        later = (each for each in frame.instructions[here:] if "NO_INTERRUPT" not in each.opname)
        return any(each.target and frame.indexof[each.target] <= here for each in later)

    return [f.f_code for f in _frames() if bytecode.has_loop(f.f_code) and is_looping(f)]


class Handling(enum.IntEnum):
    """What the running frames would do with an error."""

    NOTHING = 0
    FINALLY = 1
    WITH = 2  # a context manager of the program's own, which may swallow it
    EXCEPT = 3


def _handlers(frame: Any) -> Iterator[Any]:
    """The first instruction of each handler around the current one."""
    if sys.version_info < (3, 11):
        yield from (b.target for b in frame.block_stack if b.inst.opname == "SETUP_FINALLY")
    entry = frame.current_instruction.exn_tab_entry
    while entry:
        yield entry.target
        entry = entry.target.exn_tab_entry


def handling() -> Handling:
    found = Handling.NOTHING
    for frame in (each for each in _frames() if not is_ours(each.f_code.co_filename)):
        if frame.active_generic_context_managers:
            found = Handling.WITH
        for handler in _handlers(frame):
            names = [each.opname for each in frame.instructions[frame.indexof[handler] :]]
            # The compiler has handlers of its own, and a `with` is not the program's unless above.
            generated = sys.version_info >= (3, 11) and names[0] != "PUSH_EXC_INFO"
            if generated or names[1] == "WITH_EXCEPT_START":
                continue
            if next((n for n in names if n in ("POP_EXCEPT", "RERAISE")), "") == "POP_EXCEPT":
                return Handling.EXCEPT
            found = max(found, Handling.FINALLY)
    return found


def side_effects() -> int:
    """How many of the caller's objects the trace has changed so far."""
    effects = InstructionTranslator.current_tx().output.side_effects
    return sum(bool(v.source) and effects.is_modified(v) for v in effects.id_to_variable.values())


def deferred_logs() -> int:
    """How many calls of logging functions the trace has put off until after the graph."""
    return len(InstructionTranslator.current_tx().debug_locals)


def guard_global_hooks() -> None:
    """Has the frame compile again if a hook for every module is added or removed."""
    module = InstructionTranslator.current_tx().import_source("torch.nn.modules.module")
    for kind in ("forward", "forward_pre", "backward", "backward_pre"):
        hooks = AttrSource(module, f"_global_{kind}_hooks")
        install_guard(hooks.make_guard(GuardBuilder.SEQUENCE_LENGTH))


def draws_in_python() -> bool:
    return bool(InstructionTranslator.current_tx().output.random_calls)


def is_drawn(node: fx.Node) -> bool:
    """Whether it is a number from Python's `random`, which Dynamo passes in as a 0-d tensor."""
    return isinstance(getattr(node.meta.get("grapharg"), "source", None), RandomValueSource)


def is_numpys(target: object) -> bool:
    """Whether a node's target is one of Dynamo's replacements for NumPy."""
    wrappers = utils.numpy_to_tensor_wrapper, utils.numpy_method_wrapper
    return isinstance(target, (*wrappers, utils.numpy_operator_wrapper))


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
    if VERSION < (2, 13) and torch._C._functorch.is_gradtrackingtensor(fake):
        return "tensor under torch.func.grad"
    return type(fake).__name__ if is_traceable_wrapper_subclass(fake) or fake.is_nested else None


def version(fake: object) -> Hashable:
    """A value that changes when a fake tensor is written to, unless that is in inference mode."""
    return next(iter(autograd.versions([fake])), None)


def current_stack() -> list[Location]:
    """The lines that are being traced, the innermost last."""
    return [Location(f.filename, f.lineno or 0) for f in TracingContext.extract_stack()]


def current_location() -> Location:
    return innermost(current_stack())


def break_graph(reason: str, hint: str = "") -> NoReturn:
    """Leaves the current call to eager; with fullgraph=True, that is an error."""
    raise exc.Unsupported(reason + f"\n  Hint: {hint}" * bool(hint))


def never_breaking() -> Any:
    """In traced code, a context in which a graph break ends the trace with an error."""
    return torch._dynamo.error_on_graph_break(True)


def refuse(reason: str) -> NoReturn:  # type: ignore[misc]
    """In traced code, a graph break for whose error `refusal_in` gives the reason."""
    torch._dynamo.graph_break(msg=f"{_REFUSAL}{reason}")


def refuse_call(reason: str) -> NoReturn:
    break_graph(f"{_REFUSAL}{reason}")


def refusal_in(message: str) -> str:
    return message.partition(_REFUSAL)[2]


def without_side_effects() -> contextlib.AbstractContextManager[None]:
    """Has the graph break where traced code changes an object that is older than this context."""
    return current_scope_id.enter_new_scope()


@contextlib.contextmanager
def watching_sizes(
    assumed: Callable[[Any], None], decided: Callable[[Any], None]
) -> Iterator[None]:
    """Tells of each condition on sizes that this trace assumes, and of each that it decides."""
    env, kind = shape_env(), type(shape_env())

    def assume(condition: Any, *args: Any, **kwargs: Any) -> Any:
        assumed(condition)
        return kind.guard_or_defer_runtime_assert(env, condition, *args, **kwargs)

    def decide(number: Any, *args: Any, **kwargs: Any) -> Any:
        decided(number.expr)
        return kind.evaluate_sym_node(env, number, *args, **kwargs)

    with mock.patch.multiple(env, guard_or_defer_runtime_assert=assume, evaluate_sym_node=decide):
        yield


@contextlib.contextmanager
def leaving_no_trace() -> Iterator[None]:
    """Runs part of a graph, which may switch off gradients or start autocast, and undoes that."""
    with torch.set_grad_enabled(torch.is_grad_enabled()), contextlib.ExitStack() as scope:
        for device in autograd.AUTOCAST_DEVICES:
            scope.callback(torch.set_autocast_enabled, device, torch.is_autocast_enabled(device))
        yield


@contextlib.contextmanager
def as_at_a_call() -> Iterator[None]:
    """Lets a backend run a graph on real tensors, before the compile has ended."""
    with leaving_no_trace(), tracing(None):
        yield


def root_graph() -> fx.Graph:
    """The outermost graph, which is a new one whenever Dynamo starts its trace again."""
    return list(_tracers())[-1].graph


def position() -> Hashable:
    """The instruction that is being traced, with those of its callers and the modules around it."""
    modules = tuple(path for path, _ in next(_frames()).nn_module_stack.values())
    return modules, *((frame.f_code, frame.instruction_pointer) for frame in _frames())


def variable_inputs() -> dict[str, torch.Tensor]:
    """By name, the frame's tensors that Dynamo would take at any size, once it had seen two.

    The graph need not use one, if the frame looks only at its shape.
    """
    tracked = InstructionTranslator.current_tx().output.tracked_fakes
    return {
        each.source.name: each.fake
        for each in (tracked if config.automatic_dynamic_shapes else ())
        if isinstance(each.fake, torch.Tensor) and each.source.guard_source.name == "LOCAL"
        if not (isinstance(each.fake, torch.nn.Parameter) or own_dispatch(each.fake))
        if not each.source.name.endswith("._base")
    }


def let_vary(name: str, fake: torch.Tensor, dims: Collection[int]) -> None:
    """Has later traces of this frame take an input as if they had seen other sizes in `dims`."""
    sizes = tuple((typical_size(n) or 0) + (d in dims) for d, n in enumerate(fake.shape))
    other = pgo.FrameStateSizeEntry.make_size(sizes)
    pgo.process_automatic_dynamic(InstructionTranslator.current_tx(), name, other)
