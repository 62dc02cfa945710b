"""The passes over FX graphs, in the order in which they run.

Each edits a Graph or GraphModule in place and returns a Report of what it did and declined.
The first three take Dynamo's graph, and do nothing unless it has DTensors. The others take an ATen
graph with fake values in `meta["val"]`, as export and `make_fx` leave them.
"""

from __future__ import annotations

from collections.abc import Callable

import torch
from torch import fx

from nzpass.passes import detection, facts, gathers, predicates, removal, saving, sharing, spelling
from nzpass.passes.context import Context
from nzpass.passes.sharded import insertion, planning, propagation
from nzpass.report import Report

__all__ = [
    "NAMES",
    "detect",
    "fuse_gathers",
    "fuse_predicates",
    "insert_redistributes",
    "plan_redistributes",
    "propagate_layouts",
    "remove_counts",
    "save_selections",
    "share_scans",
    "size_facts",
    "spell",
]


class Pass:
    """Run on its own, a pass first runs `needs`, which analyse the graph for it."""

    def __init__(self, run: Callable[[fx.Graph, Context], None], *needs: Pass) -> None:
        self._run, self._needs, self.__name__ = run, needs, run.__name__

    def __call__(self, graph: fx.Graph | fx.GraphModule, context: Context | None = None) -> Report:
        if isinstance(graph, fx.GraphModule):
            report = self(graph.graph, context)
            graph.recompile()
            return report
        if context is None:
            context = Context()
            for analysis in self._needs:
                analysis(graph, context)
        context.current_pass = self.__name__
        self._run(graph, context)
        if not context.compiling:
            _make_casts_differentiable(graph)
        return context.report


def _make_casts_differentiable(graph: fx.Graph) -> None:
    """The passes write Inductor's cast, for which autograd has no formula."""
    for node in list(graph.nodes):
        if node.target is torch.ops.prims.convert_element_type.default:
            node.target, node.kwargs = torch.ops.aten._to_copy.default, {"dtype": node.args[1]}
            node.args = node.args[:1]


propagate_layouts = Pass(propagation.propagate_layouts)
plan_redistributes = Pass(planning.plan_redistributes, propagate_layouts)
insert_redistributes = Pass(insertion.insert_redistributes, propagate_layouts, plan_redistributes)
detect = Pass(detection.detect)
spell = Pass(spelling.spell, detect)
share_scans = Pass(sharing.share_scans)
fuse_gathers = Pass(gathers.fuse_gathers)
remove_counts = Pass(removal.remove_counts)
size_facts = Pass(facts.size_facts)
save_selections = Pass(saving.save_selections)
fuse_predicates = Pass(predicates.fuse_predicates)

ON_DYNAMO_GRAPH = ("propagate_layouts", "plan_redistributes", "insert_redistributes")
ON_ATEN_GRAPH = (
    "detect",
    "spell",
    "share_scans",
    "fuse_gathers",
    "remove_counts",
    "size_facts",
    "save_selections",
    "fuse_predicates",
)
NAMES = (*ON_DYNAMO_GRAPH, *ON_ATEN_GRAPH)
