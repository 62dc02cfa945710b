"""Sorts, ranks, distinct rows, scatters and suppression."""

import math

import pytest
import torch

import nzpass
from tests.harness import CPP, REAL_DTYPES, ops_run, quick

ATEN = {
    f"aten::{op}"
    for op in (
        "sort",
        "topk",
        "median",
        "kthvalue",
        "quantile",
        "unique_dim",
        "scatter_add_",
        "scatter_reduce_",
    )
}


def assert_own_kernels(check, *inputs):
    assert not ATEN & ops_run(lambda: check.compiled(*inputs))


def arrangements(length, dtype):
    """Random, sorted, reversed, constant and few-valued, and for floats with NaN and both zeros."""
    x = torch.randn(length, dtype=torch.float64) * (
        50 if dtype.itemsize < 4 else 2.0 ** (8 * dtype.itemsize - 6)
    )
    x = x.to(dtype) if dtype.is_floating_point else x.long().to(dtype)
    yield from (
        x,
        x.sort().values,
        x.sort(descending=True).values,
        x * False,
        x[torch.arange(length) % 3],
    )
    if dtype.is_floating_point:
        special = torch.tensor([math.nan, -0.0, 0.0, math.inf, -math.inf, 1], dtype=dtype)
        yield special[torch.randint(6, [length])]
        yield special[torch.randint(1, 6, [length])]
        yield x.index_fill(0, torch.tensor([length // 3]), math.nan)


def masks(length):
    yield from (torch.rand(length) < 0.6, torch.arange(length) < 100)
    yield from (torch.arange(length) == 7, torch.zeros(length, dtype=torch.bool))


@pytest.mark.parametrize("dtype", quick([torch.float32], REAL_DTYPES), ids=str)
def test_sorts(cpp, dtype):
    def sorts(x, m):
        kept = x[m]
        first = kept.sort(stable=True, descending=True)
        return (
            kept.sort(stable=True).values,
            *kept.sort(stable=True, descending=True),
            first[0][:9],
            first[1][:9],
        )

    check = cpp.compile(sorts)
    for x in arrangements(9000, dtype):
        for m in masks(9000):
            values, *_ = check(x, m)
            assert torch.equal(values.signbit(), sorts(x, m)[0].signbit())
    assert_own_kernels(check, x, m)
    assert "first ranks" in str(check.report) or torch.__version__ < "2.13"


@pytest.mark.parametrize(
    "dtype",
    quick([torch.float32], [torch.float32, torch.float64, torch.float16, torch.int16]),
    ids=str,
)
def test_ranks(cpp, dtype):
    def ranks(x, m):
        kept = x[m]
        return (
            kept.median(),
            kept.topk(min(40, len(kept))).values,
            x.topk(9, largest=False).values,
            x.kthvalue(8999).values,
        )

    check = cpp.compile(ranks, lowered=False)
    for x in arrangements(9000, dtype):
        for m in masks(9000):
            check(x, m)
    if dtype.is_floating_point:
        assert_own_kernels(check, x, m)


@pytest.mark.parametrize("threads", quick([2], [1, 2]))
def test_ranks_among_many(cpp, threads):
    torch.set_num_threads(threads)
    check = cpp.compile(lambda x, m: (x[m].median(), x[m].topk(700).values))
    for x in arrangements(300_001, torch.float32):
        check(x, torch.rand(len(x)) < 0.9)


@pytest.mark.parametrize(
    "interpolation", quick(["linear"], ["linear", "lower", "higher", "midpoint", "nearest"])
)
def test_quantile(cpp, interpolation):
    def shares(x, m, q):
        return x[m].quantile(q, interpolation=interpolation), torch.quantile(x[m], 0.3)

    check, q = cpp.compile(shares, exact=False), torch.tensor([0, 0.01, 0.5, 0.77, 1])
    for x in [*list(arrangements(5000, torch.float32))[::7], torch.arange(5000.0) % 3]:
        for m in masks(5000):
            check.agrees(x, m, q)
    assert_own_kernels(check, x, x > 0, q)
    assert "range" in str(check.raises(x, x > 0, q + 1))
    distinct = torch.randperm(5000).float()  # among ties, the gradient may go to another
    check(distinct.requires_grad_(), x > 0, q)


def test_rows_and_gradients(cpp):
    def order(x, m):
        return (
            *x[m].sort(1, descending=True),
            *x[m].sort(0),
            *x[m].topk(3),
            *x.kthvalue(2, 0, True),
            x[m].median(),
        )

    check = cpp.compile(order, dynamic=True)
    for shape in [(9, 7), (40, 129), (3, 700), (700, 4)]:
        x = torch.randperm(math.prod(shape)).view(shape).float()
        check(x.requires_grad_(), torch.arange(shape[0]) % 3 > 0)
    check.compiled(x, mask := torch.arange(700) > 9)
    if torch.__version__ >= "2.13":  # see docs/deployment.md
        assert_own_kernels(check, x, mask)


def test_a_graph_with_no_site_is_stocks():
    report = nzpass.explain(lambda x: (x.sort().values, x.topk(2), x.median()))(torch.rand(900))
    assert not report.sites and "nzpass_" not in report.code


@pytest.mark.parametrize(
    "dtype", quick([torch.int64], [torch.int64, torch.int8, torch.bool]), ids=str
)
def test_distinct_rows(target, dtype):
    def distinct(x, m):
        both = {"return_inverse": True, "return_counts": True}
        return (
            *x[m].unique(dim=0, **both),
            *x.t().unique_consecutive(dim=1, **both),
            *x[m, 0].unique(**both),
        )

    check = target.compile(distinct, strides=False)  # torch traces them as contiguous
    for spread in (2, 50, 2**20, 2**62):
        pool = torch.randint(-spread, spread, (300, 3)) * 2
        pool[::2, 0], pool[::4, 1] = pool[0, 0], pool[1, 1]
        for m in masks(600):
            check(pool[torch.randint(300, [600])].to(dtype), m)


def test_wide_rows_other_dimensions_and_floats(cpp):
    check = cpp.compile(
        lambda x: (*x.unique(dim=1, return_inverse=True), x.float().unique(dim=0)), lowered=False
    )
    for spread in (2, 2**40):
        check(torch.randint(spread, (7, 9, 11))[:, torch.randint(9, [40])])
    assert [site.action for site in check.report.sites] == ["lowered", "fallback"]


@pytest.mark.parametrize("threads", quick([2], [1, 2]))
def test_scatters(cpp, threads):
    def pool(x, ids, base):
        distinct, inverse = ids.unique(return_inverse=True)
        places, zeros = inverse[:, None].expand_as(x), x.new_zeros(len(distinct), x.shape[1])
        return (
            zeros.index_add(0, inverse, x),
            base.scatter_add(0, ids[:, None].expand_as(x), x),
            zeros.scatter_reduce(0, places, x, "amax", include_self=False),
            base[:, 0].scatter_reduce(0, ids, x[:, 0].detach(), "amin").detach(),
            base.scatter_reduce(0, places, x.detach(), "mean", include_self=False).detach(),
        )

    torch.set_num_threads(threads)
    check = cpp.compile(pool, lowered=False)
    x, base = torch.randint(-99, 99, (9000, 19)).float(), torch.randint(9, (60, 19)).float()
    check(x.requires_grad_(), ids := torch.randint(50, [9000]), base)
    check(x.detach().index_fill(0, torch.tensor([5]), math.nan), ids, base)
    check.raises(x.detach(), ids + 20, base)
    assert check.calls("accumulate") >= 4 + threads


@pytest.mark.parametrize("dtype", quick([torch.float32], [torch.float32, torch.float64]), ids=str)
def test_suppression(cpp, dtype):
    vision = pytest.importorskip("torchvision.ops")

    def suppress(boxes, scores, m):
        return [vision.nms(boxes[m], scores[m], limit) for limit in (0.5, 1 / 3, 0.0, -1.0)]

    check = cpp.compile(suppress)
    for side in (6, 300):
        corner, size = torch.randint(side, (900, 2)), torch.randint(0, 5, (900, 2))
        boxes, scores = (
            torch.cat([corner, corner + size], 1).to(dtype),
            torch.randint(99, [900]).to(dtype),
        )
        boxes[5, 0], boxes[9, 3], scores[7] = math.nan, math.inf, math.nan
        for m in masks(900):
            check(boxes, scores, m)
    assert "torchvision::nms" not in ops_run(lambda: check.compiled(boxes, scores, m))


def test_the_suppression_kernel_equals_its_definition():
    corner = torch.randint(9, (200, 2))
    boxes = torch.cat([corner, corner + torch.randint(4, (200, 2))], 1).float()
    fast = nzpass.compile(lambda boxes, limit: torch.ops.nzpass._suppress(boxes, limit))
    for limit in torch.tensor([[0.5], [1 / 3], [0.0]], dtype=torch.float64):
        assert torch.equal(fast(boxes, limit), torch.ops.nzpass._suppress(boxes, limit))


@pytest.mark.parametrize("written", [False, True])
def test_a_count_expands_to_a_size_or_from_one(written):
    def program(x, counts):
        runs = torch.repeat_interleave(counts)
        places = runs[:, None].expand_as(x)
        again = runs.expand(2, len(x))
        if written:
            runs.sub_(runs // 2)
        return x.new_zeros(len(counts), 3).scatter_reduce(0, places, x, "amax"), again + 0

    check = CPP.compile(program, lowered=False, strides=not written)
    for counts in ([2, 0, 4], [0, 1, 0], [1, 1, 4]):
        check(torch.rand(6, 3), torch.tensor(counts))
    assert written or (
        "nzpass_accumulate" in check.report.code and "_eager" not in check.report.code
    )


@pytest.mark.parametrize("dtype", quick([torch.float32], REAL_DTYPES[1:]), ids=str)
def test_the_first_few_ranks_of_each_row(cpp, dtype):
    def first(x, m):
        rows = x.view(3, -1)
        ends = [rows.sort(stable=True, descending=down) for down in (False, True)]
        return x[m], [
            each[:, :n] * 1 for n, pair in zip((2, 16), ends, strict=True) for each in pair
        ]

    check = cpp.compile(first, dynamic=False, strides=False)
    for length in (60, 2103):
        for x in arrangements(length, dtype):
            check(x, torch.arange(length) < 5)
    assert_own_kernels(check, x, torch.arange(length) < 5)


@pytest.mark.parametrize(
    "dtype", quick([torch.float32], [torch.float64, torch.int32, torch.int64]), ids=str
)
def test_searches(cpp, dtype):
    def search(bounds, x, m):
        return (
            torch.searchsorted(bounds[m], x),
            torch.searchsorted(bounds[m], x.view(-1, 3).t(), side="right", out_int32=True),
            torch.bucketize(x[x > 0], bounds, right=True),
        )

    check = cpp.compile(search, strides=False)
    for bounds in arrangements(201, dtype):
        for m in (*masks(201), *(torch.arange(201) < n for n in (2, 3, 4, 7, 8))):
            check(bounds, torch.cat([bounds.flip(0), bounds[:30] + 1]), m)
    ran = ops_run(lambda: check.compiled(bounds, torch.cat([bounds, bounds[:30]]), m))
    assert not {"aten::searchsorted", "aten::bucketize"} & ran


def test_the_place_of_an_extreme(cpp):
    def places(x, m):
        rows = x.view(20, -1)
        return x[m], rows.argmin(1), rows.t().argmax(-1, True), rows.max(1), (rows * 2).min(0, True)

    check = cpp.compile(places, dynamic=True)
    for length in (340, 2000):
        for x in arrangements(length, torch.float32):
            check(x, torch.arange(length) < 5)
    assert sum(d.pass_name == "split_arg_reductions" for d in check.report.decisions) == 4


@pytest.mark.parametrize("dtype", [torch.int8, torch.uint8], ids=str)
def test_reductions_of_bytes(cpp, dtype):
    def reductions(x, mask):
        kept = x[mask]
        small = kept.to(dtype) * 3
        extremes = small.argmin(), small.argmax(), small.min(), small.amax(), *small.min(0)
        totals = small.sum(dtype=dtype), (small | 1).prod(dtype=dtype)
        rows = torch.stack([small, small * 0])
        truths = ~small.any(), ~rows.any(1), rows.any((0, 1), True), rows.any(()), ~rows.all(1)
        bools = (small > 0).max(), (small > 30).min(), (small > 0).sum(dtype=torch.bool)
        return kept, extremes, totals, truths, bools

    check = cpp.compile(reductions, fullgraph=True)
    for count in 5, 8, 33, 100:
        for low, high in [(1, 20), (-20, 0), (-20, 20)][: 3 if dtype.is_signed else 1]:
            check(torch.randint(low, high, [100]).float(), torch.arange(100) < count)
