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
    *(
        "w.index_add(0, ids[m] - 1, {a})",
        "F.cross_entropy({a}, ids[m] - 1)",
        "{a}.t() @ {b}",
        "{a}.view(-1).exp().mean()",
        "F.binary_cross_entropy({a} / (1 + {a}), {b}.detach().tanh())",
    ),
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


# Statements on matrices `a` and `b` of shape (6, 8), `ids` of that shape and below 5, and a mask
# `m` that comes from MASKS. Each gives a new matrix, changes `t`, or gives any result.
MASKS = [
    *("{a} > 0", "{b} < -2", "({a} > 1) | (ids == 2)", "torch.isin(ids, ids[0, :2])", "mask"),
    *(
        "~mask",
        "mask[ids[:, 0]]",
        "({a} * 2 + {b}).abs() >= 4",
        "mask[:, :1].expand(6, 8)",
        "{a} > 99",
    ),
]
MATRICES = [
    *("{a} + {b}", "{a}.t().contiguous().t()", "torch.cat([{a}, {b}], 1)[:, ::2]", "{a}.flip(0)"),
    *("{a}[:1].expand(6, 8)", "{a}.masked_scatter(m, {b})", "{a}.masked_scatter(m[:, :1], {b})"),
    *("{a}.index_put((m,), {b}[m] * 2)", "{a}.index_put((m[:, 0],), {b}[0], accumulate=True)"),
    *("{a} + {b}[m].sum()", "{a} * len({b}[m[:, 1]])", "{a} - m.count_nonzero()"),
    *("{a} + ids.unique(return_inverse=True)[1]", "{a}.t().index_put((m.t(),), {b}[m]).t()"),
]
MUTATIONS = [
    *("t[m] = {a}[m]", "t[m] += 1", "t[m] = 0", "t[:, m[0]] = {a}[:, m[0]] * 2", "t[0] -= 1"),
    *("t[1:][m[1:]] *= {a}[1:][m[1:]]", "t.masked_scatter_(m, {a} + 1)", "t.t()[m.t()] = {a}[m]"),
    *("t[m[:, 2], ids[m[:, 2], 0]] = 3", "t[m.nonzero(as_tuple=True)] = {a}[m] + 1"),
    *(
        "mask[0] = ~mask[1]",
        "ids[ids == 1] = 4",
        "t[: m[:, 0].sum()] = 1",
        "t[m] = t[m] - t[m].sum()",
    ),
]
RESULTS = [
    *("{a}[m]", "{a}[m[:, 0]]", "{a}[:, m[0]]", "{a}.t()[m.t()]", "{a}.masked_select(m[0])"),
    *("m.nonzero()", "torch.where(m)", "{a}[m.nonzero(as_tuple=True)] + {b}[m]", "{a}[m][:3]"),
    *("{a}[m][{b}[m] > 0]", "{a}[m[:, 0], ids[m[:, 0], 1]]", "torch.cat([{a}[m], {b}[~m]])"),
    *("ids[m].unique(return_inverse=True, return_counts=True)", "{a}.detach().unique()"),
    *("ids.t().unique_consecutive(return_counts=True)", "ids[m].bincount(minlength=2)"),
    *(
        "ids[0].bincount({a}[1].detach())",
        "{a}.repeat_interleave(ids[:, 0], 0)",
        "{a}[m].square().sum(0)",
    ),
    *("{a}[m].repeat_interleave(ids[m])", "m.nonzero_static(size=9)", "{a}[m[:, 0]].sum(1)"),
    *("torch.isin({a}.detach(), {b}[m].detach())", "{a}[: m[0].sum()] * 2", "({a}[m] > 0).any()"),
]


def whole_family(seed):
    """A program of (x, y, ids, mask, buffer), with views and mutation. Its sums are exact."""
    draw = random.Random(seed)
    names, results = ["x", "y"], []
    lines = [f"t = {draw.choice(['buffer', 'x.clone()', 'y * 1'])}", "m = mask"]

    def filled(templates):
        return draw.choice(templates).format(a=draw.choice(names), b=draw.choice(names))

    for number in range(draw.randint(2, 5)):
        kind = draw.choice([MASKS, MATRICES, MUTATIONS, RESULTS])
        if kind is MUTATIONS:
            lines += [filled(kind), f"v{number} = t + 0"]
        else:
            lines.append(f"{'m' if kind is MASKS else f'v{number}'} = {filled(kind)}")
        if kind is not MASKS:
            (results if kind is RESULTS else names).append(f"v{number}")
    lines.append(f"return t * 1, {names[-1]} * 1, {', '.join([*results, filled(RESULTS)])}")
    return function_of(f"<family {seed}>", "x, y, ids, mask, buffer", lines)
