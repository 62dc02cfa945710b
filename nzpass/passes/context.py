"""What the passes of one graph share: the options, the sites and the report."""

from dataclasses import dataclass, field
from typing import Any

from torch import fx

from nzpass._torch.nodes import in_backward, location
from nzpass.config import Options
from nzpass.report import Decision, Report, Site


@dataclass
class Context:
    options: Options = field(default_factory=Options)
    report: Report = field(default_factory=Report)
    # Each site under its ATen node, and once it is spelled, under its scans.
    sites: dict[fx.Node, Site] = field(default_factory=dict)
    # Each operation on DTensors, under its node in Dynamo's graph, and how it is to be done.
    plans: dict[fx.Node, Any] = field(default_factory=dict)
    region: Any = None  # what stays ragged in that graph
    current_pass: str = ""
    # Whether Inductor lowers the graph next. If not, autograd may yet differentiate it.
    compiling: bool = False
    # Whether it is a part of a loop that Python runs, which may have no site of its own.
    in_loop: bool = False
    # Under each scan, the later sites that use it too.
    sharers: dict[fx.Node, list[Site]] = field(default_factory=dict)
    # Under each count that could not be removed, the node that needs it and why.
    kept: dict[fx.Node, tuple[fx.Node, str]] = field(default_factory=dict)

    def sites_of(self, scan: fx.Node) -> list[Site]:
        return [*filter(None, [self.sites.get(scan)]), *self.sharers.get(scan, ())]

    def applied(self, node: fx.Node, reason: str) -> None:
        self._decide(node, True, reason)

    def declined(self, node: fx.Node, reason: str) -> None:
        self._decide(node, False, reason)

    def _decide(self, node: fx.Node, applied: bool, reason: str) -> None:
        # The backward repeats the forward's decisions on the same lines.
        if not in_backward(node):
            where = location(node)
            decision = Decision(where.file, where.line, self.current_pass, applied, reason)
            self.report.decisions.append(decision)
