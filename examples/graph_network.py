"""A graph network on sampled subgraphs: every sample has other sizes, and none recompiles.

python -m examples.graph_network
"""

import torch
from torch import nn

from examples.checking import check_and_time


class SampledNetwork(nn.Module):
    def __init__(self, width=16, classes=8):
        super().__init__()
        self.layers = nn.ModuleList([nn.Linear(2 * width, width), nn.Linear(2 * width, classes)])

    def forward(self, features, edges, sampled):
        numbers = sampled.cumsum(0) - 1  # of each sampled node, in the subgraph
        sources, targets = numbers[edges[:, sampled[edges[0]] & sampled[edges[1]]]]
        x = features[sampled]
        degrees = x.new_ones(x.shape[0]).index_add(0, targets, x.new_ones(targets.shape[0]))
        for layer in self.layers:
            neighbours = torch.zeros_like(x).index_add(0, targets, x[sources]) / degrees[:, None]
            x = layer(torch.cat([x, neighbours], 1)).relu()
        return x


if __name__ == "__main__":
    torch.manual_seed(0)
    model, nodes = SampledNetwork().requires_grad_(False), 50_000
    features, edges = torch.randn(nodes, 16), torch.randint(nodes, (2, 1_000_000))
    fast = check_and_time(model, features, edges, torch.rand(nodes) < 0.1)
    with torch.compiler.set_stance("fail_on_recompile"):
        for share in (0.02, 0.3):
            check_and_time(model, features, edges, torch.rand(nodes) < share, fast=fast)
