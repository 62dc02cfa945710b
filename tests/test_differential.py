"""Generated programs against eager."""

import re

import pytest
import torch
from torch.fx.experimental.proxy_tensor import make_fx
from torch.fx.experimental.symbolic_shapes import GuardOnDataDependentSymNode

import nzpass
from tests.harness import quick, random_mask, relaid
from tests.programs import count_free, whole_family
from tests.test_removal import planted


def count_free_inputs(rows, count):
    mask = torch.randperm(rows) < count
    x, y = (planted((rows, 4), mask, torch.float64).requires_grad_() for _ in "xy")
    w = torch.rand(4, 4, dtype=torch.float64).add(0.1).requires_grad_()
    return x, y, w, torch.randint(1, 5, [rows]).where(mask, 0), mask


@pytest.mark.parametrize("seed", quick([*range(5), 24], range(90)))
def test_count_free_programs_with_nan_and_inf_in_unselected_places(cpp, seed):
    sync_free, rows = seed % 3 == 0, 9000 if seed % 3 == 2 else 11
    program = count_free(seed, row_wise=sync_free)
    print(program.source)
    check = cpp.compile(program, {"sync_free": sync_free}, exact=False, fullgraph=True)
    for count in (rows // 2, 0, 1, rows):
        check(*count_free_inputs(rows, count))
    assert check.report.graphs == 1
    assert not sync_free or ".item()" not in check.report.code


@pytest.mark.parametrize("seed", quick(range(12), range(150)))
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


@pytest.mark.parametrize("seed", quick([*range(1, 6), 53], range(500)))
def test_programs_from_the_whole_family(cpp, seed):
    program = whole_family(seed)
    print(program.source)
    # Autograd could not save what a later line changes, nor write gradients into an input.
    training = seed % 2 and not re.search(r"t = buffer|mask\[0\] =|ids == 1\] =", program.source)
    # After a write in place, torch.compile does not keep the strides of a temporary.
    check = cpp.compile(program, lowered=False, strides=False)
    for density in (0.5, 0, 1, 0.03):
        x, y, buffer = (torch.randint(-5, 6, (6, 8)).float() for _ in range(3))
        x, y = (t.requires_grad_(bool(training)) for t in (x, relaid(y, "transposed")))
        check(x, y, torch.randint(5, (6, 8)), random_mask((6, 8), density), buffer)
    assert all(site.action != "fallback" for site in check.report.sites)
