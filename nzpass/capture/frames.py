"""Compiles one frame with capture on, and again without if torch needs to know a size."""

from __future__ import annotations

import dataclasses
import re
from typing import Any

from nzpass._torch import dynamo
from nzpass._torch.inductor import InvalidCxxCompiler
from nzpass.capture.tracer import Tracer
from nzpass.config import Options
from nzpass.errors import CompilerError, Error
from nzpass.report import Blocker, Location, Report, Site


class FrameCompiler:
    def __init__(self, frame: dynamo.Frame, options: Options, report: Report) -> None:
        self.frame, self.options, self.report = frame, options, report

    def compile(self) -> Any:
        sites, decisions = len(self.report.sites), len(self.report.decisions)
        tracer = Tracer(self._fall_back, self.frame.fullgraph)
        try:
            return self._attempt(tracer)
        except Exception as error:
            # While Dynamo traces, such a need breaks the graph. Later it would be an error.
            need = next(filter(dynamo.needs_a_size, dynamo.causes(error)), None)
            final = self.frame.fullgraph or tracer.sharded or isinstance(error, Error)
            if need is None or final or dynamo.gave_up(error):
                raise
        del self.report.sites[sites:], self.report.decisions[decisions:]
        detail = str(need).partition("\n")[0].partition(" (unhinted")[0]
        reason = f"torch cannot compile the code after it without its size ({detail})"
        return self._attempt(Tracer(self._fall_back, self.frame.fullgraph, reason))

    def _attempt(self, tracer: Tracer) -> Any:
        """Compiles the frame, and frees our errors of Dynamo's wrappers."""
        try:
            with (
                dynamo.graph_breaks(self._record_break),
                dynamo.tracing(tracer.trace, not tracer.refusing),
            ):
                return self.frame.compile()
        except Exception as error:
            for cause in dynamo.causes(tracer.refusal or error):
                if cause is tracer.refusal or isinstance(cause, Error):
                    raise cause.with_traceback(None) from None
                if isinstance(cause, InvalidCxxCompiler):
                    raise CompilerError(
                        "nzpass builds its CPU kernels with a C++ compiler, and found none.",
                        fix="Install g++ (`apt install g++`, `dnf install gcc-c++`; on macOS, "
                        "`xcode-select --install`), or set CXX to the path of g++ or clang++.",
                    ) from None
            if dynamo.gave_up(error) and not self.frame.fullgraph:
                reason = (
                    "Dynamo runs the whole function in eager, since it cannot resume after a break"
                )
                for site in tracer.captured:
                    self._fall_back(dataclasses.replace(site, reason=reason))
            raise

    def _fall_back(self, site: Site) -> None:
        self.options.permit(site)
        if site not in self.report.sites:
            self.report.sites.append(site)

    def _record_break(self, where: Location, message: str) -> None:
        explanation = re.search(r"Explanation: (.*)", message)
        hint = re.search(r"Hint: (.*)", message)
        blocker = Blocker(
            where.file,
            where.line,
            explanation[1] if explanation else message.strip().partition("\n")[0],
            hint[1] if hint else "Keep Python's control flow independent of the data here.",
        )
        if blocker not in self.report.blockers:
            self.report.blockers.append(blocker)
