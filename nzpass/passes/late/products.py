"""Leaves to ATen a batched product over a count: on the CPU, Inductor asks if a size is 1."""

import torch
from torch import fx

from nzpass import ops
from nzpass._torch.symbols import is_sized
from nzpass.graph.sizes import value
from nzpass.passes.context import Context


def call_aten_products(graph: fx.Graph, context: Context) -> None:
    for node in graph.find_nodes(op="call_function", target=torch.ops.aten.bmm.default):
        if value(node).is_cpu and any(is_sized(value(operand)) for operand in node.args):
            node.target = ops.BMM
            context.applied(node, "ATen computes this batched product, whose size is a count")
