"""The passes over ATen FX graphs, in the order in which they run.

Each edits a Graph or GraphModule in place and returns a Report of what it did and declined.
The graph's nodes need their fake values in `meta["val"]`, as export and `make_fx` leave them.
"""

from __future__ import annotations

from collections.abc import Callable

from torch import fx

from nzpass.passes import detection, facts, gathers, predicates, sharing, spelling
from nzpass.passes.context import Context
from nzpass.report import Report

__all__ = [
    "NAMES",
    "detect",
    "fuse_gathers",
    "fuse_predicates",
    "share_scans",
    "size_facts",
    "spell",
]


class Pass:
    def __init__(self, run: Callable[[fx.Graph, Context], None]) -> None:
        self._run, self.__name__ = run, run.__name__

    def __call__(self, graph: fx.Graph | fx.GraphModule, context: Context | None = None) -> Report:
        if isinstance(graph, fx.GraphModule):
            report = self(graph.graph, context)
            graph.recompile()
            return report
        if context is None:
            context = Context()
            if self is not detect:
                detect(graph, context)
        context.current_pass = self.__name__
        self._run(graph, context)
        return context.report


detect = Pass(detection.detect)
spell = Pass(spelling.spell)
share_scans = Pass(sharing.share_scans)
fuse_gathers = Pass(gathers.fuse_gathers)
size_facts = Pass(facts.size_facts)
fuse_predicates = Pass(predicates.fuse_predicates)

NAMES = ("detect", "spell", "share_scans", "fuse_gathers", "size_facts", "fuse_predicates")
