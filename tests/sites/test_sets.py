"""isin and the unique functions against eager, on every kind of kernel."""

import math

import pytest
import torch

from tests.harness import REAL_DTYPES, numbered, quick, relaid

NUMBERS = REAL_DTYPES[1:]


def drawn(size, spread, dtype):
    """Values from a pool of 300, so that they repeat; `spread` is the widest gap in it."""
    pool = torch.Generator().manual_seed(1)
    pool = (torch.randint(-150, 150, [300], generator=pool) * spread).to(dtype)
    return pool[torch.randint(300, [size])]


@pytest.mark.parametrize("dtype", quick([torch.int64, torch.float32], NUMBERS), ids=str)
def test_isin_by_chain_table_and_hash(target, dtype):
    check = target.compile(lambda x, members: torch.isin(x, members), dynamic=True)
    for spread in (1, 7_000_003, 2**55 + 1):
        for size in (2, 8, 9, 17, 200):
            check(drawn(1100, spread, dtype), drawn(size, spread, dtype))
    assert check.report.graphs == 1


def test_isin_at_the_ends_of_the_integers(target):
    check = target.compile(lambda x, members: torch.isin(x, members))
    low, high = -(2**63), 2**63 - 1
    x = torch.tensor([low, low + 1, low + 40, -1, 0, 1, 2**32, high - 40, high - 1, high])
    steps = torch.arange(20)
    for members in (low + steps, high - steps, steps - 10, torch.tensor([low, high] * 10)):
        check(x, members)


@pytest.mark.parametrize("dtype", quick([torch.float32], NUMBERS[5:]), ids=str)
def test_nan_matches_nothing_and_minus_zero_matches_zero(target, dtype):
    check = target.compile(lambda x, members: torch.isin(x, members), dynamic=True)
    x = torch.tensor([0.0, -0.0, math.nan, math.inf, 40, 41, -math.inf], dtype=dtype)
    for size in (4, 64):
        members = -torch.arange(size, dtype=dtype)
        members[1::2], members[2] = math.nan, 40
        assert check(x, members).tolist() == [True, True, False, False, True, False, False]
        assert not check(x, torch.full_like(members, math.nan)).any()


def test_isin_forms_and_promotion(target):
    def forms(ids, halves, few):
        return (
            torch.isin(ids.t(), halves, invert=True),
            torch.isin(ids[0], few, assume_unique=True),
            torch.isin(ids, 8.0),
            torch.isin(ids.to(torch.uint8), 264, invert=True),
            torch.isin(2**24 + 1, few + 2**24),
            torch.isin(halves, few[0]),
            torch.isin(ids, few[:0]),
            torch.isin(ids[:0], few),
        )

    halves = relaid(torch.arange(40.0).view(5, 8) / 2, "sliced")
    target.compile(forms)(numbered((6, 9), torch.int64), halves, torch.tensor([8, 0, 15]))


def test_the_isin_op_takes_a_few_members_that_are_not_contiguous():
    found = torch.ops.nzpass.isin(torch.arange(4, 8), torch.arange(6).view(2, 3).t())
    assert found.tolist() == [True, True, False, False]


def test_isin_fuses_into_a_scan(target):
    check = target.compile(lambda x, ids, members: x[torch.isin(ids + 1, members) & (x > 9)])
    check(numbered([3000]).requires_grad_(), drawn(3000, 1, torch.int64), drawn(90, 1, torch.int32))
    assert check.calls("unpack") == 0
    assert any(d.applied and d.pass_name == "fuse_predicates" for d in check.report.decisions)


def every_unique(x):
    return (
        x.unique(),
        x.unique(sorted=False, return_inverse=True, return_counts=True),
        x.unique_consecutive(return_inverse=True, return_counts=True),
    )


@pytest.mark.parametrize("dtype", quick([torch.int64, torch.float32], REAL_DTYPES), ids=str)
def test_unique(target, dtype):
    check = target.compile(every_unique, dynamic=True)
    for size, spread in [(2, 1), (1025, 1), (2100, 7_000_003), (2048, 2**55 + 1), (70, 0)]:
        x = drawn(size, spread, dtype)
        check(x)
        check(x.sort().values)
    assert check.report.graphs == 1


def test_unique_keeps_each_nan_and_one_zero(target):
    x = torch.tensor([math.nan, -0.0, 0.0, -math.inf, -math.nan, math.nan, 1, math.inf, 1])
    target.compile(every_unique)(x)


@pytest.mark.parametrize("shape", quick([(7, 9), (0, 3)], [()]), ids=str)
def test_unique_of_other_shapes(target, shape):
    target.compile(every_unique)(relaid(numbered(shape, torch.int64) // 30, "transposed"))


def test_unique_of_a_selection(cpp):
    check = cpp.compile(lambda x: every_unique(x[x > 50]))
    for scale in (1, 0):
        check(numbered([300], torch.int64) * scale)


def test_unique_of_a_tensor_that_needs_a_gradient_runs_in_eager(cpp):
    x = numbered([9]).requires_grad_()
    distinct = torch.compile(lambda x: (x * 2).unique() + 1, backend="nzpass")(x)
    torch.testing.assert_close(distinct, (x * 2).unique() + 1)
