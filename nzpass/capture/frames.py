"""Compiles one frame with capture on. If torch then needs to know a size, it tries again with a
break after each selection, and at last without capture."""

from __future__ import annotations

import dataclasses
import functools
import logging
import types
from typing import Any

import torch

from nzpass._torch import bytecode, dtensors, dynamo
from nzpass._torch.inductor import InvalidCxxCompiler
from nzpass.capture import hints, loops
from nzpass.capture.tracer import Tracer
from nzpass.config import Options
from nzpass.errors import CompilerError, Error, UnsupportedError
from nzpass.report import Blocker, Location, Report, Site

log = logging.getLogger("nzpass")


class FrameCompiler:
    def __init__(self, frame: dynamo.Frame, options: Options, report: Report) -> None:
        self.frame, self.options, self.report = frame, options, report
        self.breaks: list[Blocker] = []
        self.rest_is_eager = False  # whether Dynamo compiled only the start of the frame

    def compile(self) -> Any:
        sites, decisions = len(self.report.sites), len(self.report.decisions)
        new_tracer = functools.partial(Tracer, self._fall_back, self.frame.fullgraph)
        tracer = new_tracer()
        while True:
            try:
                return self._attempt(tracer)
            except Exception as error:
                # While Dynamo traces, such a need breaks the graph. Later it would be an error.
                need = next(filter(dynamo.needs_a_size, dynamo.causes(error)), None)
                final = self.frame.fullgraph or tracer.sharded or tracer.refusing
                if need is None or final or isinstance(error, Error) or dynamo.gave_up(error):
                    raise
            del self.report.sites[sites:], self.report.decisions[decisions:]
            detail = str(need).partition("\n")[0].partition(" (unhinted")[0]
            reason = f"torch cannot compile the code after it without its size ({detail})"
            tracer = new_tracer(refusing=reason) if tracer.breaking else new_tracer(breaking=reason)

    def _attempt(self, tracer: Tracer) -> Any:
        """Compiles the frame, and frees our errors of Dynamo's wrappers."""
        try:
            with (
                dynamo.graph_breaks(self._record_break),
                dtensors.counts_unsharded(),
                dynamo.tracing(tracer.trace, not tracer.refusing),
            ):
                result = self.frame.compile()
        except Exception as error:
            for cause in dynamo.causes(tracer.refusal or error):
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
            if dynamo.gave_up(error) and not self.frame.fullgraph:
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

    def _record_break(self, where: Location, message: str) -> None:
        self.rest_is_eager |= message == "step_unsupported"
        blocker = hints.blocker(where, message)
        self.breaks.append(blocker)
        if blocker not in self.report.blockers:
            log.info("%s:%d: %s", where.file, where.line, blocker)
            self.report.blockers.append(blocker)
