"""Find the data-dependent operations. Each is a fallback until a later pass lowers it."""

from __future__ import annotations

from torch import fx

from nzpass._torch.graphs import in_backward, location
from nzpass.analysis.sites import is_site, obstacle, op_name
from nzpass.passes.context import Context
from nzpass.report import Site


def detect(graph: fx.Graph, context: Context) -> None:
    for node in filter(is_site, graph.nodes):
        where = location(node)
        reason = obstacle(node) or "the spell pass did not run"
        site = context.sites[node] = Site(where.file, where.line, op_name(node), "fallback", reason)
        if not in_backward(node):
            context.report.sites.append(site)
