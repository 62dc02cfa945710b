"""nzpass.export."""

from collections.abc import Mapping
from typing import Any

import torch
from torch.export import ExportedProgram

from nzpass import pipeline
from nzpass._torch import dynamo, patches
from nzpass._torch.fakes import storage_of
from nzpass._torch.symbols import symbols_of
from nzpass.api.rewriting import rewrite
from nzpass.capture.control.aliases import require_unnoticed_copies
from nzpass.capture.control.rewrites import Rewrites
from nzpass.capture.reruns import WRITES
from nzpass.errors import UnsupportedError


def export(
    model: torch.nn.Module,
    args: tuple[Any, ...],
    kwargs: Mapping[str, Any] | None = None,
    *,
    options: Mapping[str, Any] | None = None,
    **export_args: Any,
) -> ExportedProgram:
    """`rewrite(torch.export.export(..., strict=True))`, which also takes an `if` on the data."""
    pipeline.parse_options(options)
    rewrites = Rewrites()
    while True:
        watch = _Watch()
        traced = (
            patches.rewritten_functions(rewrites),
            patches.calls(watch),
            patches.resuming_at_counts,
            patches.finished_graphs(require_unnoticed_copies),
        )
        try:
            with patches.applied(*traced):
                program = torch.export.export(model, args, kwargs, strict=True, **export_args)
        except Exception as error:
            if not rewrites.add(error):
                rewrites.explain(error)
                raise
            continue
        if not watch.refusal:
            return rewrite(program, options=options)
        if not rewrites.turn_on("own_sizes"):
            raise watch.refusal


class _Watch:
    """Sees each call that Dynamo traces, and notes one that an exported `cond` would get wrong."""

    def __init__(self) -> None:
        self.refusal: UnsupportedError | None = None

    def __call__(self, *parts: Any) -> Any:
        call, before = dynamo.Call(*parts), dynamo.conditions()
        result, outer = call.run(), dynamo.sizes_outside_branch()
        call.node.meta[WRITES] = list(map(storage_of, call.written))
        if any(symbols_of(condition) & outer for condition in dynamo.conditions() - before):
            self.refusal = UnsupportedError(
                f"Export would require of both arms of an `if` what {call.name} needs of a count.",
                dynamo.current_location(),
                "Select inside the arm, or keep the selection in a local variable.",
            )
        return result
