"""nzpass.explain."""

import statistics
import time
from collections.abc import Callable, Iterable, Mapping, Sequence
from typing import Any

import torch

from nzpass import pipeline
from nzpass._torch import frames, profiles
from nzpass.backend import Backend
from nzpass.errors import OptionError
from nzpass.report import Report, Timing

_LEAST_PASSES, _MOST_PASSES, _SECONDS = 3, 101, 1.0


def explain(
    model: Callable[..., Any], *, options: Mapping[str, Any] | None = None, **compile_args: Any
) -> "Explanation":
    """Returns a function that compiles and runs `model` once, and reports what nzpass did.

    Its method `time` does so for a stream of inputs, and also reports where the time goes.
    """
    _, settings = pipeline.parse_options(options, compile_args.pop("mode", None))
    return Explanation(model, {**settings, **(options or {})}, compile_args)


class Explanation:
    def __init__(self, model: Any, options: dict[str, Any], arguments: dict[str, Any]) -> None:
        self._model, self._options, self._arguments = model, options, arguments

    def _compiled(self, report: Report) -> Any:
        return frames.extra_compile(
            self._model, backend=Backend(report), options=dict(self._options), **self._arguments
        )

    def __call__(self, /, *args: Any, **kwargs: Any) -> Report:
        self._compiled(report := Report())(*args, **kwargs)
        return report

    def time(
        self, inputs: Iterable[Sequence[Any]], then: Callable[[Any], object] | None = None
    ) -> Report:
        """Each of `inputs` has the arguments of one call. `then` gets each result, and is timed."""
        stream, report = list(inputs), Report()
        if not stream or not all(isinstance(each, (tuple, list)) for each in stream):
            raise OptionError("time takes a tuple of arguments for each call, as in [(x,), (y,)].")

        def run(function: Any) -> float:
            start = time.perf_counter()
            for arguments in stream:
                result = function(*arguments)
                if then:
                    then(result)
            if torch.cuda.is_initialized():
                torch.cuda.synchronize()
            return time.perf_counter() - start

        compiled = self._compiled(report)
        first, passes = run(compiled), list[tuple[float, float]]()
        run(compiled)  # what has compiled for the later inputs may now take the first ones too
        while len(passes) < (_LEAST_PASSES if sum(map(sum, passes)) > _SECONDS else _MOST_PASSES):
            passes.append((run(compiled), run(self._model)))
        seconds, eager = map(statistics.median, zip(*passes, strict=True))

        profiles.profiled(lambda: run(compiled))  # a program may take another way when profiled
        kinds, ops, calls = profiles.profiled(lambda: run(compiled))
        for each in report.compiles:
            each.calls = calls[each.region]
        total = sum(kinds.values())
        shares = {kind: spent / total for kind, spent in kinds.items()}
        slowest = {op: spent / total for op, spent in ops.most_common(4)}
        report.timing = Timing(seconds, eager, first, shares, slowest, report.compiles)
        return report
