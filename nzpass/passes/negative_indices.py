"""Has a negative index raise where it does in eager, and not count from the end.

    x.index_select(0, i), which torch traces as x[i]  ->  x[where(i < 0, len(x), i)]

`index_add` and `index_copy` are traced as writes through a subscript, and get the same.
"""

import operator

import torch
from torch import fx

from nzpass import ops
from nzpass._torch.nodes import in_backward
from nzpass.graph.builder import Builder
from nzpass.graph.sizes import value
from nzpass.graph.values import is_view
from nzpass.passes.context import Context

aten = torch.ops.aten

_SUBSCRIPTS = (aten.index.Tensor, aten.index_put.default)
_UNSIGNED = (aten.index_select, aten.index_add, aten.index_add_, aten.index_copy, aten.index_copy_)
_RANKINGS = (aten.sort.default, aten.sort.stable, aten.topk.default)


def _is_place(index: fx.Node) -> bool:
    """Whether it holds places that an earlier operation has found, and so no negative number."""
    if index.target is operator.getitem and index.all_input_nodes[0].target in _RANKINGS:
        return bool(index.args[1] == 1)
    if is_view(index) and index.target is not aten.view.dtype:
        return _is_place(index.all_input_nodes[0])
    return index.target is ops.COORDINATES


def refuse_negative_indices(graph: fx.Graph, context: Context) -> None:
    for node in [node for node in graph.nodes if node.target in _SUBSCRIPTS]:
        called = getattr(node.meta.get("original_aten"), "overloadpacket", None)
        *before, index = node.args[1]
        if called not in _UNSIGNED or in_backward(node) or _is_place(index):
            continue
        build, size = Builder(node), value(node.args[0]).shape[len(before)]
        outside = build.full([], size, value(index).dtype, index)
        checked = build.call(aten.where.self, build.call(aten.lt.Scalar, index, 0), outside, index)
        node.update_arg(1, [*before, checked])
        context.applied(node, "a negative index raises here, as in eager")
