"""Keeps Inductor from a reshape that it gets wrong.

It misplaces elements when it inlines a reshape across a data-dependent dimension, such as
(4, n, 8) to (4, 2 * n, 4). A reshape of a contiguous buffer moves nothing, and is right.
At a data-dependent index, it selects by strides that it has yet to choose. And the branches of a
`cond` read their operands by the traced strides, whichever it goes on to choose.
"""

import math
from collections.abc import Sequence

import sympy
import torch
from torch import fx

from nzpass import ops
from nzpass._torch.symbols import expression, is_data_dependent
from nzpass.graph.builder import Builder
from nzpass.graph.sizes import Size, value
from nzpass.graph.values import is_view
from nzpass.passes.context import Context
from nzpass.rows.table import Kind, kind_of

aten = torch.ops.aten


def store_before_reshapes(graph: fx.Graph, context: Context) -> None:
    for node in [node for node in graph.nodes if kind_of(node) is Kind.RESHAPE]:
        source = node.all_input_nodes[0]
        shape = value(source).shape
        if _dependent_dimensions(shape) != _dependent_dimensions(value(node).shape):
            node.update_arg(0, Builder(node).call(ops.STORED, source, list(range(len(shape)))))
            context.applied(node, "a reshape across a count reads a stored tensor")
    for node in graph.find_nodes(op="call_function", target=aten.select.int):
        if is_data_dependent(value(node.args[2])):
            _settle_strides(node.all_input_nodes[0])
    for node in graph.find_nodes(op="call_function", target=torch.ops.higher_order.cond):
        for operand in node.all_input_nodes:
            if isinstance(operand.meta.get("val"), torch.Tensor):
                _settle_strides(operand)


def _settle_strides(base: fx.Node) -> None:
    """Fixes those of the tensor under a view, as they were traced."""
    while is_view(base):
        base = base.all_input_nodes[0]
    if base.op == "call_function" and base.target is not ops.STORED and value(base).dim() > 1:
        settled = Builder(base, before=base.next).stored_as_traced(base)
        base.replace_all_uses_with(settled, lambda user: user is not settled)


def _dependent_dimensions(shape: Sequence[Size]) -> list[tuple[sympy.Expr, sympy.Expr]]:
    """Each data-dependent size, with the product of the sizes before it."""
    return [
        (expression(math.prod(shape[:d])), expression(size))
        for d, size in enumerate(shape)
        if is_data_dependent(size)
    ]
