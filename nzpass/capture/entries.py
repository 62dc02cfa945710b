"""Gives a function a caller of nzpass's, since Dynamo traces rewritten code only of callees."""

import dataclasses
import functools
import types
from typing import Any

import torch

from nzpass._torch import bytecode, calls, frames
from nzpass.capture.branches.retracing import Rewrites
from nzpass.capture.loops import driver
from nzpass.capture.loops.rounds import Collected, Unfinished


@dataclasses.dataclass
class Entry:
    code: types.CodeType  # of the function
    rewrites: Rewrites
    is_users: bool  # whether the user has compiled that function itself
    integers: list[str]  # Dynamo's names of those of its variables that are expected to change


_TENSOR = torch.empty(0, device="cpu")  # Dynamo skips a frame that has none
of_callers = bytecode.CodeMap()  # for the code of each caller, its entry
called = bytecode.CodeMap()  # the copies that they call, which Python runs if the graph breaks


def _enter(unused: Any, function: Any, *arguments: Any) -> Any:
    return function(*arguments)


def replacement(frame: frames.Frame, rewrites: Rewrites) -> types.CodeType:
    """The code to run in place of a frame."""
    own = rewrites.loops.top = rewrites.loops.outermost = driver.positional_copy(frame.code)
    changing = rewrites.loops.counts_in(own.co_filename).union(driver.varying.get(own, ()))
    places = {n: f"L['arguments'][{p}]" for p, n in enumerate(own.co_varnames[: own.co_argcount])}
    cells = enumerate(own.co_freevars)
    places |= {n: f"L['function'].__closure__[{p}].cell_contents" for p, n in cells}
    integers = [s for n, s in places.items() if n in changing and type(frame.values.get(n)) is int]
    of_callers[code := _enter.__code__.replace()] = Entry(own, rewrites, frame.is_entry, integers)
    called[own], enter = True, types.FunctionType(code, frame.globals)
    if frame.fullgraph:
        enter = torch.compile(enter, backend=frame.backend, fullgraph=True, **frame.backend_kwargs)  # type: ignore[assignment]
    return bytecode.calling(frame.code, own, functools.partial(_finishing, enter))


def _finishing(enter: Any, *arguments: Any) -> Any:
    result = enter(_TENSOR, *arguments)
    return calls.undisturbed(_finished, result) if type(result) is Unfinished else result


def _finished(unfinished: Unfinished) -> Any:
    for target, items in unfinished.lists:
        target += _elements(items)
    return unfinished.result


def _elements(items: Collected) -> Any:
    """As in eager, each has memory of its own."""
    if items.data is None or items.are_numbers:
        return () if items.data is None else items.data.tolist()
    if items.sizes is None:
        return torch.unbind_copy(items.data)
    sizes = items.sizes.flatten().tolist()
    return sizes and torch.ops.aten.split_with_sizes_copy(items.data, sizes, items.sizes.dim() - 1)


bytecode.never_compiled(_finishing.__code__)
