"""Adds to the results each value that nothing uses, if eager may raise in computing it."""

from torch import Tensor, fx

from nzpass.graph.notes import dependencies, fake_of, notes, storages_of
from nzpass.passes.context import Context


def keep_unused_checks(graph: fx.Graph, context: Context) -> None:
    order, used, output = dependencies(graph), set[fx.Node](), graph.output_node()
    given = storages_of(*graph.find_nodes(op="placeholder"))
    for node in reversed(graph.nodes):
        read, writes = node is output or not used.isdisjoint(order[node]), notes(node).writes
        targets = [each for each in node.all_input_nodes if storages_of(each) & writes - given]
        value = next(iter(targets), None) if writes else node
        if not read and notes(node).checks and value and isinstance(fake_of(value), Tensor):
            with graph.inserting_before(output):
                kept = graph.call_method("detach", (value,))
            kept.meta["example_value"] = fake_of(value).detach()
            output.args = ((*output.args[0], kept),)  # type: ignore[misc]
            context.hidden_results += 1
        elif not (read or writes):
            continue
        used.add(node)
