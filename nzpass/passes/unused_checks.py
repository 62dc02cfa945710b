"""Adds to the results each value that nothing uses, if eager may raise in computing it."""

from torch import Tensor, fx

from nzpass.graph.notes import dependencies, fake_of, notes
from nzpass.passes.context import Context


def keep_unused_checks(graph: fx.Graph, context: Context) -> None:
    order, used, output = dependencies(graph), set[fx.Node](), graph.output_node()
    for node in reversed(graph.nodes):
        needed = node is output or notes(node).writes or not used.isdisjoint(order[node])
        if not needed and notes(node).checks and isinstance(fake_of(node), Tensor):
            with graph.inserting_before(output):
                kept = graph.call_method("detach", (node,))
            kept.meta["example_value"] = fake_of(node).detach()
            output.args = ((*output.args[0], kept),)  # type: ignore[misc]
            context.hidden_results += 1
        elif not needed:
            continue
        used.add(node)
