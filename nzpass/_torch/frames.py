"""Takes over the frames that Dynamo compiles for one backend. Compiled calls pay nothing."""

import contextlib
import functools
import inspect
import types
from collections.abc import Callable, Iterator
from dataclasses import dataclass
from typing import Any

import torch
from torch._dynamo import config, convert_frame, eval_frame, exc, utils
from torch._dynamo.symbolic_convert import InstructionTranslator
from torch._dynamo.types import FrameAction, FrameExecStrategy

from nzpass._torch import patches
from nzpass.report import Location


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

    def convert(run: Callable[[], Any], converter: Any, frame: Any) -> Any:
        backend, kwargs = _backend_of(converter)
        if not isinstance(backend, backend_type):
            return run()
        with config.patch(_STATIC if frame.f_code in _static_code else {}):
            return compile_frame(Frame(backend, kwargs, converter._one_graph, frame.f_code, run))

    def wrap(callback: Any, fn: Any) -> None:
        if isinstance(_backend_of(callback)[0], backend_type):
            _try_again(fn.forward if isinstance(fn, torch.nn.Module) else fn)

    with convert_frame.compile_lock:
        for entry in (patches.compiling_a_frame(convert), patches.wrapping_a_function(wrap)):
            setattr(*next(entry.changes()))


def _backend_of(callback: Any) -> tuple[object, dict[str, Any]]:
    wrapper = eval_frame.innermost_backend(callback)
    if splitter := getattr(getattr(wrapper, "__self__", None), "backend_compile_fn", None):
        wrapper = eval_frame.innermost_backend(splitter)  # under DDP
    return getattr(wrapper, "compiler_fn", wrapper), getattr(wrapper, "kwargs", {})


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


def capturing(on: bool) -> contextlib.AbstractContextManager[None]:
    """Whether Dynamo traces through sizes and numbers that depend on the data."""
    return config.patch(capture_dynamic_output_shape_ops=on, capture_scalar_outputs=on)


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


def extra_compile(function: Any, **arguments: Any) -> Any:
    """`torch.compile`, for a compile that leaves the recompile limit to others."""
    if "isolate_recompiles" in inspect.signature(torch.compile).parameters:
        return torch.compile(function, **{"isolate_recompiles": True, **arguments})
    unlimited = config.patch(recompile_limit=config.accumulated_recompile_limit)
    return unlimited(torch.compile(function, **arguments))
