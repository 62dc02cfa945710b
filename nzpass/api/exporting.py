"""nzpass.export."""

import functools
from collections.abc import Callable, Mapping
from typing import Any

import torch
from torch.export import ExportedProgram

from nzpass import pipeline
from nzpass._torch import dynamo, failures, patches
from nzpass._torch.fakes import tree_leaves
from nzpass._torch.symbols import symbols_of
from nzpass.api.rewriting import rewrite
from nzpass.capture import limits
from nzpass.capture.branches.aliases import require_unnoticed_copies
from nzpass.capture.branches.retracing import Rewrites
from nzpass.capture.calls.tracer import note_effects
from nzpass.capture.loops.candidates import Candidates
from nzpass.capture.loops.watching import BodyWatcher
from nzpass.capture.restrictions import Retry
from nzpass.errors import UnsupportedError
from nzpass.passes.context import Context
from nzpass.sites import nms, registry


def export(
    model: torch.nn.Module,
    args: tuple[Any, ...],
    kwargs: Mapping[str, Any] | None = None,
    *,
    options: Mapping[str, Any] | None = None,
    **export_args: Any,
) -> ExportedProgram:
    """`rewrite(torch.export.export(..., strict=True))`, which also takes branches and loops."""
    own, _ = pipeline.parse_options(options)
    loops = Candidates(not own.sync_free and "flatten_loops" not in own.disable, inlines_all=True)
    rewrites = Rewrites(loops)
    while True:
        watch = _Watch(loops)
        rewrites.forget_codes()
        traced = (
            patches.rewritten_functions(rewrites),
            patches.calls(watch),
            patches.resuming_at_counts,
            patches.small_results,
            patches.right_dtypes,
            patches.finished_graphs(functools.partial(_reviewed, loops)),
        )
        try:
            with patches.applied(*traced):
                program = torch.export.export(model, args, kwargs, strict=True, **export_args)
        except Exception as error:
            retries = any(isinstance(cause, Retry) for cause in failures.causes(error))
            if not (
                retries
                or loops.recovers(error, watch.body)
                or loops.want_for(error)
                or rewrites.add(error)
            ):
                rewrites.explain(error)
                raise
            continue
        finally:
            watch.body.close()
        if not watch.refusal:
            return rewrite(program, options=options)
        if not rewrites.turn_on("own_sizes"):
            raise watch.refusal


def _reviewed(loops: Candidates, module: torch.fx.GraphModule, compile: Callable[[], Any]) -> Any:
    require_unnoticed_copies(module)
    loops.run_pass(module, Context(must_flatten=True))
    return compile()


def _constant(data: Any, dtype: torch.dtype, device: torch.device) -> torch.Tensor:
    """`torch.tensor`, whose data an arm of `cond` could not keep as an attribute."""
    if not isinstance(data, (list, tuple)):
        return torch.full((), data, dtype=dtype, device=device)
    parts = [_constant(each, dtype, device) for each in data]
    return torch.stack(parts) if parts else torch.empty(0, dtype=dtype, device=device)


class _Watch:
    """Sees each call that Dynamo traces, and notes one that an exported `cond` would get wrong."""

    def __init__(self, loops: Candidates) -> None:
        self.refusal: UnsupportedError | None = None
        self.loops, self.body, self._unrolling = loops, BodyWatcher(), limits.Unrolling(False)

    def __call__(self, *parts: Any) -> Any:
        call = dynamo.Call(*parts)
        is_site = registry.of_call(call.spelling, call.args, call.kwargs)
        if (
            is_site
            and not self.body.is_inside
            and self._unrolling.is_long(call)
            and self.loops.has_next()
        ):
            dynamo.break_graph(limits.ROUNDS)
        return self.body.trace(call, lambda: self._trace(call))

    def _trace(self, call: dynamo.Call) -> Any:
        before = dynamo.conditions()
        is_nms = str(call.node.target).removesuffix(".default") == "torchvision.nms"
        result = call.run_as(nms.with_two_survivors) if is_nms else call.run()
        outer = dynamo.sizes_outside_branch()
        makes = call.spelling in ("tensor", "as_tensor", "new_tensor") and dynamo.in_branch()
        data = call.node.args[call.spelling == "new_tensor" :][:1] if makes else ()
        if data and not any(isinstance(each, torch.fx.Node) for each in tree_leaves(data)):
            call.set_arguments(*data, result.dtype, result.device)
            result = call.run_as(_constant)
        note_effects(call)
        if any(symbols_of(condition) & outer for condition in dynamo.conditions() - before):
            self.refusal = UnsupportedError(
                f"Export would require of both arms of an `if` what {call.name} needs of a count.",
                dynamo.current_location(),
                "Select inside the arm, or keep the selection in a local variable.",
            )
        return result
