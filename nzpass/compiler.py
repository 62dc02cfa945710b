"""The backend on a torch that nzpass knows. Importing it installs the two permanent patches."""

import functools
from collections.abc import Callable, Mapping, Sequence
from typing import Any

from torch import fx

from nzpass import pipeline
from nzpass._torch import autograd, frames, inductor
from nzpass._torch.nodes import all_nodes, location
from nzpass.capture import limits, obstacles, pieces, regions, results
from nzpass.capture.calls import consumers, numbers, opaque
from nzpass.capture.frame import FrameCompiler
from nzpass.capture.loops import candidates
from nzpass.capture.profitability import Judge, forget_timings
from nzpass.config import Options
from nzpass.graph import any_count
from nzpass.graph.notes import is_on_data, notes
from nzpass.passes.context import Context
from nzpass.passes.flattening import program
from nzpass.report import Report
from nzpass.runtime import memory
from nzpass.runtime.double_backward import DoubleBackward
from nzpass.runtime.eager import in_eager, overlap_test
from nzpass.runtime.wrapper import GraphCall
from nzpass.sites import registry

_MANY_PIECES = 16  # past this, a piece is compiled only if it repays its call, even with a site
_TOO_SMALL = "it is in a part of a loop that is too small to repay a compiled call"
_SMALL_PIECE = "it is in one of many pieces, and that is too small to repay a compiled call"


class Backend:
    """Compiles Dynamo's graphs. With a report, it records there what it does."""

    __name__ = "nzpass"

    def __init__(self, report: Report | None = None) -> None:
        self.report = report

    def __call__(
        self,
        module: fx.GraphModule,
        inputs: Sequence[Any],
        mode: str | None = None,
        options: Mapping[str, Any] | None = None,
    ) -> Any:
        own, settings = pipeline.parse_options(options, mode)
        inductor.tell_of_resets(self)
        autograd.guard_forward_mode()
        if autograd.in_forward_mode():
            return in_eager(module)  # a compiled graph would lose the tangents
        traced = [
            *any_count.ALL,
            opaque.eager_call,
            consumers.read_index,
            program.run_rounds,
            *numbers.SUBSTITUTES,
        ]
        traced += [function for op in registry.OPS for function in op.substitutes]
        inductor.mark_cacheable(settings, traced, pipeline.source_key())
        compile = functools.partial(
            pipeline.compile_graph, options=own, settings=settings, report=self.report
        )
        if not (frame := FrameCompiler.current):  # it is called with no frame, and so no notes
            return compile(module, inputs)
        saving = _move_selections(frame, module)
        judge = Judge(module, own, inductor.records_graphs(settings))
        eager = functools.partial(_in_eager, frame, module, own)
        # The guards of a part take as long again, and so does the Python around it, under Dynamo.
        frame.saving = saving - 2 * judge.costs.graph
        on_data = any(map(is_on_data, all_nodes(module)))
        if own.regions and not frame.frame.fullgraph and judge.has_only_small_sites():
            frame.reporter.sites_in_eager(f"{regions.REASON}, since it is small", module)
            return in_eager(module)
        optional = frame.in_loop or (frame.is_fragment() and not on_data)
        if optional and not frame.frame.fullgraph and judge.is_too_small(frame.in_loop):
            frame.reporter.sites_in_eager(_TOO_SMALL, module)
            return in_eager(module)

        if optional and not on_data and judge.has_gained_nothing():
            return eager("it has no site, and compiling it for earlier inputs gained nothing")

        fed = results.results_fed(module.graph)
        several = len(set(fed.values())) > 1
        if reason := frame.tracer.restrictions.uncompiled or obstacles.obstacle(module, several):
            return eager(reason)
        frame.is_fragile = several or obstacles.writes_through_aliases(module)
        first = len(frame.report.sites)
        if several:
            compiled = _in_pieces(frame, pieces.Split(module, fed, own.sync_free), inputs, compile)
        else:
            compiled = compile(
                module, inputs, replaces_eager=frame.in_loop or frame.tracer.flattened
            )
        if slowdown := judge.slowdown(compiled, inputs, backward=on_data or frame.in_loop):
            del frame.report.sites[first:]
            return eager(f"its compiled graph took {slowdown:.1f} times as long as eager")
        if not several:
            compiled = GraphCall.of(
                compiled, double_backward=DoubleBackward.of(module, frame.in_loop)
            )
        # Its loop has to stay compiled too, if eager is forbidden or would draw other numbers.
        fixed = not judge.may_decline or any(notes(node).random for node in all_nodes(module))
        frame.saving, frame.is_tracked = frame.saving + (1e12 if fixed else judge.saving), bool(fed)
        frame.report.graphs += 1
        overlap = overlap_test(module)
        return GraphCall.of(compiled, overlap=overlap, eager=overlap and in_eager(module))

    def reset(self) -> None:
        inductor.reset()
        memory.empty_cache()
        limits.forget_frames()
        forget_timings()
        candidates.forget_refusals()


def _move_selections(frame: FrameCompiler, module: fx.GraphModule) -> float:
    """Returns the nanoseconds that this saves."""
    tracer, context = frame.tracer, Context(frame.options, frame.report, compiling=True)
    if reason := tracer.restrictions.unmoved:
        frame.reporter.decide(frame.reporter.start, "move_selections", False, reason)
    elif not (tracer.restrictions.breaking or tracer.restrictions.refusing):
        before, tracer.moved = tracer.moved, True  # also if the pass itself fails
        pipeline.run_passes(module.graph, context, "forward")
        module.recompile()
        tracer.moved = before or bool(context.saving)
    return context.saving


def _in_eager(frame: FrameCompiler, module: fx.GraphModule, options: Options, reason: str) -> Any:
    frame.reporter.graph_in_eager(reason, module)
    pipeline.prepare_for_eager(module, options, frame.report, reason)
    return in_eager(module)


def _in_pieces(
    frame: FrameCompiler, split: pieces.Split, inputs: Sequence[Any], compile: Callable[..., Any]
) -> Any:
    frame.tracer.eager_calls.originals.update(split.originals)
    nodes, where = all_nodes(split.whole), location(split.results[0])
    reason = (
        f"the graph runs as {len(split.pieces)} pieces, so that each result has its own backward"
    )
    frame.reporter.decide(where, "results", True, reason)
    beside_sites = frame.in_loop or any(map(is_on_data, nodes))
    compiled = {}
    for piece in split.pieces:
        module = piece.module
        optional = not beside_sites or len(split.pieces) > _MANY_PIECES
        if piece.has_written_aliases():
            frame.reporter.sites_in_eager(
                "it writes to a tensor that another result is a view of", module
            )
            compiled[piece] = in_eager(module)
        elif piece.only_takes_views() or (
            optional and Judge(module, frame.options).is_too_small(True)
        ):
            frame.reporter.sites_in_eager(_SMALL_PIECE, module)
            compiled[piece] = in_eager(module)
        else:
            run = compile(
                module, split.examples(piece, inputs), replaces_eager=beside_sites, piece=True
            )
            compiled[piece] = GraphCall.of(
                run, double_backward=DoubleBackward.of(module, beside_sites)
            )
    return split.joined(compiled)


def _compile_frame(frame: frames.Frame) -> Any:
    assert isinstance(frame.backend, Backend)
    options, _ = pipeline.parse_options(frame.backend_kwargs.get("options"))
    return FrameCompiler(frame, options, frame.backend.report or Report()).compile()


frames.intercept(Backend, _compile_frame)
