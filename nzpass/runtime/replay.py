"""When a compiled graph fails, Python runs its frame again from the start, in eager.

Dynamo calls the graph before it does anything else that the frame does. So the second run gives
eager's own error, after the effects that come before it, and the frame's handlers see it. That
needs the graph to have left no trace: see `capture.recovery`.
"""

import functools
import logging
import random
import threading
import traceback
import types
from collections.abc import Mapping, Sequence
from dataclasses import dataclass
from typing import Any, NoReturn

import torch

from nzpass import crashes
from nzpass._torch import autograd, bytecode, calls
from nzpass._torch.nodes import innermost
from nzpass.ops.checks import DEVICE_ASSERT, MOST
from nzpass.report import Location
from nzpass.runtime.eager import ERRORS

log = logging.getLogger("nzpass")
_failure = threading.local()  # a graph's error, and the state of `random` before its frame


@dataclass
class Rollback:
    """Undoes a failed call's writes: those to the inputs at `saved`, and the versions of all."""

    written: list[int]
    saved: list[int]

    def state(self, args: Sequence[Any]) -> Any:
        copies = self.saved and [args[place].detach().clone() for place in self.saved]
        versions = self.written and autograd.versions([args[place] for place in self.written])
        return copies, versions, torch.is_grad_enabled()

    def restart(self, args: Sequence[Any], state: Any, error: Exception) -> NoReturn:
        if str(MOST) in str(error):
            raise error  # eager's sum of such repeats wraps round, and it writes past its result
        copies, versions, tracking = state
        autograd.set_grad_enabled(tracking)
        for place, copy in zip(self.saved, copies, strict=True):
            args[place].data.copy_(copy)
        autograd.set_versions([args[place] for place in self.written], versions)
        _failure.error = error
        raise bytecode.Restart from None


def explain(error: Exception, asserts: Mapping[str, Location]) -> None:
    """Raises a clearer error where there is no replay. Inductor's own says only "u0 >= 4"."""
    if "index out of bounds" in str(error):
        raise IndexError(str(error)) from None
    for where in (where for text, where in asserts.items() if f" {error} " in text):
        cause = f"This program needs {error} to hold, of a size that depends on the data."
        raise RuntimeError(f"{cause}\n\n{where.quote()}") from None


@dataclass
class Replay:
    """Runs a frame whose graph has failed.

    Unless the frame has a handler or its graph speculates, a failure that eager does not share is
    a fault in nzpass.
    """

    code: types.CodeType
    handles: bool
    speculates: bool
    draws: bool  # from Python's `random`, which Dynamo does before it calls the graph
    strict: bool  # whether such a fault is an error

    def install(self, compiled: Any) -> None:
        # Unlike a method, a partial can be among a code object's constants.
        again = functools.partial(calls.undisturbed, self._in_python)
        before = functools.partial(calls.undisturbed, _note_random_state) if self.draws else None
        bytecode.restartable(compiled, self.code, before, again)

    def _in_python(self, function: Any, *arguments: Any) -> Any:
        error = vars(_failure).pop("error")
        if DEVICE_ASSERT in str(error) and not self.speculates:
            raise error
        log.debug("running %s again in eager", self.code.co_name, exc_info=error)
        traceback.clear_frames(error.__traceback__)  # which hold the graph's buffers
        if self.draws:
            random.setstate(_failure.state)
        try:
            result = function(*arguments)
        except ERRORS as own:
            if not self.handles:
                _add_line(own, error)
            raise
        if not (self.handles or self.speculates or isinstance(error, torch.OutOfMemoryError)):
            if self.strict:
                raise error
            crashes.warn(error, Location(self.code.co_filename, self.code.co_firstlineno))
        return result


def _note_random_state() -> None:
    _failure.state = random.getstate()


def _add_line(own: Exception, error: Exception) -> None:
    if len(own.args) < 2 and all(isinstance(each, str) for each in own.args):
        frames = traceback.extract_tb(own.__traceback__)
        quote = innermost([Location(f.filename, f.lineno or 0) for f in frames]).quote()
        # The kernels' own checks also say what they have counted.
        found = [str(error)] * ('File "' in str(error))
        own.args = ("\n\n".join([*own.args, *[quote] * (quote not in str(error)), *found]),)
