"""Groups the nodes of a graph by the results that they pass a gradient from.

A compiled graph is one node to autograd, whose backward takes zeros for a result that has no
gradient, runs once, and passes by the hooks of a result that another is computed from. That is
eager's meaning only if each differentiable node feeds all the results, or none.
"""

import operator
from collections.abc import Collection

from torch import fx

from nzpass.graph.notes import dependencies, fake_of, storages_of, tensors_of, written_by

Results = frozenset[fx.Node]


def _is_tracked(node: fx.Node) -> bool:
    written = written_by(node)
    targets = [n for n in node.all_input_nodes if storages_of(n) & written] if written else []
    return node.op.startswith("call") and any(t.requires_grad for t in tensors_of(node, *targets))


def parent_of(node: fx.Node) -> fx.Node:
    """The call with several results that `node` takes one of, or else `node`."""
    source = node.args[0] if node.target is operator.getitem else None
    is_part = isinstance(source, fx.Node) and isinstance(fake_of(source), (tuple, list))
    return parent_of(source) if is_part else node  # type: ignore[arg-type]


def results_fed(graph: fx.Graph) -> dict[fx.Node, Results]:
    """For each differentiable node that feeds a result. A write to an input is a result too."""
    order, inputs = dependencies(graph), graph.find_nodes(op="placeholder")
    last = {storage: node for node in graph.nodes for storage in written_by(node)}
    # Eager also writes to a parameter under no_grad, where that has no derivative.
    changed = [node for node in inputs if not _is_leaf(node)]
    results = {
        max([node, *(last[storage] for storage in storages_of(node) & last.keys())])
        for node in (*graph.output_node().all_input_nodes, *changed)
        if any(tensor.requires_grad for tensor in tensors_of(node))
    }
    fed: dict[fx.Node, Results] = {}
    for node in filter(_is_tracked, reversed(graph.nodes)):
        later = (fed.get(user, ()) for user in order[node])
        if found := Results(results & {node}).union(*later):
            fed[node] = found
    return {node: fed[parent_of(node)] for node in graph.nodes if parent_of(node) in fed}


def _is_leaf(node: fx.Node) -> bool:
    return any(t.requires_grad and t.is_leaf for t in tensors_of(node))


def in_pieces(
    graph: fx.Graph, fed: dict[fx.Node, Results], shared: Collection[fx.Node]
) -> list[list[fx.Node]]:
    """The calls, as pieces that can run in turn. Those in one piece all feed the same results.

    Any other node goes with its first user, unless it is `shared`: each piece may compute those.
    """
    order = dependencies(graph, hazards=True)
    calls = [node for node in graph.nodes if node.op.startswith("call")]
    piece: dict[fx.Node, int] = {}
    left, count = [node for node in calls if node in fed and node not in shared], 0
    while left:
        # The groups of the nodes that have to run before each, its own included.
        waits: dict[fx.Node, set[Results]] = {}
        for node in (node for node in calls if node not in piece):
            own = {fed[node]} if node in fed and node not in shared else set()
            waits[node] = own.union(*(waits.get(each, ()) for each in order.pred[node]))
        delayed = {fed[node] for node in left if len(waits[node]) > 1}
        group = next((fed[node] for node in left if fed[node] not in delayed), fed[left[0]])
        taken = {node for node in left if waits[node] == {group}}
        for node in reversed(waits):
            if node in taken or not taken.isdisjoint(order[node]):
                taken.add(node)
        piece |= dict.fromkeys(taken, count)
        left, count = [node for node in left if node not in piece], count + 1
    free = set[fx.Node]()  # those that are computed from the graph's inputs alone
    for node in (node for node in calls if node not in piece):
        earlier = [each for each in order.pred[node] if each in piece]
        piece[node] = max((piece[each] for each in earlier), default=0)
        free.update([node] * free.issuperset(earlier))
    for node in (node for node in reversed(calls) if node in free):
        piece[node] = min((piece[each] for each in order[node] if each in piece), default=0)
    piece |= {node: piece[parent_of(node)] for node in calls if parent_of(node) in piece}
    own_calls = [n for n in calls if n not in shared or graph.output_node() in n.users]
    return [[node for node in own_calls if piece[node] == n] for n in range(count)]
