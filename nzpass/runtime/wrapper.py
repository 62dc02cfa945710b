"""The one wrapper of a compiled graph. Each stage of a compile sets the fields that it needs."""

import functools
from collections.abc import Callable, Mapping, Sequence
from typing import Any

from nzpass._torch import bytecode
from nzpass._torch.bytecode import set_frame_compiler
from nzpass.report import Location
from nzpass.runtime import replay
from nzpass.runtime.accounts import totals
from nzpass.runtime.double_backward import DoubleBackward
from nzpass.runtime.eager import ERRORS

# Inductor raises NameError for a count that it has misplaced. An error becomes a SystemError if it
# leaves autograd's C++ while a warning is waiting there.
_FAILURES = (*ERRORS, NameError, SystemError)


class GraphCall:
    """Calls a graph, and keeps Dynamo out of it."""

    def __init__(self, compiled: Callable[..., Any]) -> None:
        functools.update_wrapper(self, compiled)
        self.compiled = self.eager = compiled
        # For a loop's account: 1 if a frame calls this, the time saved, and any backward.
        self.calls, self.saving, self.is_tracked = 0, 0.0, False
        self.rollback: replay.Rollback | None = None  # if the frame is replayed after a failure
        self.asserts: Mapping[str, Location] | None = None  # if it cannot be
        self.overlap: Callable[[Sequence[Any]], bool] | None = None  # whether `eager` has to run
        self.restore: Callable[[Any], Any] | None = None  # makes DTensors of returned shards
        self.double_backward: DoubleBackward | None = None
        self.hidden_results = 0  # the last ones, which only keep their checks alive

    @classmethod
    def of(cls, compiled: Callable[..., Any], **fields: Any) -> "GraphCall":
        call = compiled if isinstance(compiled, cls) else cls(compiled)
        vars(call).update(fields)
        return call

    def __call__(self, *args: Any) -> Any:
        totals[0] += self.calls
        totals[1] += self.saving
        totals[2] += self.is_tracked
        outer, state = set_frame_compiler(None), None
        try:
            state = self.rollback and self.rollback.state(args)
            saved = self.double_backward and self.double_backward.saved(args)
            results = (self.eager if self.overlap and self.overlap(args) else self.compiled)(*args)
            if self.restore:
                results = self.restore(results)
            if self.double_backward:
                self.double_backward.attach(saved, results)  # type: ignore[arg-type]
            return results[: -self.hidden_results] if self.hidden_results else results
        except _FAILURES as error:
            if self.rollback and state:
                self.rollback.restart(args, state, error)
            if self.asserts is not None and isinstance(error, RuntimeError):
                replay.explain(error, self.asserts)
            raise
        finally:
            set_frame_compiler(outer)


bytecode.never_compiled(GraphCall.__call__.__code__)
