"""What the passes of one graph share: the options, the sites and the report."""

from collections.abc import Collection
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
    ragged: Any = None  # what stays ragged in that graph
    current_pass: str = ""
    # Whether Inductor lowers the graph next. If not, autograd may yet differentiate it.
    compiling: bool = False
    # Whether stock torch.compile would have left it to eager, although it may have no site.
    replaces_eager: bool = False
    sharded: bool = False  # whether it had a site on DTensors
    must_flatten: bool = False  # whether a loop would otherwise be unrolled, or refused
    may_give_up: bool = False  # whether a flattened loop may later be compiled round by round
    saving: float = 0  # the nanoseconds that moving its selections saves, if half are selected
    # For the wrapper of Dynamo's graph: see `runtime.wrapper`.
    hidden_results: int = 0
    members: list[Any] = field(default_factory=list)  # see `runtime.flattened`
    restore: Any = None
    # Around the partitioner: the number of the forward's own results, the inputs' names and the
    # results' places that the backward may not read, and then the backward's inputs.
    result_count: int = 0
    exposed: tuple[Collection[str], Collection[int]] = ((), ())
    saved: Collection[fx.Node] = ()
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
