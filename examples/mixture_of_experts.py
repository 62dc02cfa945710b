"""A mixture-of-experts layer with top-k routing, trained for a few steps.

python -m examples.mixture_of_experts
"""

import copy

import torch
import torch.nn.functional as F
from torch import nn

from examples.timing import compiled, race


class MixtureOfExperts(nn.Module):
    def __init__(self, width=32, hidden=64, experts=8, k=2):
        super().__init__()
        self.k, self.router = k, nn.Linear(width, experts)
        self.experts = nn.ModuleList(
            nn.Sequential(nn.Linear(width, hidden), nn.ReLU(), nn.Linear(hidden, width))
            for _ in range(experts)
        )

    def forward(self, tokens):
        scores = self.router(tokens).softmax(-1)
        best, chosen = scores.topk(self.k)
        gates = torch.zeros_like(scores).scatter(1, chosen, best / best.sum(-1, keepdim=True))
        out = torch.zeros_like(tokens)
        for number, expert in enumerate(self.experts):
            routed = (chosen == number).any(-1)
            out[routed] += expert(tokens[routed]) * gates[routed, number, None]
        load = chosen.flatten().bincount(minlength=len(self.experts))[: len(self.experts)]
        return out, (load / load.sum() * scores.mean(0)).sum()


def loss_of(model, tokens, targets):
    out, imbalance = model(tokens)
    return F.mse_loss(out, targets) + 0.1 * imbalance


def trainer(model, loss_of, tokens, targets):
    """A function that takes one training step, on a copy of the model, and returns its loss."""
    model = copy.deepcopy(model)
    optimizer = torch.optim.SGD(model.parameters(), lr=0.5)

    def step():
        optimizer.zero_grad()
        loss = loss_of(model, tokens, targets)
        loss.backward()
        optimizer.step()
        return loss.item()

    return step


def main():
    torch.manual_seed(0)
    model, tokens = MixtureOfExperts(), torch.randn(8192, 32)
    contenders = {
        "nzpass": torch.compile(loss_of, backend="nzpass", options={"strict": True}),
        "eager": loss_of,
        "stock Inductor": compiled(loss_of),
        "stock Inductor, fullgraph": compiled(loss_of, fullgraph=True),
    }
    steps = {name: trainer(model, f, tokens, tokens.tanh()) for name, f in contenders.items()}
    for number in range(5):
        ours, eager, *_ = (step() for step in steps.values())
        print(f"step {number}: loss {ours:.6f}, in eager {eager:.6f}")
        torch.testing.assert_close(ours, eager, rtol=1e-4, atol=0)

    seconds = race(steps)
    for name, time in seconds.items():
        print(f"{name:28}{time * 1e3:7.2f} ms a step, {time / seconds['nzpass']:.2f}x nzpass's")


if __name__ == "__main__":
    main()
