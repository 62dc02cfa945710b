"""Refuses a program that would notice that `choose` copies what an arm passes through."""

import operator

import networkx
import torch
from torch import fx

from nzpass._torch.fakes import storage_of, tree_leaves
from nzpass._torch.nodes import location
from nzpass.capture.control import choices
from nzpass.capture.reruns import WRITES
from nzpass.errors import UnsupportedError


def _storage(node: object) -> int | None:
    return storage_of(getattr(node, "meta", {}).get("example_value"))


def require_unnoticed_copies(module: fx.GraphModule) -> networkx.Graph:
    """Returns which storages may be one in eager."""
    same, stale = networkx.Graph(), dict[int | None, fx.Node]()
    inputs = set(map(_storage, module.graph.find_nodes(op="placeholder")))
    for node in module.graph.nodes:
        if node.target is torch.ops.higher_order.cond and choices.__file__ in node.meta.get(
            "stack_trace", ""
        ):
            for name in node.args[1:3]:
                arm = getattr(module, name.target)
                same.update(require_unnoticed_copies(arm))
                copies = tree_leaves(arm.graph.output_node().args)
                for item in (user for user in node.users if user.target is operator.getitem):
                    if _storage(item) and (copy := copies[item.args[1]]).target == "clone":
                        same.add_edge(_storage(item), _storage(copy.args[0]))
        for written in filter(same.has_node, node.meta.get(WRITES, ())):
            stale |= dict.fromkeys(
                networkx.node_connected_component(same, written) - {written}, node
            )
        # The write's own operands are read before it.
        read = {*map(_storage, node.all_input_nodes), *inputs}
        if writes := [
            stale[s] for s in read if s in stale and (s in inputs or stale[s] is not node)
        ]:
            raise UnsupportedError(
                "This line writes to a tensor that shares its memory with another after only one "
                "arm of an `if` on the data.",
                location(writes[0]),
                "Assign a new tensor, as in `x = x + y`, or compile without fullgraph=True.",
            )
    return same
