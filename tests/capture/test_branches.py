"""An `if` on the data: where the graph breaks, and as torch.cond under fullgraph=True."""

import pytest
import torch

import nzpass
from tests import reported
from tests.harness import numbered, quick, without_code_generation
from tests.programs import function_of

# Of rows x, a mask m and labels n.
CAPTURED = {
    "early return": ["if not m.any():", "    return x[0] * 0", "return x[m].mean(0)"],
    "one arm": ["k = x[m]", "if len(k) > 2:", "    k = k[:2] * 2", "return k"],
    "extreme": ["k = x[m]", "if not len(k):", "    return x.sum()", "return k.max()"],
    "elif": [
        "if m.all():",
        "    y = x * 2",
        "elif m.sum() > 1:",
        "    y = x + x[m].sum()",
        "else:",
        "    y = -x",
        "return y + 1",
    ],
    "and": ["k = x[m]", "if len(k) and k.max() > 70:", "    x = x - k.min()", "return x * 2"],
    "or": [
        "if not m.any() or m.all():",
        "    return x.sum(), x[0]",
        "return x[m].mean() / x[~m].mean(), x[1]",
    ],
    "expression": ["return x[m].amax(0) if m.any() else x[0]"],
    "continue": [
        "out = x * 0",
        "for c in range(3):",
        "    (rows,) = torch.where(m & (n == c))",
        "    if rows.numel() == 0:",
        "        continue",
        "    out.index_add_(0, rows, x[rows] / x[rows].max())",
        "return out",
    ],
    "appends": [
        "found = []",
        "for c in range(2):",
        "    k = x[m & (n == c)]",
        "    if not len(k):",
        "        found.append(x[0] * 0)",
        "        continue",
        "    found.append(k.mean(0))",
        "return torch.stack(found)",
    ],
    "updates": [
        "t = x.sum(0)",
        "u = t",
        "for c in range(2):",
        "    if (m & (n == c)).any():",
        "        t += x[m].sum(0)",
        "return u",
    ],
    "no result": [
        "def fill(y):",
        "    if not m.any():",
        "        return",
        "    y[m] = y[m].max()",
        "fill(z := x * 1)",
        "return z",
    ],
    "first": ["k = x[m]", "if len(k) > 0:", "    return k[0]", "return x[0]"],
    "last": ["k = x[m]", "return k[-1] if k.shape[0] > 0 else x[0]"],
    "empty loss": ["if m.any():", "    return x[m].sum() / m.sum()", "return x.sum() * 0"],
    "between": ["if 0 < m.sum() < 5:", "    x = x + x[m].mean()", "return x * 2"],
    "masked write": ["x = x * 1", "if m.any():", "    x[m] = x[m].flip(0)", "return x"],
    "in a callee": [
        "def mean(k):",
        "    if len(k) == 0:",
        "        return k.sum()",
        "    return k.mean()",
        "return mean(x[m]) + mean(x[~m])",
    ],
}
REFUSED = {
    "refuses its arms": ["if m.any():", "    return x, 'some'", "return x * 2, 'none'"],
    "torch.cond refuses": ["if m.any():", "    return x[m].sum()", "return None"],
    "another name": [
        "v = (a := x * 1)[0]",
        "if m.any():",
        "    a.add_(1)",
        "    v = v * 2",
        "return v + a",
    ],
    "under another": ["b = a = x * 1", "if m.any():", "    a += 1", "    b *= 2", "return a"],
    "not always evaluated": [
        "s = x.sum()",
        "if m.any() and (s := x[m].sum()) > 0:",
        "    x = x * 2",
        "return x * s",
    ],
    "its arms": ["if not m.any():", "    raise ValueError", "return x[m].sum()"],
    "leave a loop": [
        "for c in range(3):",
        "    if m[c]:",
        "        break",
        "    x = x + 1",
        "return x",
    ],
    "closure shares": ["f = lambda: x", "if m.any():", "    x = f() + 1", "return f()"],
    "only one arm": ["y = x", "if m.any():", "    y = x * 2", "y += 1", "return y"],
}


def program(lines):
    return function_of(f"<{lines}>", "x, m, n", lines)


def check_counts(check, tracked):
    for count in (4, 0, 1, 6, 2):
        check(
            numbered((6, 4)).requires_grad_(tracked), torch.arange(6) < count, torch.arange(6) % 3
        )


@pytest.mark.parametrize("tracked", [False, True])
@pytest.mark.parametrize("name", quick(["one arm"], CAPTURED))
def test_a_branch_is_one_graph(cpp, name, tracked):
    check = cpp.compile(program(CAPTURED[name]), exact=False, fullgraph=True, lowered=False)
    check_counts(check, tracked)
    assert check.report.graphs == 1 and not check.report.blockers


@pytest.mark.parametrize("name", CAPTURED)
def test_the_same_without_code_generation(cpp, name):
    with without_code_generation():
        check_counts(
            cpp.compile(program(CAPTURED[name]), exact=False, fullgraph=True, lowered=False), False
        )


@pytest.mark.parametrize("name", ["branch_on_kept_count", "branch_on_mask_all"])
def test_reported_branches(cpp, name):
    function, inputs = reported.CASES[name]()
    check = cpp.compile(function, exact=False, fullgraph=True)
    for arguments in inputs:
        check(*arguments)
    assert check.report.graphs == 1


@pytest.mark.parametrize("reason", REFUSED)
def test_what_cannot_be_captured_is_refused_with_its_line(reason):
    with pytest.raises(nzpass.UnsupportedError, match=rf"(?s){reason}.*line \d\n +(if|y \+=) "):
        nzpass.compile(program(REFUSED[reason]), fullgraph=True)(
            numbered((6, 4)), torch.arange(6) < 3, None
        )


class Wrapped(torch.nn.Module):
    def __init__(self, function):
        super().__init__()
        self.function = function

    def forward(self, *inputs):
        return self.function(*inputs)


@pytest.mark.parametrize("name", quick(["continue"], CAPTURED))
def test_export(name):
    function = program(CAPTURED[name])
    inputs = [(numbered((6, 4)), torch.arange(6) < n, torch.arange(6) % 3) for n in (4, 0, 1, 6)]
    exported = nzpass.export(Wrapped(function), inputs[0]).module()
    for given in inputs:
        torch.testing.assert_close(exported(*given), function(*given), equal_nan=True)


@pytest.mark.parametrize("name", ["branch_on_kept_count", "branch_on_mask_all"])
def test_an_exported_branch_is_stored_and_compiles(name, tmp_path):
    function, inputs = reported.CASES[name]()
    torch.export.save(nzpass.export(Wrapped(function), inputs[0]), tmp_path / "program.pt2")
    loaded = torch.export.load(tmp_path / "program.pt2").module()
    for run in (loaded, nzpass.compile(loaded, fullgraph=True)):
        for given in inputs:
            torch.testing.assert_close(run(*given), function(*given))


@pytest.mark.parametrize("reason", ["leave a loop", "only one arm"])
def test_export_refuses_the_same(reason):
    with pytest.raises(nzpass.UnsupportedError, match=reason):
        nzpass.export(Wrapped(program(REFUSED[reason])), (numbered((6, 4)), torch.arange(6) < 3, 0))


def test_keywords_and_a_method():
    class Pool(torch.nn.Module):
        def forward(self, x, *, m, **options):
            if m.any():
                return x[m].sum() * options["scale"]
            return x.sum()

    x, fast = numbered([6]), nzpass.compile(Pool(), fullgraph=True)
    for m in (x > 20, x < 0):
        torch.testing.assert_close(fast(x, m=m, scale=2), Pool()(x, m=m, scale=2))


def test_a_selection_before_a_break_on_its_count_keeps_its_kernel(cpp):
    check = cpp.compile(program(CAPTURED["extreme"]), exact=False)
    check_counts(check, False)
    (blocker,) = check.report.blockers
    assert "if not len(k)" in blocker.source() and "a size" in blocker.reason


def test_branches_read_an_operand_by_the_strides_that_it_has(cpp):
    def function(x, y, m):
        copy, both = y * 1, y + x
        chosen = torch.cond(
            m.sum() > 3, lambda: both.index_put((m,), y[m]) + 1, lambda: both * len(y[~m])
        )
        return copy, both * 1, chosen * 1, chosen[m[:, 0]] * 2

    check = cpp.compile(function, fullgraph=True, lowered=False)
    for count in 2, 30:
        check(numbered([6, 8]), numbered([8, 6]).t(), torch.randperm(48).view(6, 8) < count)
