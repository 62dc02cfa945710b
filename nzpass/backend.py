"""The backend that `torch.compile(backend="nzpass")` loads."""

from __future__ import annotations

from collections.abc import Mapping, Sequence
from typing import Any

from torch import fx

from nzpass import opaque, pipeline, sizeless, subscripts
from nzpass._torch import autograd, dynamo, inductor
from nzpass.capture import needs, reruns
from nzpass.capture.frames import FrameCompiler
from nzpass.report import Report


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
        autograd.guard_forward_mode()
        if autograd.in_forward_mode():
            return module.forward  # a compiled graph would lose the tangents
        traced = [*subscripts.ALL, *sizeless.ALL, opaque.eager_call, needs.asserted, needs.checked]
        inductor.mark_cacheable(settings, traced, pipeline.source_key())
        explaining, checking = needs.explaining(module), reruns.checking(module)
        compiled = pipeline.compile_graph(module, inputs, own, settings, self.report)
        if self.report:
            self.report.graphs += 1
        return explaining(checking(compiled))

    def reset(self) -> None:
        inductor.reset()


def _compile_frame(frame: dynamo.Frame) -> Any:
    assert isinstance(frame.backend, Backend)
    options, _ = pipeline.parse_options(frame.backend_kwargs.get("options"))
    return FrameCompiler(frame, options, frame.backend.report or Report()).compile()


dynamo.intercept(Backend, _compile_frame)
nzpass = Backend()
