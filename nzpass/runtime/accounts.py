"""Adds up what a loop's compiled calls save. A loop that they do not speed up runs as written.

Where the sum leaves a doubt, the loop has a trial: its rounds take turns, with Dynamo and without.
"""

import threading
import time
from collections.abc import Callable
from dataclasses import dataclass, field
from typing import Any

import torch
from torch import Tensor

from nzpass._torch import autograd, bytecode
from nzpass._torch.bytecode import set_frame_compiler
from nzpass._torch.calls import undisturbed

_EVIDENCE = 32  # calls of graphs, or rounds of either kind in a trial
_RECHECKS = {16**power for power in range(1, 9)}  # a later run may take a branch with more work
_LONG_CALL = 200e3  # nanoseconds, beside which the cost of a call is not felt
_CLEAR = 0.8  # a ratio of times at which a trial may end early

# The calls of graphs, the nanoseconds that they have saved, and the calls that have a backward.
totals = [0, 0.0, 0]
compiles = [0]  # a time in which this number has changed says nothing
_trial = threading.Lock()  # a loop in a loop would switch Dynamo on in the other's eager rounds


def may_time() -> bool:
    """Whether a choice may differ from one run of a program to the next."""
    return not torch.are_deterministic_algorithms_enabled()


@dataclass
class _Findings:
    """What is known of one loop, for inputs of one scale. The compiled form is first in a list."""

    calls: int = 0
    saved: float = 0
    spent: float = 0
    rounds: list[int] = field(default_factory=lambda: [0, 0])
    times: list[float] = field(default_factory=lambda: [0, 0])
    doubtful: bool = False
    pays: bool | None = None
    runs_as_written: int = 0


class Run:
    """One run of a loop with its compiled parts."""

    def __init__(self, findings: _Findings, compiler: Any, timed: bool) -> None:
        self.findings, self.compiler, self.timed = findings, compiler, timed
        self.on_trial = findings.doubtful and timed and _trial.acquire(blocking=False)
        self._totals, self._form = totals.copy(), -1
        self._compiles, self._start = compiles[0], time.perf_counter_ns()

    def turn(self) -> Any:
        """Starts a round of a trial. The driver has to install the frame compiler that it gives."""
        found, now = self.findings, time.perf_counter_ns()
        if self._form >= 0 and self._compiles == compiles[0]:
            found.rounds[self._form] += 1
            found.times[self._form] += now - self._start
        if (fewest := min(found.rounds)) >= 4 and found.doubtful:
            ours, eager = (t / n for t, n in zip(found.times, found.rounds, strict=True))
            if fewest >= _EVIDENCE or ours < eager * _CLEAR:
                found.pays, found.doubtful = ours < eager, False
        # This order falls in step with no period in the loop's work.
        self._form = sum(found.rounds).bit_count() % 2 if found.doubtful else int(not found.pays)
        self._compiles, self._start = compiles[0], time.perf_counter_ns()
        return None if self._form else self.compiler

    def stop(self) -> None:
        found = self.findings
        if self.on_trial:
            self.turn()
            _trial.release()
        elif found.pays is None and not found.doubtful:
            # A run also has parts with no graph, which are taken for four calls.
            found.calls += totals[0] - self._totals[0] + 4  # type: ignore[assignment]
            found.saved += totals[1] - self._totals[1]
            found.spent += time.perf_counter_ns() - self._start
            if self._compiles != compiles[0] and found.saved > 0:
                found.calls = found.saved = found.spent = 0
            elif found.calls >= _EVIDENCE:
                short = found.spent < found.calls * _LONG_CALL
                timed = self.timed and self._totals[2] == totals[2]  # it would miss a backward
                found.doubtful = timed and short and 0 < found.saved < found.spent
                found.pays = None if found.doubtful else found.saved > 0


class LoopAccount:
    """A loop `has_rounds` if its driver calls `Run.turn`. `tell` reports that it has lost."""

    def __init__(self, has_rounds: bool, tell: Callable[[], None]) -> None:
        self._tell = tell
        self._has_rounds, self._findings = has_rounds, dict[int, _Findings]()

    def start(self, compiler: Any, *inputs: Any) -> Run | None:
        """Starts a run, unless the loop should run as written. `compiler` is Dynamo's, if on."""
        elements, plain, timed = 0, True, self._has_rounds and may_time()
        for value in inputs:
            for each in value[:4] if type(value) in (list, tuple) else (value,):
                if isinstance(each, Tensor):
                    plain &= type(each) in (Tensor, torch.nn.Parameter) and not each.is_nested
                    elements += each.numel() if plain else 0
                    timed &= each.is_cpu  # a trial does not see what a device has yet to do
        # Eager may not take a subclass, and a checkpoint has to save the same in both its runs.
        if not plain or (compiler and autograd.saving_through_hooks()):
            return Run(_Findings(pays=True), compiler, False)
        if not compiler:
            return None
        found = self._findings.get(scale := elements.bit_length())
        if found and found.pays is False:
            found.runs_as_written += 1
            if found.runs_as_written == 1:
                self._tell()
            if found.runs_as_written not in _RECHECKS:
                return None
        if not found or found.pays is False:
            found = self._findings[scale] = _Findings(
                runs_as_written=found.runs_as_written if found else 0
            )
        return Run(found, compiler, timed)

    def call(self, function: Callable[..., Any], /, *args: Any) -> Any:
        """Runs a function whose loop cannot be outlined, so that only its callees compile."""
        set_frame_compiler(compiler := set_frame_compiler(None))
        if not (run := self.start(compiler, *args)):
            return undisturbed(function, *args)
        try:
            return function(*args)
        finally:
            run.stop()


for _function in (Run.turn, Run.stop, LoopAccount.start):
    bytecode.never_compiled(_function.__code__, callees=False)
bytecode.never_compiled(LoopAccount.call.__code__)
