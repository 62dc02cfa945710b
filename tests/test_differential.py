"""Generated programs against eager."""

import pytest
import torch
from torch.fx.experimental.proxy_tensor import make_fx
from torch.fx.experimental.symbolic_shapes import GuardOnDataDependentSymNode

import nzpass
from tests import differential
from tests.harness import quick, without_code_generation
from tests.programs import control_flow, count_free
from tests.rows.test_masked import planted


def count_free_inputs(rows, count):
    mask = torch.randperm(rows) < count
    x, y = (planted((rows, 4), mask, torch.float64).requires_grad_() for _ in "xy")
    w = torch.rand(4, 4, dtype=torch.float64).add(0.1).requires_grad_()
    return x, y, w, torch.randint(1, 5, [rows]).where(mask, 0), mask


@pytest.mark.parametrize("seed", quick([0, 24], range(90)))
def test_count_free_programs_with_nan_and_inf_in_unselected_places(cpp, seed):
    sync_free, rows = seed % 3 == 0, 9000 if seed % 3 == 2 else 11
    program = count_free(seed, row_wise=sync_free)
    print(program.source)
    check = cpp.compile(program, {"sync_free": sync_free}, exact=False, fullgraph=True)
    for count in (rows // 2, 0, 1, rows):
        check(*count_free_inputs(rows, count))
    assert check.report.graphs == 1
    assert not sync_free or ".item()" not in check.report.code


@pytest.mark.parametrize("seed", quick(range(3), range(150)))
def test_count_free_programs_through_rewrite(cpp, seed):
    program = count_free(seed, row_wise=True)
    print(program.source)
    try:
        traced = make_fx(program, tracing_mode="fake")(*count_free_inputs(11, 5))
    except GuardOnDataDependentSymNode:
        pytest.skip("make_fx cannot trace it")
    # The traced graph is the oracle: from torch 2.14, make_fx loses a detach.
    rewritten = nzpass.rewrite(traced)
    for count in (5, 0, 1, 11):
        inputs = count_free_inputs(11, count)
        got, want = (cpp.compile(program)._run(f, inputs) for f in (rewritten, traced))
        torch.testing.assert_close(got, want, equal_nan=True)


@pytest.mark.parametrize("seed", quick(range(2), range(300)))
def test_programs_from_the_whole_family(seed):
    differential.check(seed)


def test_a_program_that_overwrites_the_mask_that_a_cond_has_saved():
    with without_code_generation():
        differential.check(213)


def fixes_a_count_in_pieces(x, mask):
    kept = x[mask].square()
    torch._check(len(kept) > 0)
    doubled = x[mask].detach() * 2
    assert len(doubled) <= 1
    return kept.sum(), doubled.sum(), x * 2


def takes_at_most_one(x, mask):
    kept = x[mask]
    assert len(kept) <= 1
    return kept * 2


def writes_what_nothing_reads(x, mask):
    unused = x.clone()
    unused[:3] = x[mask][:3]
    return x * 2


@pytest.mark.parametrize(
    ("function", "good", "bad", "error"),
    [
        (fixes_a_count_in_pieces, 1, 4, AssertionError),
        (takes_at_most_one, 1, 2, AssertionError),
        (writes_what_nothing_reads, 5, 0, RuntimeError),
    ],
)
def test_an_error_that_no_result_depends_on(function, good, bad, error):
    x, fast = torch.randn(9, requires_grad=True), nzpass.compile(function)
    with without_code_generation():
        mask = torch.arange(9) < good
        torch.testing.assert_close(fast(x, mask), function(x, mask))
        with pytest.raises(error):
            fast(x, torch.arange(9) < bad)


@pytest.mark.parametrize("first", quick([1000], range(1000, 3000, 20)))
def test_more_of_them_without_code_generation(first):
    with without_code_generation():
        for seed in range(first, first + 20):
            differential.check(seed)


@pytest.mark.parametrize("first", quick([0], range(0, 400, 10)))
def test_programs_with_loops_and_branches(first):
    with without_code_generation():
        for seed in range(first, first + 10):
            differential.check(seed, control_flow)


@pytest.mark.slow
@pytest.mark.parametrize("seed", range(1000, 1040))
def test_some_of_them_compiled(seed):
    differential.check(seed, control_flow)


def test_a_branch_does_not_fix_a_count_of_at_most_one():
    def function(x, mask):
        kept = x[mask]
        assert len(kept) <= 1
        return torch.cond(mask.any(), lambda: kept.max(), lambda: kept.sum())

    x, fast = torch.randn(9), nzpass.compile(function)
    with without_code_generation():
        for mask in torch.arange(9) < 0, torch.arange(9) < 1:
            assert fast(x, mask) == x[mask].sum()


def test_the_graph_breaks_at_a_tracked_write_that_runs_in_eager():
    def function(x, mask, buffer):
        least = x[mask].argmin()
        buffer[:3] = (x * 2)[mask][:3]
        return least, buffer + 1

    x, fast = torch.randn(9, requires_grad=True), nzpass.compile(function)
    with without_code_generation():
        fast(x, torch.arange(9) < 5, torch.zeros(4))
        with pytest.raises(IndexError):
            fast(x, torch.arange(9) < 0, torch.zeros(4))
