"""What the public names do on a torch newer than the tested ones: nothing that stock would not.

This module patches nothing, and calls only torch's public functions.
"""

import copy
import dataclasses
import warnings
from collections.abc import Callable, Mapping, Sequence
from typing import Any

import torch
import torch._inductor
from torch import fx

from nzpass._torch import SWITCH, TESTED
from nzpass.config import Options
from nzpass.errors import UnsupportedError
from nzpass.report import Decision, Report

_REASON = f"{TESTED}, and this is torch {torch.__version__}"
_FIX = f"Install a newer nzpass, or set {SWITCH}=1 to try this one."

warnings.warn(
    f"{_REASON}. It therefore changes nothing, and compiles with stock Inductor. {_FIX}",
    stacklevel=1,
)


def parse_options(
    options: Mapping[str, Any] | None, mode: str | None = None
) -> tuple[Options, dict[str, Any]]:
    """Drops nzpass's options, but for those that promise what stock Inductor does not do."""
    given = {str(key).replace("-", "_"): value for key, value in (options or {}).items()}
    own = {field.name: given.pop(field.name, None) for field in dataclasses.fields(Options)}
    for name in ("strict", "sync_free"):
        if own[name]:
            raise UnsupportedError(f'{_REASON}, so it cannot honour "{name}".', fix=_FIX)
    given.pop("guard_filter_fn", None)
    return Options(), {**torch._inductor.list_mode_options(mode or "default"), **given}


class Backend:
    """Hands each graph to Inductor. With a report, it counts them there."""

    __name__ = "nzpass"

    def __init__(self, report: Report | None = None) -> None:
        self.report = report or Report()

    def __call__(
        self,
        module: fx.GraphModule,
        inputs: Sequence[Any],
        mode: str | None = None,
        options: Mapping[str, Any] | None = None,
    ) -> Any:
        self.report.graphs += 1
        return torch._inductor.compile(module, list(inputs), parse_options(options, mode)[1])


def explain(
    model: Callable[..., Any], *, options: Mapping[str, Any] | None = None, **compile_args: Any
) -> Callable[..., Report]:
    _, settings = parse_options(options, compile_args.pop("mode", None))

    def run(*args: Any, **kwargs: Any) -> Report:
        report = Report(decisions=[Decision(__file__, 1, "capture", False, _REASON)])
        backend = Backend(report)
        torch.compile(model, backend=backend, options=settings, **compile_args)(*args, **kwargs)
        return report

    def time(*args: Any, **kwargs: Any) -> Report:
        raise UnsupportedError(f"{_REASON}, so it has nothing to time.", fix=_FIX)

    run.time = time  # type: ignore[attr-defined]
    return run


def rewrite(program: Any, *, options: Mapping[str, Any] | None = None) -> Any:
    parse_options(options)
    if isinstance(program, fx.GraphModule):
        return fx.GraphModule(program, copy.deepcopy(program.graph))
    return copy.copy(program)


def export(*args: Any, options: Mapping[str, Any] | None = None, **export_args: Any) -> Any:
    parse_options(options)
    return torch.export.export(*args, strict=True, **export_args)


def empty_cache() -> None:
    """Stock Inductor keeps no memory between calls."""
