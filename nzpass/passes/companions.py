"""Spell the sorts, scatters and suppressions of a graph that has a site, as their files say.

    x[mask].sort().values[:k]  ->  _order(x[mask], from rank 0, k)

A graph with nothing that depends on the data stays as stock Inductor would compile it. This runs
after the counts have been removed, whose rules know ATen's operations.
"""

from torch import fx

from nzpass import ops
from nzpass._torch.fakes import tree_leaves
from nzpass._torch.nodes import in_backward, location
from nzpass._torch.symbols import bound_symbols
from nzpass.graph.builder import erase_unused
from nzpass.graph.sizes import value
from nzpass.kernels.choice import back_end_for
from nzpass.passes.context import Context
from nzpass.report import Site
from nzpass.sites import registry
from nzpass.sites.declaration import Spelling


def spell_companions(graph: fx.Graph, context: Context) -> None:
    if not (context.replaces_eager or context.sites or any(map(bound_symbols, graph.nodes))):
        return
    for node, op in [(node, op) for node in graph.nodes if (op := registry.companion_of(node))]:
        if not back_end_for(context.options, tree_leaves(value(node))[0].device).lowers(ops.ORDER):
            continue
        build, inputs, where = Spelling(node), node.all_input_nodes, location(node)
        if isinstance(spelled := op.spell(build), str):
            context.declined(node, spelled)
            continue
        if not in_backward(node):
            context.report.sites.append(
                Site(where.file, where.line, op.name, "lowered", spelled.how)
            )
        if spelled.result:
            build.replace(spelled.result)
        erase_unused({*inputs, *tree_leaves(spelled.result)}.intersection(graph.nodes))
