"""Predicates evaluated inside the scan select exactly what eager selects."""

import pytest
import torch

from tests.harness import REAL_DTYPES, numbered, random_mask, relaid

FLOATS = [dtype for dtype in REAL_DTYPES if dtype.is_floating_point]
INTEGERS = [dtype for dtype in REAL_DTYPES[1:] if not dtype.is_floating_point]


def awkward(dtype, size=2300):
    """Random values, the dtype's extremes, and neighbours of the constants that the tests use."""
    if dtype.is_floating_point:
        special = [0.0, -0.0, 0.1, 0.3, 1.0, float("nan"), float("inf"), -float("inf")]
        values = torch.cat([torch.tensor(special * 4), torch.randn(size - 32)])
        values[-600:] = torch.linspace(0.09, 0.31, 600)
        return values[torch.randperm(size)].to(dtype)
    limits = torch.iinfo(dtype)
    special = torch.tensor([limits.min, limits.max, 0, 1] * 8, dtype=dtype)
    return torch.cat([special, torch.randint(-130, 130, (size - 32,)).to(dtype)])[
        torch.randperm(size)
    ]


def assert_fused(check, scans):
    fused = [d.applied for d in check.report.decisions if d.pass_name == "fuse_predicates"]
    assert fused == [True] * scans
    assert "torch.bool" not in check.report.code.partition("def call(")[2].partition("return")[0]


@pytest.mark.parametrize("dtype", FLOATS, ids=str)
def test_floating_point(target, dtype):
    def select(x, y):
        masks = (
            ((x > 0.1) & (x <= 0.3)) | (x == y) | x.isnan(),
            ((x * 0.7 + 0.1 < y / 3) ^ ((x - y).abs() >= -x)) & x.isfinite(),
            torch.logical_and(x, ~(x**2 / y > 0.3)) != y.isinf(),
        )
        return [mask.nonzero() for mask in masks]

    check = target.compile(select)
    check(awkward(dtype), awkward(dtype))
    assert_fused(check, 3)


@pytest.mark.parametrize("dtype", INTEGERS, ids=str)
def test_integers_wrap_as_in_eager(target, dtype):
    if target.name == "cuda-portable" and dtype == torch.int16:
        pytest.skip("in Inductor's own kernels, ptxas does not wrap -(-32768) round")

    def select(x, y):
        masks = (
            ((x + 1 > x) & (x * y != 6) & (-x).abs().ge(y - 3)) ^ (x % 3 == 1),
            ((x & 4).bool() | (x == 1000) | (x < -1)) ^ (y > 0.5) ^ (x / 2 > 7),
        )
        return [mask.nonzero() for mask in masks]

    check = target.compile(select)
    check(awkward(dtype), awkward(dtype))
    assert_fused(check, 2)


def test_operands_of_different_dtypes(target):
    def select(half, double, byte, wide, keep, limit):
        mask = (half > double) ^ (byte < wide) ^ keep ^ (half <= limit) ^ (double.half() == half)
        return (mask ^ (byte * half > 0.3) ^ (wide.to(torch.int8) > 0)).nonzero()

    check = target.compile(select)
    dtypes = torch.float16, torch.float64, torch.uint8, torch.int64
    limit = torch.tensor(0.1, dtype=torch.float64)  # 0-d, so it is rounded to half
    check(*map(awkward, dtypes), random_mask(2300, 0.5), limit)
    assert_fused(check, 1)


@pytest.mark.parametrize("dtype", [torch.bfloat16, torch.float32, torch.float64], ids=str)
def test_functions(target, dtype):
    if target.name == "emulated" and dtype == torch.float64:
        pytest.skip("libdevice reduces an angle in local memory, which is not emulated")

    def select(x):
        mask = (x.sigmoid() > 0.7) ^ (x.exp() > 3) ^ (x.log() < 0.5) ^ (x.sqrt() > 1.3)
        return x[mask ^ (x.sin() > 0.5) ^ (x.cos() > 0.5) ^ (x.tanh() < -0.5)]

    # On a coarse grid, no value is within a rounding error of a threshold.
    target.compile(select)((torch.randint(-12, 13, (2300,)) / 4).to(dtype))


@pytest.mark.parametrize("layout", ["contiguous", "transposed", "sliced"])
def test_broadcast_operands(target, layout):
    check = target.compile(lambda x, row, column, t: x[((x > row) & (column < 60)) | (x < t)])
    x = relaid(numbered((37, 75)), layout)
    check(x, numbered([75]), numbered((37, 1)), torch.tensor(9.0))
    assert_fused(check, 1)


def test_thresholds_that_change(target):
    check = target.compile(lambda x, t, n: (x[x > t], x[x > n], x[x > x.shape[0]]), dynamic=True)
    for size, threshold, limit in [(90, 20.5, 30), (70, 7.25, 40), (50, 99.0, 3)]:
        check(numbered([size]), threshold, limit)
    assert check.report.graphs <= 2


def test_mask_that_is_also_needed_is_unpacked(target):
    def select(x):
        mask = x * 2 > 77
        return x[mask], mask, torch.where(mask, x, 0), x.view(-1)[mask.view(-1)]

    check = target.compile(select, dynamic=True)
    for shape in [(37, 75), (8, 8), (3, 5)]:
        check(numbered(shape).requires_grad_())


def test_mask_that_is_needed_in_another_layout_keeps_it(target):
    check = target.compile(lambda x: (x[(mask := x > 50)], mask))
    check(numbered((37, 75)).t())
    assert any("not contiguous" in d.reason for d in check.report.decisions)


def test_other_operations_become_operands(target):
    check = target.compile(lambda x: (x[x.sum(1) > 340], x[(x > 110).any(1)], x[x.floor() > 9]))
    check(numbered((70, 6)))
    assert any("cannot evaluate" in d.reason for d in check.report.decisions)


def test_long_predicate(target):
    def select(x):
        mask = x == 0
        for number in range(1, 80, 2):
            mask = mask | (x == number)
        return x[mask]

    target.compile(select)(numbered([500], torch.int32))


def test_a_gather_from_a_mask_fuses(cpp):
    check = cpp.compile(lambda keep, edges: edges[:, keep[edges[0]] & keep[edges[1].int() - 50]])
    keep = torch.rand(50) < 0.7
    check(keep, torch.randint(50, (2, 3001)))
    assert "cpp_fused" not in check.report.code
    with pytest.raises(IndexError, match="out of bounds"):
        check.compiled(keep, torch.full((2, 3001), 50))


def test_a_long_mask_that_is_stored_is_written_from_bits(cpp):
    def step(x, y, active):
        x[active] += 1
        active[active.clone()] = x[active] < 50
        return (y > 30) & (y < 90), x[active], active.any(), (y > 0).all(), (y > 7).sum()

    check = cpp.compile(step, {"disable": ["remove_counts"]})
    check(numbered([9000]), numbered([9000]), torch.arange(9000) % 3 > 0)
    assert check.calls("unpack") > 0 and check.calls("compress") == 2
    assert check.calls("scan") >= 4
