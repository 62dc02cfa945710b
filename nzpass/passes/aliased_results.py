"""Keeps a result in memory of its own, where Inductor has simplified `x * 1` or `x + 0` to `x`."""

import itertools
from typing import Any

import torch
from torch import fx

from nzpass._torch.fakes import tree_leaves
from nzpass._torch.nodes import in_backward
from nzpass.graph.builder import Builder
from nzpass.graph.sizes import value
from nzpass.graph.values import is_view
from nzpass.passes.context import Context

_BASES = "nzpass_bases"


def _base(node: fx.Node) -> fx.Node:
    return _base(node.all_input_nodes[0]) if is_view(node) else node


def note_bases(joint: fx.Graph) -> None:
    """Marks each result of the forward that is no input's view with the name of its memory."""
    output, bases = joint.output_node(), {}
    for place, node in enumerate(tree_leaves(output.args)):
        is_result = isinstance(value(node), torch.Tensor) and not in_backward(node)
        if is_result and _base(node).op != "placeholder":
            bases[place] = _base(node).name
    output.meta[_BASES] = bases


def copy_aliased_results(joint: fx.Graph, context: Context) -> None:
    output, owners = joint.output_node(), dict[fx.Node, str]()
    bases, places = output.meta.get(_BASES, {}), itertools.count()

    def own(node: Any) -> Any:
        if (before := bases.get(next(places))) is None:
            return node
        base = _base(node)
        if base.op != "placeholder" and owners.setdefault(base, before) == before:
            return node
        return Builder(node, output).call(torch.ops.aten.clone.default, node)

    output.args = fx.node.map_aggregate(output.args, own)  # type: ignore[assignment]
