"""The graph-rewrite API, with a pass of your own before nzpass's.

python -m examples.own_pass
"""

import torch
from torch import nn

import nzpass
from examples.checking import check_and_time

aten = torch.ops.aten


class Outliers(nn.Module):
    def forward(self, readings, times):
        far = readings.abs().double() > 2
        return readings[far], times[far]


def compare_in_single_precision(graph):
    """Widening a float32 changes no comparison with a number that float32 holds exactly."""
    for node in graph.find_nodes(op="call_function", target=aten.gt.Scalar):
        widened, number = node.args
        exact = torch.tensor(number, dtype=torch.float32).item() == number
        if exact and widened.target is aten.to.dtype and widened.args[1] == torch.float64:
            node.update_arg(0, widened.args[0])
    graph.eliminate_dead_code()


if __name__ == "__main__":
    model, inputs = Outliers(), (torch.randn(2**20), torch.arange(2**20))
    program = torch.export.export(model, inputs)
    compare_in_single_precision(program.graph)
    program.graph_module.recompile()
    rewritten = nzpass.rewrite(program)
    print(rewritten.graph_module.code)
    check_and_time(model, *inputs, fast=torch.compile(rewritten.module(), backend="nzpass"))
