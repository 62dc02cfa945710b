"""Refuses a program that would notice that `choose` copies what an arm passes through."""

import operator
from typing import Any

import networkx
import torch
from torch import fx

from nzpass._torch.fakes import storage_of, tree_leaves
from nzpass._torch.nodes import innermost, stack_of
from nzpass.capture.branches import cond
from nzpass.errors import UnsupportedError
from nzpass.graph.notes import notes


def _storage(node: object) -> int | None:
    return storage_of(getattr(node, "meta", {}).get("example_value"))


def _is_ours(node: fx.Node, target: object) -> bool:
    return node.target == target and cond.__file__ in node.meta.get("stack_trace", "")


def _refusal(cause: str, node: fx.Node) -> UnsupportedError:
    lines = [line for line in stack_of(node) if line.file != cond.__file__]
    fix = "Assign a new tensor, as in `x = x + y`, or compile without fullgraph=True."
    return UnsupportedError(cause, innermost(lines), fix)


def _passed_through(module: fx.GraphModule, choice: Any) -> networkx.Graph:
    same = networkx.Graph()
    for name in choice.args[1:3]:
        arm = getattr(module, name.target)
        same.update(require_unnoticed_copies(arm))
        copies: Any = tree_leaves(arm.graph.output_node().args)
        for item in (user for user in choice.users if user.target is operator.getitem):
            if _storage(item) and (copy := copies[item.args[1]]).target is torch.where:
                same.add_edge(_storage(item), _storage(copy.args[1].args[0]))  # see cond._copy
    return same


def require_unnoticed_copies(module: fx.GraphModule) -> networkx.Graph:
    """Returns which storages may be one in eager."""
    same, stale = networkx.Graph(), dict[int | None, fx.Node]()
    inputs = set(map(_storage, module.graph.find_nodes(op="placeholder")))
    in_arms = set[
        int | None
    ]()  # what the arms of the last cond have read, or written under one name
    for node in module.graph.nodes:
        if _is_ours(node, torch.ops.higher_order.cond):
            same.update(_passed_through(module, node))
            in_arms = set(map(_storage, node.args[3]))
        for written in filter(same.has_node, notes(node).writes):
            stale |= dict.fromkeys(
                networkx.node_connected_component(same, written) - {written}, node
            )
        # The write's own operands are read before it.
        read = {*map(_storage, node.all_input_nodes), *inputs}
        if writes := [
            stale[s] for s in read if s in stale and (s in inputs or stale[s] is not node)
        ]:
            cause = (
                "This line writes to a tensor that is another one after only one arm of an `if`."
            )
            raise _refusal(cause, writes[0])
        # `choose` writes back what an arm has written to its copy.
        if _is_ours(node, "copy_") and stack_of(node)[-1].file == cond.__file__:
            target, source = map(_storage, node.args)
            if target in in_arms:
                cause = (
                    "An arm of this `if` writes to a tensor that it also uses under another name."
                )
                raise _refusal(cause, node)
            in_arms.add(target)
            same.add_edge(target, source)
    return same
