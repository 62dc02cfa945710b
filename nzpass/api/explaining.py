"""nzpass.explain."""

from __future__ import annotations

from collections.abc import Callable, Mapping
from typing import Any

import torch

from nzpass import pipeline
from nzpass._torch import dynamo, inductor
from nzpass.backend import Backend
from nzpass.report import Report


def explain(
    model: Callable[..., Any], *, options: Mapping[str, Any] | None = None, **compile_args: Any
) -> Callable[..., Report]:
    """Returns a function that compiles and runs `model` once, and reports what nzpass did."""
    _, settings = pipeline.parse_options(options, compile_args.pop("mode", None))

    def run(*args: Any, **kwargs: Any) -> Report:
        report, code = Report(), list[str]()
        merged = {**settings, **(options or {})}
        with dynamo.extra_compile() as isolated, inductor.generated_code(code.append):
            arguments = {**isolated, **compile_args}
            torch.compile(model, backend=Backend(report), options=merged, **arguments)(
                *args, **kwargs
            )
        report.code = "\n\n".join(code)
        return report

    return run
