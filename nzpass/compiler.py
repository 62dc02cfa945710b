"""The backend on a torch that nzpass knows. Importing it installs the two permanent patches."""

import functools
from collections.abc import Callable, Mapping, Sequence
from typing import Any

from torch import fx

from nzpass import pipeline
from nzpass._torch import autograd, frames, inductor, memory
from nzpass._torch.nodes import all_nodes, location
from nzpass._torch.symbols import bound_symbols
from nzpass.capture import numbers, obstacles, opaque, pieces, reruns, results
from nzpass.capture.attempts import FrameCompiler
from nzpass.capture.control import gauges, worth
from nzpass.capture.notes import notes
from nzpass.graph import any_count
from nzpass.report import Decision, Report
from nzpass.sites import registry

_MANY_PIECES = 16  # past this, a piece is compiled only if it repays its call, even with a site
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
            return reruns.in_eager(module)  # a compiled graph would lose the tangents
        traced = [*any_count.ALL, opaque.eager_call, *numbers.SUBSTITUTES]
        traced += [function for op in registry.OPS for function in op.substitutes]
        inductor.mark_cacheable(settings, traced, pipeline.source_key())
        compile = functools.partial(
            pipeline.compile_graph, options=own, settings=settings, report=self.report
        )
        if not (frame := FrameCompiler.current):  # it is called with no frame, and so no notes
            return compile(module, inputs)
        if frame.is_too_small(module):
            return gauges.counted(reruns.in_eager(module), large=False)

        fed = results.results_fed(module.graph)
        several = len(set(fed.values())) > 1
        if reason := frame.tracer.plan.uncompiled or obstacles.obstacle(module, several):
            frame.graph_in_eager(reason)
            pipeline.prepare_for_eager(module, own, self.report or Report(), reason)
            return reruns.in_eager(module)
        frame.is_fragile = several or obstacles.writes_through_aliases(module)
        if several:
            compiled = _in_pieces(frame, pieces.Split(module, fed, own.sync_free), inputs, compile)
        else:
            compiled = compile(module, inputs, in_loop=frame.in_loop)
            compiled = reruns.with_second_derivative(module, frame.in_loop, compiled)
        if self.report:
            self.report.graphs += 1
        compiled = reruns.unless_overlapping(module, compiled)
        return gauges.counted(compiled, large=True) if frame.in_loop else compiled

    def reset(self) -> None:
        inductor.reset()
        memory.empty_cache()


def _in_pieces(
    frame: FrameCompiler, split: pieces.Split, inputs: Sequence[Any], compile: Callable[..., Any]
) -> Any:
    frame.tracer.eager_calls.originals.update(split.originals)
    nodes, where = all_nodes(split.whole), location(split.results[0])
    reason = (
        f"the graph runs as {len(split.pieces)} pieces, so that each result has its own backward"
    )
    frame.decide(Decision(where.file, where.line, "results", True, reason))
    looped = frame.in_loop or any(notes(node).in_loop for node in nodes)
    beside_sites = frame.in_loop or any(notes(node).site or bound_symbols(node) for node in nodes)
    compiled = {}
    for piece in split.pieces:
        module = piece.module
        sites = [location(node) for node in all_nodes(module) if notes(node).site]
        optional = not beside_sites or len(split.pieces) > _MANY_PIECES
        if piece.has_written_aliases():
            frame.sites_in_eager("it writes to a tensor that another result is a view of", sites)
            compiled[piece] = reruns.in_eager(module)
        elif piece.only_takes_views() or (optional and worth.is_too_small(module, frame.options)):
            frame.sites_in_eager(_SMALL_PIECE, sites)
            compiled[piece] = reruns.in_eager(module)
        else:
            run = compile(module, split.examples(piece, inputs), in_loop=beside_sites, piece=True)
            compiled[piece] = reruns.with_second_derivative(module, looped, run)
    return split.joined(compiled)


def _compile_frame(frame: frames.Frame) -> Any:
    assert isinstance(frame.backend, Backend)
    options, _ = pipeline.parse_options(frame.backend_kwargs.get("options"))
    return FrameCompiler(frame, options, frame.backend.report or Report()).compile()


frames.intercept(Backend, _compile_frame)
