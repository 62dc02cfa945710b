"""Gives each primitive the options, by which its lowering picks a back end."""

from torch import fx

from nzpass import ops
from nzpass.graph.sizes import value
from nzpass.kernels.choice import OPTIONS, kernels_for
from nzpass.passes.context import Context


def choose_kernels(graph: fx.Graph, context: Context) -> None:
    for node in graph.nodes:
        if getattr(node.target, "namespace", None) == "nzpass":
            node.meta[OPTIONS] = context.options
    if scan := next((node for node in graph.nodes if node.target in ops.SCANS), None):
        name = kernels_for(context.options.kernels, value(scan).device)
        context.applied(scan, f'the kernels are "{name}"')
