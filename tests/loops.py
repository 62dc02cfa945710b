"""Programs of (x, labels) with a loop that Python has to run."""

import contextlib

import torch
from torch import nn

PROGRAMS = {}
LOG = []
CALLS = 0


def program(function):
    PROGRAMS[function.__name__] = function
    return function


@program
def over_unique(x, labels):
    means = []
    for label in labels.unique():
        means.append(x[labels == label].mean(0) + torch.where(labels > label)[0].sum())
    return torch.stack(means)[torch.stack(means)[:, 0] > -1] * 2


@program
def over_a_list(x, labels):
    found = {}
    for number, label in enumerate(labels.unique().tolist()):
        found[label] = x[labels == label].sum() * number
    return found, sum(found.values()) / len(found)


@program
def early_exits(x, labels):
    total = x.new_zeros(2)
    for label in range(8):
        kept = x[labels == label]
        if not len(kept):
            continue
        if label == 6 and kept.sum() > 1:
            break
        if len(kept) == len(x):
            return kept.amax(0), label
        total = total + kept.sum(0)
    else:
        total = -total
    return total * 2, label


@program
def while_active(x, labels):
    left, active, steps = labels.clone(), labels > 0, 0
    while active.any() and steps < 5:
        left[active] -= 1
        x = x.index_put((active,), x[active] * 0.5)
        active &= left > 0
        steps += 1
    return x, left, steps


@program
def comprehensions(x, labels):
    sums = [x[labels == c].sum() for c in labels.unique() if (labels == c).sum() > 1]
    largest = {c: x[labels == c].max() for c in labels.unique().tolist()}
    return sums, largest, sum(x[labels > c].sum() for c in labels.unique())


@program
def nested(x, labels):
    total = 0
    for a in labels.unique():
        rows = x[labels == a]
        for b in (rows[:, 0] * 2).long().unique():
            total += rows[(rows[:, 0] * 2).long() == b].sum() * a
    return total


@program
def after_a_break(x, labels):
    kept = x[x[:, 0] > 0.2]
    if len(kept) > 3:
        x = x + kept.mean()
    for label in labels.unique():
        x = x + x[labels == label].mean()
    return x


def _of_class(x, labels, label):
    kept = x[labels == label]
    if kept.numel() == 0:
        return x.new_zeros(())
    return kept.square().mean()


@program
def in_a_callee(x, labels):
    return (
        torch.stack([_of_class(x, labels, label) for label in range(9)]) + over_a_list(x, labels)[1]
    )


@program
def closures(x, labels):
    later, scale = [], 1

    def double():
        nonlocal scale
        scale *= 2

    for label in labels.unique():
        kept = x[labels == label]
        later.append(lambda: kept.sum() * label)  # noqa: B023
        later.append(lambda own=kept: own.sum() * scale)
        double()
    return [function() for function in later]


@program
def side_effects(x, labels, *more, start=3, **named):
    global CALLS
    CALLS, counted = start, type("Counter", (), {"n": 0})()
    LOG.clear()
    for label in labels.unique().tolist():
        LOG.append(f"before {label}")
        with torch.no_grad():
            size: int = len(x[labels == label])
        counted.n += size
        CALLS += 1
        LOG.append(size)
    return len(LOG), [hash(each) for each in LOG], counted.n, CALLS, len(more) + len(named)


@program
def handlers(x, labels):
    results = []
    for label in range(4):
        try:
            before = x[labels == label].sum()
            results.append(x[labels == label].max())
        except RuntimeError:
            results.append(before - 1)
        finally:
            x = x + 1
        with contextlib.suppress(IndexError):
            if (labels == label).any():
                results.append(x[labels > label][0])
    return results


@program
def unbound_unless_selected(x, labels):
    for label in labels[labels > 5].unique():
        last = x[labels == label].sum()
    try:
        return last * 2
    except NameError:
        return None


@program
def lazy_operands(x, labels):
    results = []
    for label in range(7):
        mask = labels == label
        if mask.any() and (top := x[mask].max()) > 0.5:
            results.append(top if len(x[mask]) > 2 else -top)
        results += [x[mask].min()] if len(x[mask]) else []
    return results


@program
def zero_dimensional_index(x, labels):
    out, table = torch.zeros_like(x), torch.arange(40.0).view(10, 2, 2)
    for label in (labels.bincount() > 0).nonzero()[:, 0]:
        rows = (labels == label).nonzero()[:, 0]
        out.index_add_(0, rows, x[rows] @ table[label])
    return out


@program
def numbers_and_order(x, labels):
    total, stack, seen = 0.0, [0], []
    for label in labels.unique():
        total += x[labels == label].mean().item()
        stack.append(len(x[labels == label]))
        seen += [[*stack, stack.pop()], len(f"{stack} {stack.append(1)}")]
    return round(total, 3), seen


@program
def rebound_index(x, labels):
    def advance():
        nonlocal label
        label = label + 1

    total = 0
    for label in labels.unique():
        advance()
        total = total + x[label].sum() + x[labels == label].sum()
    return total


class _Base(nn.Module):
    def scaled(self, x):
        return x * 2


class Experts(_Base):
    def __init__(self):
        super().__init__()
        self.experts = nn.ModuleList(
            nn.Sequential(nn.Linear(2, 4), nn.Tanh(), nn.Linear(4, 2)) for _ in range(10)
        )
        self.__offset, self.rounds = 1.5, 0

    def forward(self, x, labels):
        out = torch.zeros_like(x)
        for label in labels.unique():
            mask = labels == label
            out = out.index_put(
                (mask,), super().scaled(self.experts[label](x[mask])) + self.__offset
            )
            self.rounds += 1
        return out + sum(self.experts[c](x[labels != c]).sum() for c in labels.unique().tolist())


PROGRAMS["experts"] = Experts()
