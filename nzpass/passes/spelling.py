"""Spell each site with the primitives, as its file in `sites` says.

A count is read from a selection, and takes over the symbol that the site defined, so the rest of
the graph stays as it was traced.
"""

from collections import defaultdict
from collections.abc import Hashable
from typing import Any

import torch
from torch import fx

from nzpass import ops
from nzpass._torch.fakes import tree_leaves
from nzpass._torch.nodes import may_mutate
from nzpass._torch.symbols import expression, is_data_dependent
from nzpass.graph.builder import Builder, erase_unused
from nzpass.graph.sizes import value
from nzpass.graph.values import Values
from nzpass.kernels.choice import back_end_for
from nzpass.passes.context import Context
from nzpass.sites import registry
from nzpass.sites.declaration import Spelling

aten = torch.ops.aten


def spell(graph: fx.Graph, context: Context) -> None:
    values, found = Values(graph), []
    counts: dict[Hashable, list[Any]] = defaultdict(list)
    for node in graph.nodes:
        if node in context.sites and (op := registry.of_node(node)) and not registry.obstacle(node):
            found.append((op, build := Spelling(node)))
            if selected := op.selects(node):
                known = counts[values.mask(selected[0], node)]
                build.counts = list(known)
                known += [selected[1]] * (selected[1] is not None)

    for op, build in found:
        node, site = build.origin, context.sites[build.origin]
        device = tree_leaves(value(node))[0].device
        back_end_for(context.options, device).require(device, site)
        may_order = context.compiling and not context.options.sync_free
        build.orders = may_order and back_end_for(context.options, device).lowers(ops.GROUP)
        if isinstance(spelled := op.spell(build), str):
            site.reason = spelled
            continue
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
