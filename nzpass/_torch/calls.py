"""Shorter ways into compiled code, for the calls that need nothing more. Guards are all checked."""

import contextlib
import functools
import inspect
from collections.abc import Callable
from typing import Any

import torch
from torch._dynamo import config, eval_frame, utils
from torch._guards import TracingContext
from torch._inductor.output_code import CompiledFxGraph
from torch.autograd import profiler
from torch.fx._symbolic_trace import is_fx_symbolic_tracing

from nzpass._torch import bytecode, reliances
from nzpass._torch.bytecode import set_frame_compiler

# So many calls of a graph take AOTAutograd's way, on which it checks custom ops, stores what was
# tuned, and marks the dynamic sizes of its results for the frames that compile next.
_FIRST_CALLS = 8

_transforms = torch._C._functorch.get_dynamic_layer_stack_depth
_leave_transforms = torch._C._functorch.pop_dynamic_layer_stack_and_undo_to_depth


def light_entry(context: Any, stock: Any) -> Any:
    """Stands for `stock`, which torch.compile has made of a function.

    That sets up, at every call, what only a compile needs. This does so when a frame compiles.
    """
    special = context.error_on_graph_break is not None or context.export or config.compiled_autograd
    if special or getattr(context, "_isolate_recompiles_id", -1) >= 0:
        return stock
    if not inspect.isfunction(stock):  # a module's wrapper comes here with its forward
        return stock
    function, stance = stock._torchdynamo_orig_callable, None  # type: ignore[attr-defined]

    def compile_frame(*frame: Any) -> Any:
        if TracingContext.try_get() or is_fx_symbolic_tracing() or torch._C._is_tracing():
            return bytecode.this_time_in_python()
        with contextlib.ExitStack() as scope:
            for enter in context.enter_exit_hooks:
                scope.callback(enter())
            return context.callback(*frame)

    compile_frame._torchdynamo_orig_backend = context.callback  # type: ignore[attr-defined]

    @functools.wraps(stock)
    def entry(*args: Any, **kwargs: Any) -> Any:
        nonlocal stance
        depth, outer = _transforms(), set_frame_compiler(compile_frame)  # type: ignore[arg-type]
        if outer is not None or eval_frame._stance is not stance:
            set_frame_compiler(outer)
            if outer is None and eval_frame._stance == eval_frame.DynamoStance():
                stance = eval_frame._stance
            try:
                return stock(*args, **kwargs)
            except BaseException:
                stance = None  # torch's own errors are for a function that has never run
                raise
        try:
            return function(*args, **kwargs)
        except BaseException:
            _leave_transforms(depth)
            raise
        finally:
            set_frame_compiler(None)

    entry._torchdynamo_wrapper_id = id(entry)  # type: ignore[attr-defined]
    bytecode.never_compiled(entry.__code__)  # type: ignore[attr-defined]
    return entry


def light_wrapper(stock: Any, compiled: Any, metadata: Any, plain: bool) -> Any:
    """Stands for `stock`, AOTAutograd's wrapper of `compiled`, if that has nothing to restore.

    It is `plain` if it has no backward, and does not run under autocast.
    """
    graph = getattr(compiled, "compiled_fn", compiled)
    restores = (
        metadata.num_mutated_inp_runtime_indices
        or metadata.num_outputs_aliased
        or metadata.num_intermediate_bases
        or metadata.grad_enabled_mutation is not None
    )
    if restores or not plain or not isinstance(graph, CompiledFxGraph):
        return stock
    tracked = any(each.requires_grad for each in metadata.input_info)
    written, left = metadata.mutated_graph_handled_indices_seen_by_autograd, _FIRST_CALLS

    @functools.wraps(stock)
    def call(args: list[Any]) -> Any:
        nonlocal left
        if left or profiler._is_profiler_enabled or (tracked and torch.is_grad_enabled()):
            left = max(left - 1, 0)
            return stock(args)
        if written:
            torch._C._increment_version([args[place] for place in written])
        return graph.current_callable(args)  # type: ignore[misc]

    return call


def undisturbed(function: Callable[..., Any], /, *args: Any) -> Any:
    """Calls a function, of which Dynamo compiles nothing."""
    outer = set_frame_compiler(None)
    try:
        return function(*args)
    finally:
        set_frame_compiler(outer)


bytecode.never_compiled(undisturbed.__code__)


def _size(tensor: torch.Tensor, dim: int) -> int:
    return tensor.size(dim)


# Dynamo's code reads each dynamic size with a function of this module, through two wrappers.
_SIZE = "nzpass_call_size"
setattr(utils, _SIZE, _size)
bytecode.never_compiled(_size.__code__, callees=False)


def shorten(compiled: Any, globals: dict[str, Any], wrap: Callable[[Any], Any]) -> None:
    """Has a compiled frame call `wrap(graph)`, which has to keep Dynamo out of the graph itself."""
    code = compiled.guarded_code.code
    for name in code.co_names:
        if name.startswith(reliances.COMPILED_GRAPH):
            globals[name] = wrap(eval_frame.innermost_fn(globals[name]))
    own = utils.orig_code_map[code].co_names  # the program may use that name for something else
    if reliances.READ_SIZE in code.co_names and reliances.READ_SIZE not in own:
        names = tuple(_SIZE if name == reliances.READ_SIZE else name for name in code.co_names)
        bytecode.replace_code(compiled, code.replace(co_names=names))
