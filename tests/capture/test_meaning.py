"""The programs of tests/meaning.py, and what keeping their meaning may not cost."""

import pytest
import torch
import torch.nn.functional as F

import nzpass
from tests import meaning, rewritten
from tests.harness import EAGER_OPS, numbered, ops_run, quick, without_code_generation

MASK = torch.arange(6) % 3 > 0
WHOLE = [name for name in meaning.CASES if name not in meaning.BREAKS]


def compare(cpp, name, fullgraph):
    function, inputs = meaning.CASES[name]()
    check = cpp.compile(function, exact=False, lowered=False, strides=False, fullgraph=fullgraph)
    assert None in [check.agrees(*arguments) for arguments in inputs]
    assert "its graph fails to compile" not in str(check.report)


@pytest.mark.parametrize("name", meaning.CASES)
def test_case(cpp, name):
    compare(cpp, name, fullgraph=False)


@pytest.mark.parametrize("name", WHOLE)
def test_case_as_one_graph(cpp, name):
    if name == "distinct_columns" and torch.__version__.startswith("2.12"):
        pytest.skip("this torch cannot call ATen for an op that has a decomposition")
    if name == "floats_that_are_not_numbers" and torch.__version__ < "2.13":
        with pytest.raises(nzpass.UnsupportedError, match="may be NaN"):
            compare(cpp, name, fullgraph=True)
        return
    compare(cpp, name, fullgraph=True)


@pytest.mark.parametrize("name", meaning.SCENARIOS)
def test_scenario(name):
    function, use = meaning.SCENARIOS[name]()
    torch.testing.assert_close(use(nzpass.compile(function)), use(function))


@pytest.mark.parametrize("dynamic", [False, True])
def test_one_loss_that_uses_counts_as_sizes_is_one_graph(cpp, dynamic):
    def loss(x, labels, m):
        kept, count = x[m], int(m.sum())
        pairs = (kept @ kept.t()).view(count * count) * x.new_ones(len(kept) ** 2)
        hardest = kept[:, 0].topk(int(len(kept) * 0.5)).values
        return F.cross_entropy(kept, labels[m]) + (pairs.sum() + hardest.sum()) / max(count, 1.0)

    with without_code_generation():
        check = cpp.compile(loss, exact=False, lowered=False, dynamic=dynamic)
        for count in (4, 1, 6):
            check(torch.randn(6, 3).requires_grad_(), torch.arange(6) % 3, torch.arange(6) < count)
    assert check.report.graphs == 1 and not check.report.blockers
    assert not [each for each in check.report.decisions if each.pass_name == "results"]


@pytest.mark.parametrize("options", [{}, {"sync_free": True}], ids=str)
def test_each_piece_has_its_kernels(cpp, options):
    def losses(x, y, m):
        kept = x[m].sin()
        return (kept * y[m]).sum(), kept.sqrt().mean()

    check = cpp.compile(losses, options, exact=False, dynamic=True)
    for rows in (6, 9):
        x, y = (torch.randn(rows, 3).requires_grad_() for _ in range(2))
        check(x, y, torch.arange(rows) % 3 > 0)
    (decision,) = (each for each in check.report.decisions if each.pass_name == "results")
    assert check.report.graphs == 1 and "pieces" in decision.reason


def test_a_graph_with_a_handler_runs_its_kernels_until_it_fails():
    function, _ = meaning.unseen_handler()
    fast, x = nzpass.compile(function, fullgraph=True), numbered([30])
    assert fast(x) == function(x) and not EAGER_OPS & ops_run(lambda: fast(x))
    assert fast(-x) == 0


@torch.library.custom_op("tests::noted", mutates_args=())
def noted(x: torch.Tensor) -> torch.Tensor:
    return x.clone()


noted.register_fake(torch.empty_like)


def caught(x, m):
    try:
        return noted(x)[m].max()
    except RuntimeError:
        return None


REFUSED = {
    "rounded several times": lambda x, m: x * int(len(x[m]) * 0.1 * 3),
    "pow of these numbers": lambda x, m: x * 2 ** len(x[m]),
    "depends on the data": lambda x, m: (x * 2).set_(x[m]),
    "has a handler": caught,
}


@pytest.mark.parametrize("reason", REFUSED)
def test_fullgraph_refuses_what_is_not_proved_with_its_line(reason):
    with pytest.raises(nzpass.UnsupportedError, match=rf"(?s){reason}.*line \d+\n.*\[m\]"):
        nzpass.compile(REFUSED[reason], fullgraph=True)(numbered([6]), MASK)


def test_a_graph_that_cannot_run_again_still_names_its_line():
    fast = nzpass.compile(lambda x, m: noted(x)[m].max(), fullgraph=True)
    with pytest.raises(RuntimeError, match=r"noted\(x\)\[m\]"):
        fast(numbered([6]), MASK & False)


@pytest.mark.parametrize("first", quick([0], range(0, 20_000, 200)))
def test_rewritten_loops_and_branches_do_what_the_function_does(first):
    taken = [kind for seed in range(first, first + 200) for kind in rewritten.check(seed)]
    assert taken.count("loops") > 150 and taken.count("branches") > 30
