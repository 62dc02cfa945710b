"""Generated loops over groups, and near misses that have to run round by round.

    python -m tests.groups FIRST LAST [--no-codegen]

In each, a round has its key `k`, its rows `a` with 4 columns, and a number `s` for each row.
"""

import contextlib
import random
import sys
import textwrap
import traceback
from unittest import mock

import torch

from nzpass.runtime.replay import Replay
from tests.harness import CPP, without_code_generation
from tests.programs import function_of

GROUPS, WIDTH = 6, 4
_MASKED = "\n    a, s = x[rows], v[rows]"
HEADS = [
    "for k in ids.unique():\n    rows = ids == k" + _MASKED,
    "for k in range(6):\n    rows = ids == k" + _MASKED,
    "for k in ids.unique().tolist():\n    rows = k == ids" + _MASKED,
    "for k in range(1, int(ids.max()) + 1):\n    (rows,) = torch.where(ids == k)" + _MASKED,
    "for k, key in enumerate((ids * 7 - 9).unique()):\n    rows = (ids * 7 - 9 == key) & (v > -9)"
    + _MASKED,
    "edges = torch.arange(7, device=x.device) - 0.5\n"
    "for k, (lo, hi) in enumerate(zip(edges[:-1], edges[1:])):\n"
    "    rows = (ids > lo) & (ids <= hi)" + _MASKED,
    "sizes = ids.bincount(minlength=6).tolist()\n"
    "for k, (a, s) in enumerate(zip(x.split(sizes), torch.split(v, sizes))):",
    "for k, (row, size) in enumerate(zip(x.view(6, -1, 4), ids[:6] + 1)):\n"
    "    a, s = row[:size], v.view(6, -1)[k, :size]",
    "for k in range(6):\n    own = ids.view(6, -1)[k] < 4\n"
    "    a, s = x.view(6, -1, 4)[k][own], v.view(6, -1)[k][own]",
]
# Each leaves `a` and `s` with one length.
STEPS = [
    "a = F.gelu(a @ w[0]) * s[:, None]",
    "a = F.linear(a, w[k], w[k, 0])",
    "a = F.layer_norm(a, (4,)).softmax(-1) + w[:, 0][k]",
    "a = a - a.mean(0)",
    "s = (s - s.mean() / 2) / (s.var(correction=0) + 1).sqrt()",
    "s = s.softmax(0)",
    "a = a.log_softmax(0).cumsum(0)",
    "s = s * (s > 0).cumsum(0) / torch.arange(1, len(s) + 1, device=s.device)",
    "a = a[s.argsort(descending=True)]",
    "s = s.sort().values.flip(0)",
    "a, s = a[:3], s[:3]",
    "a, s = a[1:], s[1:]",
    "a, s = a[s > -0.5], s[s > -0.5]",
    "s, top = s.topk(min(2, len(s)))\na = a[top]",
    "a = a @ (a.T @ a) / 9",
    "a = a.clone()\na *= 2\na.relu_()",
    "s = s + len(s) + k",
    "if len(s) == 0:\n    continue\ns = s - s.max() + s.detach().median() + a[-1, 0]",
    "if s.sum() < -1:\n    continue",
    "if not len(a) or k == 2:\n    continue\na = a / a.norm()",
    "if s.sum() > 0:\n    a = a * 2\nelse:\n    a = a.sin()",
    "a = a + (s.sum() if len(s) > 4 else -s.sum())",
    "if len(a) > 4:\n    a, s = a[:4], s[:4]",
    "a = helper(a)",
    "spread = (s.std() * w[0, 0]).tanh()\nif len(s) < 2:\n    continue\na = a * spread",
    "if len(s) > 99:\n    raise ValueError",
    "s = s + (s > 0).long().unique_consecutive().sum()",
]
# What comes before the loop, what ends a round, and what is returned.
ENDS = [
    ("out = []", "out.append((a * s[:, None]).sum(0))", "torch.stack(out, 1), len(out)"),
    ("out = []", "out.append(a.T * s)", "torch.cat(out, dim=1)"),
    ("out = []", "out.append(a[:, 0] * s)", "out"),
    (
        "out, n = [], []",
        "n.append(len(a))\nout.append(a.sum() + s.sum())",
        "[2 * t for t in out], n",
    ),
    ("total = 0", "total = total + a.square().sum() - s.sum()", "total"),
    (
        "total, n = torch.zeros(4, device=x.device).double(), 0",
        "total += s @ a\nn += 1",
        "total, n",
    ),
    ("out = x.new_ones(6, 4)", "out[k] = a.sum(0) + s.sum()", "out"),
    ("out = w.clone()", "out[k, 1] += a.sum(0) * s.sum()", "out"),
    (
        "out = []",
        "if s.sum() > 0:\n    out.append(a.sum(0))\nout.append(w[k, 1])",
        "sum(out), torch.cat(out)",
    ),
    ("out = x.new_zeros(6, 4)", "out.index_add_(0, (s > 0).long(), a)", "out"),
    ("last = w", "last = a * s[:, None]", "last, k + 0"),
]
APART = ENDS[2], ENDS[3], ENDS[10]  # with gradients, their items would each need a backward
NEAR_MISSES = [
    "w = w * 0.5",
    "scale.mul_(2)\na = a * scale",
    "a = a + table[k - 1]\ntable[k] = a.sum().detach()",
    "table[0] = a.sum().detach()",
    "seen.append(1)\na = a * len(seen)",
    "notes['rounds'] += 1",
    "a = a * next(ticks)",
    "a = a + torch.rand(()).floor()",
    "if s.sum() > 3:\n    break",
    "a = (a @ a.T) @ a",
    "with torch.no_grad():\n    s = s * 2",
    "a = a * [1, 2, 3, 4, 5, 6][k]",
]


def helper(rows):
    if len(rows) < 2:
        return rows + 1
    return rows / rows.std()


def function_from(*lines):
    function = function_of(
        f"<groups {hash(lines)}>", "x, v, w, ids", textwrap.dedent("\n".join(lines)).split("\n")
    )
    function.__globals__["helper"] = helper
    return function


def looping(head, steps, end):
    start, last, result = end
    body = textwrap.indent("\n".join([*steps, last]), "    ")
    state = "seen, notes, ticks = [], {'rounds': 0}, iter((1, 2, 3, 4, 5, 6))"
    tensors = "scale, table = torch.ones(()), torch.zeros(6, device=x.device).double()"
    if set(steps).isdisjoint(NEAR_MISSES):
        return function_from(start, head, body, f"return {result}")
    return function_from(state, tensors, start, head, body, f"return {result}, notes, table")


def program(seed):
    """The function, and whether its loop has to be flattened."""
    draw = random.Random(seed)
    steps = [STEPS[seed % len(STEPS)], *draw.sample(STEPS, draw.randint(0, 2))]
    if misses := draw.random() < 0.2:
        steps.insert(0, draw.choice(NEAR_MISSES))
    return looping(HEADS[seed % len(HEADS)], steps, ENDS[seed % len(ENDS)]), not misses


def inputs(kind="even", tracked=True, length=36):
    ids = torch.randperm(length) % GROUPS
    if kind == "uneven":  # with an absent key and a single row
        ids = torch.tensor([0, 1, 1, 1, 4, 5])[ids].index_fill(0, torch.tensor(7), 3)
    elif kind == "one":
        ids = ids * 0 + 5
    floats = torch.randn(length, WIDTH), torch.randn(length), torch.randn(GROUPS, WIDTH, WIDTH) / 2
    return *(each.double().requires_grad_(tracked) for each in floats), ids


def flattened(report):
    return [d for d in report.decisions if d.pass_name == "flatten_loops" and d.applied]


def reasons(report):
    return " | ".join(d.reason for d in report.decisions if d.pass_name == "flatten_loops")


@contextlib.contextmanager
def replays():
    """Counts the calls that run again in eager, which would hide a fault in a flattened loop.

    It sees only the frames that are compiled under it.
    """
    with mock.patch.object(
        Replay, "_in_python", autospec=True, side_effect=Replay._in_python
    ) as spy:
        yield spy


def compare(function, tracked=True, target=CPP, **arguments):
    """Checks several kinds of groups. Gives the report, and the replays on even ones."""
    torch._dynamo.reset()
    check = target.compile(function, lowered=False, exact=False, **arguments)
    with replays() as spy:
        error = check.agrees(*inputs("even", tracked))
        count = 0 if error else spy.call_count
        for kind in ("uneven", "one"):
            check.agrees(*inputs(kind, tracked))
    return check.report, count


def run(seed, target=CPP):
    torch.manual_seed(seed)
    function, free = program(seed)
    try:
        tracked = seed % 4 != 0 and ENDS[seed % len(ENDS)] not in APART
        tracked &= "scale.mul_" not in function.source  # eager refuses that backward
        dynamic = seed % 5 == 0 or None
        report, replayed = compare(function, tracked, target, dynamic=dynamic, strides=False)
        excused = tracked and "merged or written to before" in reasons(report)
        breaks = [each for each in report.blockers if "length of this list" not in each.reason]
        excused |= "split" in function.source and not (reasons(report) or breaks)  # unrolled
        assert bool(flattened(report)) == free or excused, reasons(report)
        # After this step the sums are negative, so no round may take an arm. That is replayed.
        replayed *= not all(words in function.source for words in ("- s.max()", "if s.sum()"))
        assert "fails to compile" not in reasons(report) and not (free and replayed), report
    except Exception as error:
        raise AssertionError(f"seed {seed}:\n{function.source}") from error


if __name__ == "__main__":
    from nzpass.runtime import accounts

    accounts.may_time = lambda: False
    torch.set_num_threads(1)
    failed = 0
    with without_code_generation() if "--no-codegen" in sys.argv else contextlib.nullcontext():
        for seed in range(int(sys.argv[1]), int(sys.argv[2])):
            try:
                run(seed)
            except AssertionError:
                failed += 1
                traceback.print_exc()
    sys.exit(f"{failed} programs failed" if failed else 0)
