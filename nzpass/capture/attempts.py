"""Compiles one frame with capture on. Where that fails, it leaves more to eager and tries again:
first the call at fault, then all that follows a selection, and at last every site."""

import dataclasses
import logging
import types
import warnings
from typing import Any

import torch

from nzpass._torch import autograd, bytecode, dynamo, failures, frames, patches
from nzpass._torch.inductor import InvalidCxxCompiler
from nzpass.capture import hints, loops
from nzpass.capture.eager_calls import NEEDS_COUNT
from nzpass.capture.plans import Plan, Retry
from nzpass.capture.tracer import Tracer
from nzpass.config import Options
from nzpass.errors import CompilerError, Error, UnsupportedError
from nzpass.report import Blocker, Decision, Location, Report, Site

log = logging.getLogger("nzpass")


class FrameCompiler:
    def __init__(self, frame: frames.Frame, options: Options, report: Report) -> None:
        self.frame, self.options, self.report = frame, options, report
        self.breaks: list[Blocker] = []
        self.trail: list[str] = []
        self.rest_is_eager = False  # whether Dynamo compiled only the start of the frame

    def compile(self) -> Any:
        records: tuple[list[Any], ...] = (
            self.report.sites,
            self.report.decisions,
            self.report.blockers,
            self.report.sketches,
        )
        lengths, plan = list(map(len, records)), Plan()
        if autograd.in_forward_mode() and not self.frame.fullgraph:
            plan = Plan(refusing="a compiled graph does not carry the tangents of forward mode")
        while True:
            tracer = Tracer(plan, self.frame.fullgraph, self.options, self._fall_back, self._note)
            try:
                return self._attempt(tracer)
            except Exception as error:
                if (weaker := self._after(error, tracer)) is None:
                    raise
            plan, self.breaks, self.rest_is_eager = weaker, [], False
            for entries, length in zip(records, lengths, strict=True):
                del entries[length:]

    def _after(self, error: Exception, tracer: Tracer) -> Plan | None:
        """The next plan, if a size that stock torch.compile would not have traced is to blame."""
        causes, plan = list(failures.causes(error)), tracer.plan
        if retry := next((cause for cause in causes if isinstance(cause, Retry)), None):
            return retry.plan
        if not (tracer.sized and failures.is_crash(error)) or error is tracer.refusal:
            return None
        need = next(filter(failures.needs_a_size, causes), None)
        detail = str(need or causes[-1]).strip().partition("\n")[0].partition(" (unhinted")[0]
        log.debug("compiling %s again", self.frame.code.co_name, exc_info=error)
        for place in (*failures.suspects(error, self.trail), *self.trail):
            if place in tracer.eager_calls.candidates:
                reason = NEEDS_COUNT if need else f"it fails to compile with a count ({detail})"
                return dataclasses.replace(plan, opaque={**plan.opaque, place: reason})
        if self.frame.fullgraph or tracer.sharded or plan.refusing:
            return None
        reason = f"torch cannot compile the code after it without its size ({detail})"
        return Plan(refusing=reason) if plan.breaking else Plan(breaking=reason)

    def _attempt(self, tracer: Tracer) -> Any:
        """Compiles the frame, and frees our errors of Dynamo's wrappers."""
        try:
            with (
                frames.graph_breaks(self._record_break),
                frames.capturing(not tracer.plan.refusing),
                warnings.catch_warnings(),
                patches.applied(
                    *patches.TRACING,
                    patches.calls(lambda *parts: tracer.trace(dynamo.Call(*parts))),
                    patches.asserts(tracer.at_assert),
                    patches.whole_functions(tracer.plan.whole),
                    patches.derivatives(self.trail),
                    patches.late_asserts(tracer.eager_calls.review),
                ),
            ):
                warnings.filterwarnings("ignore", "Error detected in")  # before a second try
                result = self.frame.compile()
        except Exception as error:
            for cause in failures.causes(tracer.refusal or error):
                if self.options.sync_free and isinstance(cause, UnsupportedError) and self.breaks:
                    because = f"The graph breaks here: {self.breaks[0].reason}. {cause}"
                    raise UnsupportedError(
                        f"{self.breaks[0].quote().lstrip()}\n\n{because}"
                    ) from None
                if cause is tracer.refusal or isinstance(cause, Error):
                    raise cause.with_traceback(None) from None
                if isinstance(cause, InvalidCxxCompiler):
                    raise CompilerError(
                        "nzpass builds its CPU kernels with a C++ compiler, and found none.",
                        fix="Install g++ (`apt install g++`, `dnf install gcc-c++`; on macOS, "
                        "`xcode-select --install`), or set CXX to the path of g++ or clang++.",
                    ) from None
            if failures.gave_up(error) and not self.frame.fullgraph:
                if self._loops_over_data(tracer):
                    return bytecode.always(self._with_compiled_sites(self.frame.code))
                reason = (
                    "Dynamo runs the whole function in eager, since it cannot resume after a break"
                )
                for site in tracer.captured:
                    self._fall_back(dataclasses.replace(site, reason=reason))
            raise
        if result.guarded_code and self.rest_is_eager and self._loops_over_data(tracer):
            result.guarded_code.code = self._with_compiled_sites(result.guarded_code.code)
        return result

    def _loops_over_data(self, tracer: Tracer) -> bool:
        return bool(tracer.captured) and not tracer.sharded and loops.has_loop(self.frame.code)

    def _with_compiled_sites(self, code: types.CodeType) -> types.CodeType:
        def compile(f: Any) -> Any:
            return torch.compile(f, backend=self.frame.backend, **self.frame.backend_kwargs)

        least = 0 if self.options.strict or self.options.sync_free else loops.LEAST_ELEMENTS
        return loops.with_compiled_sites(code, compile, self._fall_back, least)

    def _fall_back(self, site: Site) -> None:
        self.options.permit(site)
        if site not in self.report.sites:
            log.info("%s:%d: %s", site.file, site.line, site)
            self.report.sites.append(site)

    def _note(self, name: str, reason: str) -> None:
        where, text = dynamo.current_location(), f"{name} runs in eager inside the graph: {reason}"
        decision = Decision(where.file, where.line, "capture", True, text)
        if decision not in self.report.decisions:
            log.info("%s:%d: %s", where.file, where.line, decision)
            self.report.decisions.append(decision)

    def _record_break(self, where: Location, message: str) -> None:
        self.rest_is_eager |= message == "step_unsupported"
        blocker = hints.blocker(where, message)
        self.breaks.append(blocker)
        if blocker not in self.report.blockers:
            log.info("%s:%d: %s", where.file, where.line, blocker)
            self.report.blockers.append(blocker)
