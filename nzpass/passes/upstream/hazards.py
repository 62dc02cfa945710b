"""The writes and the changes in place that forbid to run a call later, or to share a selection."""

from torch import fx

from nzpass._torch import dynamo
from nzpass._torch.nodes import may_mutate
from nzpass.graph.notes import inner_nodes, notes, storages_of, written_by
from nzpass.passes.upstream.uses import name_of


def writes(node: fx.Node) -> set[int | None]:
    """The storages that a node may write to. A stored program's nodes have no notes."""
    unknown = any(notes(each).unknown for each in inner_nodes(node))
    unnoted = notes(node).autocast is None and may_mutate(node)
    return storages_of(*node.all_input_nodes) if unknown or unnoted else written_by(node)


class Hazards:
    def __init__(self, graph: fx.Graph) -> None:
        inputs = graph.find_nodes(op="placeholder")
        # At a later call, an input that is written to may overlap any other.
        every = storages_of(*inputs)
        others = storages_of(*(node for node in inputs if not dynamo.is_parameter(node)))
        found = ((node, writes(node)) for node in graph.nodes)
        self._writes = {node: own | others if own & every else own for node, own in found if own}
        self._restated = storages_of(
            *(source for node in graph.nodes if _restates(node) for source in node.all_input_nodes)
        )

    def writers(self, *nodes: fx.Node) -> list[fx.Node]:
        """The calls that may write to the tensors of some nodes, in their order."""
        storages = storages_of(*nodes)
        return [writer for writer, written in self._writes.items() if written & storages]

    def is_restated(self, call: fx.Node) -> bool:
        """Whether one of its tensors changes its shape, memory or history in place.

        A node's fake value then shows the tensor as it is at the end of the graph.
        """
        return bool(self._restated & storages_of(call, *call.all_input_nodes))


def _restates(node: fx.Node) -> bool:
    changes_history = node.op.startswith("call") and name_of(node) in ("detach_", "requires_grad_")
    return notes(node).reshapes or changes_history
