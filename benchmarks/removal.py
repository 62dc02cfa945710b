"""The cases of `benchmarks.cpu` for the count-free rewrites, each against its pass disabled."""

from collections.abc import Iterator

import torch
import torch.nn.functional as F

from benchmarks.cases import Case
from examples.timing import compiled

SIZE = 2**20


def thresholded_sum(x, threshold):
    return x[x > threshold].sum()


def thresholded_mean(x, threshold):
    return x[x > threshold].mean()


def masked_sum(x, mask):
    return x[mask].sum()


def variance(x, mask):
    return x[mask].var()


def logsumexp(x, mask):
    return x[mask].logsumexp(0)


def squared_error(x, y, mask):
    return F.mse_loss(x[mask], y[mask])


def smooth_l1(x, y, mask):
    return F.smooth_l1_loss(x[mask], y[mask], reduction="sum", beta=0.1)


def focal(logits, targets, mask):
    logits, targets = logits[mask], targets[mask]
    p, entropy = (
        logits.sigmoid(),
        F.binary_cross_entropy_with_logits(logits, targets, reduction="none"),
    )
    missed = 1 - (p * targets + (1 - p) * (1 - targets))
    return ((0.25 * targets + 0.75 * (1 - targets)) * entropy * missed**2).sum()


def cross_entropy(logits, labels, mask):
    return F.cross_entropy(logits[mask], labels[mask])


def update(x, y, mask):
    y = y.clone()
    y[mask] = x[mask].log()
    return y


def removal(density: float) -> Iterator[Case]:
    def case(work, function, *inputs, others=None):
        kept = compiled(function, backend="nzpass", options={"disable": ["remove_counts"]})
        made = Case(work, density, function, inputs, others or {})
        made.others["disabled"], made.exact = made.call(kept), False
        return made

    def rows(width):
        shape = (SIZE // width, width)
        return torch.randn(shape), torch.rand(shape), torch.rand(shape[0]) < density

    x, y, mask = torch.rand(SIZE) + 1e-3, torch.rand(SIZE), torch.rand(SIZE) < density
    threshold, plain = torch.tensor(1 - density), {"x.sum()": x.sum}
    yield case("x[x > t].sum()", thresholded_sum, x, threshold, others=plain)
    yield case("x[x > t].mean()", thresholded_mean, x, threshold)
    yield case("x[m].sum()", masked_sum, x, mask)
    yield case("x[m].var()", variance, x, mask)
    yield case("x[m].logsumexp(0)", logsumexp, x, mask)
    yield case("y[m] = x[m].log()", update, x, y, mask)
    logits, _, kept = rows(64)
    losses = {
        "mse_loss": (squared_error, x, y, mask),
        "smooth L1, rows of 4": (smooth_l1, *rows(4)),
        "focal loss, rows of 64": (focal, *rows(64)),
        "cross-entropy, rows of 64": (cross_entropy, logits, torch.randint(64, kept.shape), kept),
    }
    for work, (function, first, *rest) in losses.items():
        yield case(work, function, first, *rest)
        yield case(f"{work}, with backward", function, first.clone().requires_grad_(), *rest)
