"""Whole programs from other fields than those of programs.py, in the same form."""

from collections.abc import Callable

import torch
import torch.nn.functional as F

CASES: dict[str, Callable] = {}


def case(f):
    CASES[f.__name__] = f
    return f


@case
def depth_metrics():
    """Median scaling of a depth map, the usual errors, and a percentile, on the valid pixels."""
    torch.manual_seed(0)

    def fn(predicted, truth):
        valid = (truth > 0.1) & (truth < 80)
        predicted, truth = predicted[valid], truth[valid]
        predicted = (predicted * truth.median() / predicted.median()).clamp(0.1, 80)
        ratio, error = (
            torch.maximum(truth / predicted, predicted / truth),
            (truth - predicted).abs(),
        )
        close = (ratio < 1.25).float().mean()
        return (error / truth).mean(), error.square().mean().sqrt(), close, error.quantile(0.9)

    def make():
        truth = torch.rand(375, 1242) * 100 * (torch.rand(375, 1242) < 0.7)
        return truth * 0.5 + torch.rand(375, 1242), truth

    return fn, [make() for _ in range(3)]


@case
def nucleus_sampling():
    """A repetition penalty, then the most likely tokens that hold 90% of the probability."""
    torch.manual_seed(0)

    def fn(logits, history):
        logits = logits.clone()
        logits[history.unique()] -= 1.0
        ordered, order = logits.sort(descending=True, stable=True)
        chances = ordered.softmax(0)
        kept = chances.cumsum(0) - chances < 0.9
        return order[kept], chances[kept] / chances[kept].sum()

    return fn, [(torch.randn(128000) * 4, torch.randint(128000, (500,))) for _ in range(3)]


@case
def mesh_boundary():
    """Drops the faces that look away, finds the boundary's edges, and renumbers the vertices."""
    torch.manual_seed(0)
    side = 200
    corner = (torch.arange(side - 1)[:, None] * side + torch.arange(side - 1)).flatten()[:, None]
    offsets = torch.tensor([[0, 1, side], [1, side + 1, side]])
    triangles = torch.cat([corner + offsets[0], corner + offsets[1]])
    grid = torch.cartesian_prod(torch.arange(side), torch.arange(side), torch.zeros(1).long())

    def fn(vertices, faces):
        a, b, c = vertices[faces].unbind(1)
        faces = faces[torch.linalg.cross(b - a, c - a)[:, 2] < -0.5]
        edges = torch.cat([faces[:, :2], faces[:, 1:], faces[:, ::2]]).sort(1).values
        edges, uses = edges.unique(dim=0, return_counts=True)
        used, faces = faces.unique(return_inverse=True)
        return vertices[used], faces, edges[uses == 1]

    return fn, [(grid + torch.randint(-2, 3, grid.shape) / 8, triangles) for _ in range(3)]


@case
def breadth_first():
    """The distance of each of 50,000 nodes from the first, one frontier at a time."""
    torch.manual_seed(0)
    nodes = 50000

    def fn(source, target):
        distance = source.new_full((nodes,), -1)
        distance[0] = 0
        frontier, level = distance == 0, 0
        while frontier.any():
            level += 1
            reached = target[frontier[source]]
            reached = reached[distance[reached] < 0].unique()
            distance[reached] = level
            frontier = torch.zeros_like(frontier)
            frontier[reached] = True
        return distance

    return fn, [tuple(torch.randint(nodes, (2, 400000))) for _ in range(3)]


@case
def hard_examples():
    """A text detector's loss on all positives and three times as many hard negatives; backward."""
    torch.manual_seed(0)

    def fn(logits, label):
        loss = F.binary_cross_entropy_with_logits(logits, (label == 1).float(), reduction="none")
        positive, negative = loss[label == 1], loss[label == 0]
        hardest = negative.topk(min(len(negative), 3 * len(positive))).values
        return (positive.sum() + hardest.sum()) / (len(positive) + len(hardest))

    def make():
        label = (torch.rand(2, 512, 512) < 0.03).long()
        label[torch.rand(2, 512, 512) < 0.1] = -1
        return torch.randn(2, 512, 512, requires_grad=True), label

    return fn, [make() for _ in range(3)]
