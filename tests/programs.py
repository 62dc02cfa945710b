"""Seeded random programs, as source text, for comparing with eager."""

import linecache
import random

import torch
import torch.nn.functional as F

# Each takes selected rows `a` and `b`, of four positive numbers, and gives such rows again.
POINTWISE = [
    *("{a} + {b}", "{a} * {b}", "{a} / {b}", "{a}.log1p()", "{a}.sqrt()", "{a}.rsqrt()"),
    *("{a}.log().square() + 0.5", "({a} / 9).tanh().exp()", "{a}.sigmoid()", "{a} * w[0]"),
    *("torch.where({a} > {b} * 1.01, {a}, {b} * 2)", "{a}.clamp(0.7, 1.3)", "{a} ** 1.5"),
    *("{a} * x[m, :1]", "{a} / (len({a}) + 1)", "{a} + ids[m, None] // ids[m, None]"),
]
ROW_WISE = [
    *(
        "{a} @ w",
        "F.linear({a}, w, w[1])",
        "{a}.softmax(1)",
        "F.layer_norm({a} + w[2] * 9, [4]).exp()",
    ),
    *("{a} + w[ids[m] - 1]", "{a}.flip(1)", "{a} / {b}.sum(1, keepdim=True)", "{a} + {b}.mean(0)"),
    "torch.cat([{a}[:, 2:], {b}[:, :2]], 1)",
]
ENDINGS = [
    *("{a}.sum()", "{a}.mean()", "{a}.sum(0)", "{a}.var()", "{a}.flatten().logsumexp(0)"),
    *(
        "({a} > 1.2).any()",
        "({a} > 0.8).all(0)",
        "F.mse_loss({a}, {b})",
        "F.smooth_l1_loss({a}, {b})",
    ),
    *("w.sum() * {a}.numel()", "y.index_put((m,), {a})", "x.index_put((m,), {a}, accumulate=True)"),
    *("w.index_add(0, ids[m] - 1, {a})", "F.cross_entropy({a}, ids[m] - 1)", "{a}.t() @ {b}"),
]


def function_of(name, parameters, lines):
    source = f"def program({parameters}):\n" + "".join(f"    {line}\n" for line in lines)
    linecache.cache[name] = len(source), None, source.splitlines(True), name
    scope = {"torch": torch, "F": F, "__name__": __name__}
    exec(compile(source, name, "exec"), scope)
    scope["program"].source = source
    return scope["program"]


def count_free(seed, row_wise):
    """A program of (x, y, w, ids, m) in which no count escapes."""
    draw = random.Random(seed)
    names, lines = ["a0", "a1"], ["a0, a1 = x[m], y[m.nonzero()[:, 0]]"]

    def filled(templates):
        return draw.choice(templates).format(a=names[-1], b=draw.choice(names[:-1]))

    for number in range(2, draw.randint(3, 7)):
        lines.append(f"a{number} = {filled(POINTWISE + ROW_WISE * row_wise)}")
        names.append(f"a{number}")
    lines.append(f"return {filled(ENDINGS)}, {filled(ENDINGS)}")
    return function_of(f"<count-free {seed}>", "x, y, w, ids, m", lines)
