"""Takes over the frames that Dynamo compiles for one backend."""

import contextlib
import functools
import inspect
import logging
import types
from collections import ChainMap
from collections.abc import Callable, Iterable, Mapping
from dataclasses import dataclass
from typing import Any, NamedTuple

import torch
from torch._dynamo import config, convert_frame, eval_frame, exc, utils
from torch._dynamo.symbolic_convert import InstructionTranslator
from torch._dynamo.types import FrameAction, FrameExecStrategy

from nzpass._torch import bytecode, calls, patches, reliances
from nzpass.report import Location


@dataclass
class Frame:
    """A frame that Dynamo is about to compile."""

    backend: Any
    backend_kwargs: dict[str, Any]
    fullgraph: bool
    code: types.CodeType
    values: Mapping[str, Any]  # of its variables and globals
    globals: dict[str, Any]
    compile: Callable[[], Any]

    @property
    def is_entry(self) -> bool:
        """Whether it is a function that the user has compiled, and not one of its callees."""
        return self.code in _entries


@functools.cache
def intercept(backend_type: type, compile_frame: Callable[[Frame], Any]) -> None:
    """From now on, frames whose backend is a `backend_type` go through `compile_frame`."""

    def convert(run: Callable[[], Any], converter: Any, frame: Any) -> Any:
        backend, kwargs = _backend_of(converter)
        if not isinstance(backend, backend_type):
            return run() if converter._one_graph else _as_another_backend(run, frame.f_code)
        values = ChainMap(frame.f_locals, frame.f_globals)
        with config.patch(_SETTINGS | (_UNLIMITED if frame.f_code in _unlimited_code else {})):
            code, whole = frame.f_code, converter._one_graph
            return compile_frame(Frame(backend, kwargs, whole, code, values, frame.f_globals, run))

    def wrap(context: Any, fn: Any, wrapped: Any) -> Any:
        if not isinstance(_backend_of(context.callback)[0], backend_type):
            return wrapped
        owner = getattr(fn, "__self__", fn)
        own = owner.forward if isinstance(owner, torch.nn.Module) else fn
        _try_again(own)
        for each in (own, getattr(wrapped, "_torchdynamo_orig_callable", None)):
            if code := getattr(each, "__code__", None):
                _entries.add(code)
        return calls.light_entry(context, wrapped)

    with convert_frame.compile_lock:
        for entry in (patches.compiling_a_frame(convert), patches.wrapping_a_function(wrap)):
            setattr(*next(entry.changes()))


def _backend_of(callback: Any) -> tuple[object, dict[str, Any]]:
    wrapper = eval_frame.innermost_backend(callback)
    if splitter := getattr(getattr(wrapper, "__self__", None), "backend_compile_fn", None):
        wrapper = eval_frame.innermost_backend(splitter)  # under DDP
    return getattr(wrapper, "compiler_fn", wrapper), getattr(wrapper, "kwargs", {})


_entries, _unlimited_code = convert_frame.Tracker(), convert_frame.Tracker()
_SETTINGS: dict[str, Any] = {
    "record_runtime_overhead": False,  # a mark for the profiler, which costs time in every call
    "skip_nnmodule_hook_guards": False,  # or a hook that is added after the first call never runs
}
_UNLIMITED = {"recompile_limit": config.accumulated_recompile_limit}


def keep_compiling() -> None:
    """Has the frame that is being traced compile anew as often as it takes."""
    _unlimited_code.add(InstructionTranslator.current_tx().output.root_tx.f_code)


_tried_again = convert_frame.Tracker()


def _try_again(function: Any) -> None:
    """Dynamo skips, for every backend, what one has given up on before nzpass was loaded."""
    seen = (reference() for reference in convert_frame.input_codes.seen)
    for code in filter(None, seen):
        is_own = code is getattr(function, "__code__", None)
        if is_own or (code not in _tried_again and bytecode.has_loop(code)):
            default = FrameAction.DEFAULT
            eval_frame.set_code_exec_strategy(code, FrameExecStrategy(default, default))
        _tried_again.add(code)


def _as_another_backend(run: Callable[[], Any], code: types.CodeType) -> Any:
    """Where that gives up on a loop, Python runs the function for that backend alone."""
    try:
        return run()
    except (exc.Unsupported, exc.UserError) as error:
        if reliances.BREAK_IN_LOOP not in str(error) or utils._get_error_on_graph_break():
            raise
        return bytecode.always(bytecode.copied(code))


def as_variables(sources: Iterable[str]) -> contextlib.AbstractContextManager[None]:
    """Has Dynamo compile for any value of these integers at once, and not after a second value."""
    sources = [torch.compiler.config.dynamic_sources, *sources]
    return torch.compiler.config.patch(dynamic_sources=",".join(filter(None, sources)))  # type: ignore[attr-defined]


def capturing(on: bool, numpy: bool) -> contextlib.AbstractContextManager[None]:
    """Whether Dynamo traces through sizes and numbers that depend on the data, and NumPy.

    A logger's cached methods log a message once. From torch 2.14 they do so after the graph, and
    do not break it.
    """
    once = {each for each in vars(logging.Logger).values() if hasattr(each, "cache_info")}
    return config.patch(
        reorderable_logging_functions=config.reorderable_logging_functions | once,
        capture_dynamic_output_shape_ops=on,
        capture_scalar_outputs=on,
        trace_numpy=numpy and config.trace_numpy,
    )


class Break(NamedTuple):
    stack: list[Location]  # the innermost last
    message: str

    @classmethod
    def of(cls, stack: Any, message: str) -> "list[Break]":
        lines = [Location(each.filename, each.lineno or 0) for each in stack or ()]
        return [cls(lines, message)] if lines else []


def breaks_from_now() -> Callable[[], list[Break]]:
    """Gives a function that lists the graph breaks since this call."""
    first = len(utils.graph_break_reasons)
    return lambda: [
        each for r in utils.graph_break_reasons[first:] for each in Break.of(r.user_stack, r.reason)
    ]


def break_of(error: BaseException) -> list[Break]:
    """Where Dynamo has given up on a frame, if it says."""
    return Break.of(getattr(error, "real_stack", None), str(error))


def region_of(compiled: Any) -> str:
    """The name under which torch's profiler shows the calls of a compiled frame."""
    return getattr(compiled.guarded_code, "trace_annotation", "")


def extra_compile(function: Any, **arguments: Any) -> Any:
    """`torch.compile`, for a compile that leaves the recompile limit to others."""
    if "isolate_recompiles" in inspect.signature(torch.compile).parameters:
        return torch.compile(function, **{"isolate_recompiles": True, **arguments})
    unlimited = config.patch(recompile_limit=config.accumulated_recompile_limit)
    return unlimited(torch.compile(function, **arguments))
