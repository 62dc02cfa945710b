"""Spell each site with the primitives. The modules beside this one say how.

A count is read from a selection, and takes over the symbol that the site defined, so the rest of
the graph stays as it was traced.
"""

from __future__ import annotations

from collections.abc import Callable
from typing import Any

import torch
from torch import fx

from nzpass._torch.graphs import expression, is_data_dependent, may_mutate, tree_leaves
from nzpass.analysis import sites
from nzpass.analysis.sizes import value
from nzpass.builder import Builder, erase_unused
from nzpass.kernels.choice import require_kernels
from nzpass.passes.context import Context
from nzpass.passes.spelling import counting, reads, sets, writes
from nzpass.passes.spelling.spelled import Spelled

aten = torch.ops.aten

_SPELLERS: dict[Any, Callable[[Builder], Spelled]] = {
    **dict.fromkeys((*sites.NONZERO, *sites.NONZERO_TUPLE), reads.nonzero),
    sites.NONZERO_STATIC: reads.nonzero_static,
    **dict.fromkeys(sites.COUNT_NONZERO, reads.count_nonzero),
    sites.MASKED_SELECT: reads.masked_select,
    sites.INDEX: reads.index,
    **dict.fromkeys(sites.SCATTERS, writes.masked_scatter),
    sites.MASKED_SCATTER_BACKWARD: writes.masked_scatter_backward,
    **dict.fromkeys(sites.ISIN, sets.isin),
    **dict.fromkeys(sites.UNIQUE, sets.unique),
    **dict.fromkeys((sites.REPEAT_NUMBERS, sites.REPEAT_ROWS), counting.repeat_interleave),
    sites.BINCOUNT: counting.bincount,
}


def spell(graph: fx.Graph, context: Context) -> None:
    nodes = [node for node in graph.nodes if node in context.sites and sites.is_site(node)]
    nodes = [node for node in nodes if sites.obstacle(node) is None]
    counts = writes.known_counts(graph, nodes)
    for node in nodes:
        site, build = context.sites[node], Builder(node)
        if node.target in sites.PUTS and (reason := writes.unmatched(node, counts[node])):
            site.reason = reason
            continue
        require_kernels(context.options.kernels, tree_leaves(value(node))[0].device, site)
        if node.target in sites.PUTS:
            spelled = writes.index_put(build, counts[node])
        else:
            spelled = _SPELLERS[node.target](build)
        result = spelled.result
        if may_mutate(node):
            result = build.call(aten.copy_.default, node.args[0], result)
        build.replace(result)
        context.sites[spelled.first] = context.sites.pop(node)
        site.action, site.reason = spelled.action, spelled.how
        if not isinstance(result, fx.Node):
            erase_unused(result[1:])
    _use_counts(graph)


def _use_counts(graph: fx.Graph) -> None:
    """Takes each data-dependent size from its first definition, not from a tensor that has it.

    Otherwise a tensor that is only measured would still have to be built.
    """
    first: dict[object, fx.Node] = {}
    for node in list(graph.nodes):
        if is_data_dependent(value(node)):
            earlier = first.setdefault(expression(value(node)), node)
            if earlier is not node and node.target is aten.sym_size.int:
                Builder(node).replace(earlier)
