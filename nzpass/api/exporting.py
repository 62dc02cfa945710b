"""nzpass.export."""

from collections.abc import Callable, Mapping
from typing import Any

import torch
from torch.export import ExportedProgram

from nzpass import pipeline
from nzpass._torch import dynamo, patches
from nzpass._torch.fakes import storage_of, tree_leaves
from nzpass._torch.symbols import symbols_of
from nzpass.api.rewriting import rewrite
from nzpass.capture.branches.aliases import require_unnoticed_copies
from nzpass.capture.branches.retracing import Rewrites
from nzpass.errors import UnsupportedError
from nzpass.graph.notes import notes
from nzpass.sites import nms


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
            patches.small_results,
            patches.right_dtypes,
            patches.finished_graphs(_reviewed),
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


def _reviewed(module: torch.fx.GraphModule, compile: Callable[[], Any]) -> Any:
    require_unnoticed_copies(module)
    return compile()


def _constant(data: Any, dtype: torch.dtype, device: torch.device) -> torch.Tensor:
    """`torch.tensor`, whose data an arm of `cond` could not keep as an attribute."""
    if not isinstance(data, (list, tuple)):
        return torch.full((), data, dtype=dtype, device=device)
    parts = [_constant(each, dtype, device) for each in data]
    return torch.stack(parts) if parts else torch.empty(0, dtype=dtype, device=device)


class _Watch:
    """Sees each call that Dynamo traces, and notes one that an exported `cond` would get wrong."""

    def __init__(self) -> None:
        self.refusal: UnsupportedError | None = None

    def __call__(self, *parts: Any) -> Any:
        call, before = dynamo.Call(*parts), dynamo.conditions()
        is_nms = str(call.node.target).removesuffix(".default") == "torchvision.nms"
        result = call.run_as(nms.with_two_survivors) if is_nms else call.run()
        outer = dynamo.sizes_outside_branch()
        makes = call.spelling in ("tensor", "as_tensor", "new_tensor") and dynamo.in_branch()
        data = call.node.args[call.spelling == "new_tensor" :][:1] if makes else ()
        if data and not any(isinstance(each, torch.fx.Node) for each in tree_leaves(data)):
            call.set_arguments(*data, result.dtype, result.device)
            result = call.run_as(_constant)
        notes(call.node).writes = set(map(storage_of, call.written))
        if any(symbols_of(condition) & outer for condition in dynamo.conditions() - before):
            self.refusal = UnsupportedError(
                f"Export would require of both arms of an `if` what {call.name} needs of a count.",
                dynamo.current_location(),
                "Select inside the arm, or keep the selection in a local variable.",
            )
        return result
