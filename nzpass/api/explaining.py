"""nzpass.explain."""

from collections.abc import Callable, Mapping
from typing import Any

from nzpass import pipeline
from nzpass._torch import frames
from nzpass.backend import Backend
from nzpass.report import Report


def explain(
    model: Callable[..., Any], *, options: Mapping[str, Any] | None = None, **compile_args: Any
) -> Callable[..., Report]:
    """Returns a function that compiles and runs `model` once, and reports what nzpass did."""
    _, settings = pipeline.parse_options(options, compile_args.pop("mode", None))

    def run(*args: Any, **kwargs: Any) -> Report:
        report, merged = Report(), {**settings, **(options or {})}
        compiled = frames.extra_compile(
            model, backend=Backend(report), options=merged, **compile_args
        )
        compiled(*args, **kwargs)
        return report

    return run
