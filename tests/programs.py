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
# `m` that comes from MASKS. Each gives a new matrix, writes in place, or gives any result.
MASKS = """
{a} > 0
{b} < -2
({a} > 1) | (ids == 2)
torch.isin(ids, ids[0, :2])
mask
~mask
mask[ids[:, 0]]
({a} * 2 + {b}).abs() >= 4
mask[:, :1].expand(6, 8)
{a} > 99
m.index_put((m,), {a}[m].cumsum(0) > 0)
m.masked_scatter(m, {a}[m] > 0)
torch.zeros_like(m).index_put((m[:, 0],), {a}[m[:, 0]] > 0) | mask
m.index_put((m,), m.new_zeros(())) ^ mask
{a}.detach().view(torch.int32) > 0
m.view(torch.uint8) * 2 > ids
torch.gt(input={a}, other={b})
torch.add({a}, {b}, alpha=2) > 0
torch.div(ids - 2, 2, rounding_mode="floor") < 0
ids.to(torch.int8) * 60 < len({a}[m]) * 9
({a} > 0).any(dim=())
"""
MATRICES = """
{a} + {b}
{a} * {b}
{a}.t().contiguous().t()
torch.cat([{a}, {b}], 1)[:, ::2]
{a}.flip(0)
{a}[:1].expand(6, 8)
{a}.masked_scatter(m, {b})
{a}.masked_scatter(m[:, :1], {b})
{a}.index_put((m,), {b}[m] * 2)
{a}.index_put((m,), {b}[m] * {a}[m])
{a}.index_put((m[:, 0],), {b}[0], accumulate=True)
{a} + {b}[m].sum()
{a} * len({b}[m[:, 1]])
{a} - m.count_nonzero()
{a} + ids.unique(return_inverse=True)[1]
{a}.t().index_put((m.t(),), {b}[m]).t()
torch.cond(m.any(), lambda: {a} + {b}[m].max(), lambda: {a} - {b}[m].sum())
torch.cond(m.sum() > 3, lambda: {a}.index_put((m,), {b}[m]) + 1, lambda: {a} * len({b}[~m]))
"""
WRITES = """
t[m] = {a}[m]
t[m] += 1
t[m] = 0
t[:, m[0]] = {a}[:, m[0]] * 2
t[0] -= 1
t[1:][m[1:]] *= {a}[1:][m[1:]].detach()
t.masked_scatter_(m, {a} + 1)
t.t()[m.t()] = {a}[m]
t[m[:, 2], ids[m[:, 2], 0]] = 3
t[m.nonzero(as_tuple=True)] = {a}[m] + 1
t[: m[:, 0].sum()] = 1
t[m] = t[m] - t[m].sum()
t[1:] = t[:-1].clone()
t[:, :6] = t[:, :6].t() * 1
t[ids[:, 0].argsort(stable=True)] = t.clone()
t[m | mask] = {a}[m]
t[0, :3] = {a}[m][:3]
mask[0] = ~mask[1]
ids[ids == 1] = 4
ids.copy_(ids.flip(0))
y[m] = {a}[m].detach() + 1
y.neg_()
y[1:] = y[:-1].clone()
buffer.add_(1)
"""
RESULTS = """
{a}[m]
{a}[m[:, 0]]
{a}[:, m[0]]
{a}.t()[m.t()]
{a}.masked_select(m[0])
torch.masked_select(input={a}, mask=m)
m.nonzero()
torch.where(m)
{a}[m.nonzero(as_tuple=True)] + {b}[m]
{a}[m][{b}[m] > 0]
{a}[m[:, 0], ids[m[:, 0], 1]]
torch.cat([{a}[m], {b}[~m]])
ids[m].unique(return_inverse=True, return_counts=True)
{a}.detach().unique()
ids.t().unique_consecutive(return_counts=True)
ids[m].bincount(minlength=2)
ids[0].bincount({a}[1].detach())
{a}.repeat_interleave(ids[:, 0], 0) * 2
{a}[m].repeat_interleave(ids[m])
m.nonzero_static(size=9)
torch.isin({a}.detach(), {b}[m].detach())
{a}[: m[0].sum()] * 2
{a}.flatten().topk(max(1, len({a}[m]) // 16)).values.detach().mul({a}[0, 0]).cumprod(0)
"""
# Selected elements `s` and selected rows `r`, and what is then done with each.
ELEMENTS = """
{a}[m]
{a}[m] * {b}[m]
({a} - {b})[m].square()
torch.add(input={a}[m], other={b}[m], alpha=3)
{a}[m].detach().view(torch.int32) >> 23
{a}[m].detach().frexp()[1]
{a}[m].detach().clamp(-99, 99).to(torch.int8) * len({b}[m])
torch.where({a}[m] > 0, {b}[m], 2)
{a}[m].detach() // (ids[m] + 1)
"""
OF_ELEMENTS = """
s
s.sum()
s.sum(dim=()) * len(s)
s.float().mean()
s.max()
s.argmin()
(s > 0).any()
s[:3]
s[-1] * 1
s.detach().sum().item()
s.item()
s.reshape(()) * 2
s.view(1, 1) @ s.view(1, 1)
s.expand(3) * 1
torch.add({a}[0], other=s)
F.mse_loss(s.float(), {b}[0])
torch.where(s[1:] != s[:-1])
s.diff()
s.roll(1) - s
s.cummax(0).values
s.clamp(-1, 1).prod()
s.sum() * (4 / len(s))
torch.tensor(9, dtype=torch.int8) < len(s) * 8
s.new_zeros(5, len(s)).index_put((ids[m],), s, accumulate=True).sum(1)
s.new_zeros(5).index_add(0, ids[m], s)
torch.cond(m.any(), lambda: s.max(), lambda: s.sum().to(s.dtype))
"""
ROWS = """
{a}[m[:, 0]]
{a}[m[:, 1]] * {b}[m[:, 1]]
{a}[m[:, 0]] @ {b}.t() @ {a}
{a}.t()[m[0]].repeat(1, 2)[:, :8]
{a}[m[:, 0]].repeat_interleave(ids[0].clamp(max=2), dim=1)[:, :1].expand(-1, 8)
"""
OF_ROWS = """
r * 2
r.sum()
r.sum(dim=0, keepdim=True)
r.sum(1)
r.amax(dim=())
(r > 0).any(dim=()).sum()
(r > 0).all(dim=(0,))
r.repeat_interleave(ids[0], dim=1).sum()
r.detach().clone(memory_format=torch.contiguous_format).view(torch.int16).sum()
F.linear(r, {b}[:1]).reshape(())
r.sum(1).reshape(())
r.t() @ r
r.max(dim=1).values.sum()
F.pad(r, (1, 0), value=len(r)).sum()
(r + {b}).sum()
"""
PINS = ["torch._check(len({s}) == 1)", "assert len({s}) <= 1", "torch._check(len({s}) > 0)"]


def whole_family(seed):
    """A program of (x, y, ids, mask, buffer), with views and mutation. Its sums are exact."""
    draw = random.Random(seed)
    names, results = ["x", "y"], []
    lines = [f"t = {draw.choice(['buffer', 'x.clone()', 'y * 1'])}", "m = mask"]

    def filled(templates):
        template = draw.choice(templates.strip().splitlines())
        return template.format(a=draw.choice(names), b=draw.choice(names))

    def result(name):
        kind = draw.choice([None, "s", "s", "r"])
        if kind:
            lines.append(f"{kind} = {filled(ELEMENTS if kind == 's' else ROWS)}")
        if kind and draw.random() < 0.1:
            lines.append(draw.choice([*PINS, filled(WRITES)]).format(s=kind))
        lines.append(f"{name} = {filled({'s': OF_ELEMENTS, 'r': OF_ROWS}.get(kind, RESULTS))}")
        results.append(name)

    steps = [draw.choice([MASKS, MATRICES, WRITES, RESULTS]) for _ in range(draw.randint(0, 3))]
    for number, kind in enumerate([*steps, RESULTS, *[WRITES] * (draw.random() < 0.3)]):
        if kind is RESULTS:
            result(f"v{number}")
        elif kind is MASKS:
            lines.append(f"m = {filled(kind)}")
        else:
            written = [filled(kind)] if kind is WRITES else []
            lines += [*written, f"v{number} = {'t + 0' if written else filled(kind)}"]
            names.append(f"v{number}")
    lines.append(f"return {', '.join([*(f'{name} * 1' for name in names[2:]), *results])},")
    return function_of(f"<family {seed}>", "x, y, ids, mask, buffer", lines)


# Headers of loops, which set a mask `m`, and conditions.
LOOPS = """
for c in ids[mask].unique(): m = ids == c
for c in ids[mask].unique().tolist(): m = (ids == c) & mask
for c in range(3): m = (ids == c) & mask
for n, row in enumerate(x[mask[:, 0]].detach()): m = x > row - n
for c in mask[0].nonzero()[:, 0]: m = mask & (y[:, c, None] > 0)
while left.any() and rounds < 4: m = left & (ids <= rounds); left = left & ~m; rounds += 1
"""
TESTS = """
not m.any()
m.sum() > 3
not len({a}[m])
{a}[m].numel() > 4 and {b}[m].max() > 2
m.all() or m[0, 0]
len(found) > 1
"""


def control_flow(seed):
    """The same family, with loops, branches and early exits."""
    draw = random.Random(seed)
    names = ["x", "y", "u"]

    def filled(templates, leave_out=("cond", "mask[0] =", "ids.copy_", "ids[ids ==")):
        options = [
            t for t in templates.strip().splitlines() if not any(part in t for part in leave_out)
        ]
        return draw.choice(options).format(a=draw.choice(names), b=draw.choice(names))

    def block(depth, in_loop):
        lines = []
        for _ in range(draw.randint(1, 3)):
            kind = draw.choice(
                ["u", "write", "append", "append", "if", "if", "loop", "list"][
                    : 8 if depth < 2 else 4
                ]
            )
            if kind == "loop":
                lines += loop(depth + 1)
            elif kind == "if":
                ending = draw.choice(["", "return found, u * 1", *["continue", "break"] * in_loop])
                lines += [f"if {filled(TESTS)}:", *indented([*block(depth + 1, in_loop), ending])]
                lines += (
                    ["else:", *indented(block(depth + 1, in_loop))] if draw.random() < 0.3 else []
                )
            elif kind == "list":
                lines.append(
                    f"found += [{filled(RESULTS)} for m in (ids == c for c in ids[m].unique())]"
                )
            elif kind == "append" and draw.random() < 0.5:
                lines += [f"s = {filled(ELEMENTS)}", f"found.append({filled(OF_ELEMENTS)})"]
            else:
                forms = {
                    "u": f"u = ({filled(MATRICES)}).clamp(-9, 9)",
                    "write": f"{filled(WRITES)}; u = t.clamp(-9, 9)",
                }
                lines.append(forms.get(kind) or f"found.append({filled(RESULTS)})")
        return lines

    def indented(lines):
        return [f"    {line}" for line in lines if line]

    def loop(depth):
        header, _, first = filled(LOOPS).partition(": ")
        otherwise = ["else:", "    u = -u"] * (draw.random() < 0.2)
        return [f"{header}:", *indented([first, *block(depth, True)]), *otherwise]

    start = [
        f"t = {draw.choice(['buffer', 'x.clone()', 'y * 1'])}",
        "m, u, found, left, rounds = mask, x + y, [], mask, 0",
    ]
    lines = [
        *start,
        *(block(2, False) if draw.random() < 0.3 else []),
        *loop(1 - seed % 2),
        "return found, u * 1",
    ]
    return function_of(f"<control {seed}>", "x, y, ids, mask, buffer", lines)
