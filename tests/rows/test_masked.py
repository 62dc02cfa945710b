"""The count-free rewrites: results, gradients, errors, and what the cost model chooses."""

import math
import re

import pytest
import torch
import torch.nn.functional as F
from torch.fx.experimental.proxy_tensor import make_fx

import nzpass
from tests.harness import REAL_DTYPES, numbered, quick, random_mask, relaid

LARGE = 2**16 + 77


def planted(shape, mask, dtype=torch.float32):
    """Positive where `mask` selects, and NaN, infinite, zero or negative everywhere else."""
    x = (torch.rand(shape) + 0.5).to(dtype)
    poison = torch.tensor([math.nan, math.inf, -math.inf, 0, -1], dtype=dtype)
    keep = mask[(..., *[None] * (len(shape) - mask.dim()))]
    return x.where(keep, poison[torch.randint(5, shape)])


def assert_removed(check, how=""):
    assert {site.action for site in check.report.sites} == {"removed"}, check.report
    assert all(how in site.reason for site in check.report.sites), check.report
    assert " u0" not in check.report.code
    assert check.calls("compress") == check.calls("expand") == check.calls("coordinates") == 0


def reductions(x, y, mask):
    a, b = x[mask].log(), y[mask]
    # As one result, since several would each be a piece, with the selections passed between them.
    means = (a * b).mean(), F.mse_loss(a, b), a.sum() / len(a)
    totals = torch.stack([a.sum(), a.var(), b.std(correction=0), a.logsumexp(0), *means])
    return totals, (a > 0).any(), (b > 0.6).all(), x.sum().isnan() + a.numel()


def test_reductions_of_a_small_selection(target):
    check = target.compile(reductions, exact=False, fullgraph=True)
    for count in (20, 0, 1, 63):
        mask = (torch.randperm(63) < count).view(7, 9)
        check(*(planted((7, 9), mask).requires_grad_() for _ in "xy"), mask)
    assert_removed(check)
    assert ".item()" not in check.report.code and check.report.graphs == 1


CHAINS = {
    "sum": lambda a, b: (a.log() * b).sum(),
    "mean": lambda a, b: F.smooth_l1_loss(a.exp(), b),
    "extremes": lambda a, b: a.log().max() + (a / b).amin(),
    "any": lambda a, b: (a.log() > 0.4054).any(),
    "var": lambda a, b: a.var(),
    "logsumexp": lambda a, b: a.logsumexp(list(range(a.dim()))),
    "focal": lambda a, b: (
        F.binary_cross_entropy_with_logits(a, b / 2, reduction="none") * (1 - a.sigmoid()) ** 2
    ).sum(),
    "others": lambda a, b: (
        a.rsqrt().erf() + a.pow(1.7).clamp(max=1.2) - (a - b).sign() * (b - 1).relu()
    ).sum(),
}


@pytest.mark.parametrize("name", quick(["mean", "extremes", "var"], CHAINS))
def test_a_large_selection_is_reduced_over_the_bitmap(cpp, name):
    row = (3,) if name in ("mean", "focal") else ()
    check = cpp.compile(lambda x, y, m: CHAINS[name](x[m], y[m]), {"sync_free": True}, exact=False)
    torch.set_num_threads(3)
    for density in (0.5, 0.003, 1):
        mask = random_mask(LARGE, density)
        x, y = (planted((LARGE, *row), mask) for _ in "xy")
        check(x.requires_grad_(name in ("sum", "mean")), y, mask)
    assert_removed(check, "over the bitmap")
    assert check.calls("reduce") > 0


@pytest.mark.parametrize("dtype", quick([torch.int16, torch.bfloat16], REAL_DTYPES[1:]), ids=str)
def test_every_dtype_over_the_bitmap(cpp, dtype):
    def both(x, y, mask):
        y[mask] = x[mask] * 3
        return x[mask].sum()

    check = cpp.compile(both, exact=False)
    for density in (0.5, 0.01, 0):
        x = relaid(numbered((300, 301), dtype) % 2, "sliced")
        check(x, numbered((300, 301), dtype), random_mask((300, 301), density))
    assert_removed(check, "over the bitmap")


@pytest.mark.parametrize("size", [50, LARGE])
def test_a_write_of_a_pointwise_function(cpp, size):
    def update(x, y, scale, mask):
        out = x.new_zeros(x.shape)
        out[mask] = (x[mask] * scale).log()
        y[mask] += x[mask].detach().sqrt()
        return out

    check = cpp.compile(update, exact=False)
    for density in (0.5, 0, 0.01):
        mask = random_mask(size, density)
        check(
            planted((size, 2), mask).requires_grad_(),
            numbered((size, 2)),
            torch.tensor([1.0, 2]),
            mask,
        )
    assert_removed(check)


def test_a_threshold_and_a_sum_are_one_loop(cpp):
    check = cpp.compile(lambda x, t: x[x > t].log().sum(), exact=False)
    check(relaid(numbered((7, 9)) - 20, "transposed"), torch.tensor(9))
    torch._dynamo.reset()
    check = cpp.compile(lambda x, t: x[x > t].sum())
    torch.set_num_threads(3)
    check(numbered([LARGE * 3]) % 50, torch.tensor(9))
    assert_removed(check, "on every row")
    assert (check.calls("scan"), check.calls("reduce_all")) == (0, 1)


def test_a_half_precision_mask_still_rounds_as_in_eager(target):
    check = target.compile(lambda x, y: y[x * 3 > 0.9].sum())
    check(torch.linspace(0.29, 0.31, 99).bfloat16(), numbered([99]))
    assert_removed(check)


def test_an_unselected_zero_divides_nothing(target):
    check = target.compile(lambda a, b: (a[b != 0] // b[b != 0] + a[b != 0] % b[b != 0]).sum())
    check(numbered([40], torch.int64), torch.arange(40) % 3)
    assert_removed(check)


@pytest.mark.parametrize("extreme", [torch.max, lambda t: t.amin(0)])
def test_an_empty_selection_has_no_extreme(cpp, extreme):
    check = cpp.compile(lambda x: extreme(x[x > 50]))
    check(numbered([30]))
    assert_removed(check)
    error = check.raises(torch.zeros(30))
    assert re.search(r"(?s)selects 0 places.*at least 1.*x\[x > 50\]", str(error))


def test_a_users_check_survives(cpp):
    def even(x):
        kept = x[x > 50]
        torch._check(len(kept) % 2 == 0)
        torch._check(len(kept) <= 4)
        return kept.sum()

    check = cpp.compile(even)
    check(torch.arange(45.0, 53))
    assert_removed(check)
    for last in (54, 57):
        check.raises(torch.arange(last - 8.0, last))


def test_a_count_that_is_returned_is_read_but_builds_nothing(cpp):
    check = cpp.compile(lambda x: (len(x[x > 50]), x[x > 50].sum(), x.nonzero().size(0) * 2))
    check(numbered((5, 6)))
    assert {site.action for site in check.report.sites} == {"removed"}
    assert check.calls("compress") == check.calls("coordinates") == 0


KEPT = {
    "draws random numbers": lambda x, m: F.dropout(x[m], 0.5).sum() * 0,
    "depends on the order": lambda x, m: x[m].cumsum(0).sum(),
    "compress may be faster": lambda x, m: (x[m] @ x[:64]).softmax(1).amax(1).sum(),
}


@pytest.mark.parametrize("reason", KEPT)
def test_what_keeps_its_count_says_why(cpp, reason):
    check = cpp.compile(KEPT[reason], exact=False)
    check(torch.rand(4096, 64), random_mask(4096, 0.1))
    assert [site.action for site in check.report.sites] == ["lowered"]
    assert any(reason in d.reason and not d.applied for d in check.report.decisions)


def test_a_rewritten_graph_has_finite_gradients():
    def loss(x, scale, weight, mask):
        return ((x[mask] * scale).log() @ weight).sqrt().sum() + x[mask].var()

    mask = torch.arange(9) % 2 == 0
    inputs = [planted((9, 3), mask) + 1, torch.tensor(2.0), torch.rand(3, 2)]
    rewritten = nzpass.rewrite(make_fx(loss, tracing_mode="fake")(*inputs, mask))
    assert "compress" not in rewritten.code and "_local_scalar_dense" not in rewritten.code
    inputs = [tensor.requires_grad_() for tensor in inputs]
    got, want = (torch.autograd.grad(f(*inputs, mask), inputs) for f in (rewritten, loss))
    torch.testing.assert_close(got, want)


@pytest.mark.parametrize("returned", [False, True])
def test_sizes_that_are_multiples_of_the_count(cpp, returned):
    def loss(x, labels, mask):
        logits = x[mask].view(-1, 4)
        size = logits.numel() if returned else 0
        return F.cross_entropy(logits, labels[mask].view(-1)) + logits.sigmoid().view(
            -1
        ).mean(), size

    check = cpp.compile(loss, exact=False)
    check(torch.rand(10, 3, 4, requires_grad=True), torch.randint(4, (10, 3)), random_mask(10, 0.5))
    assert {site.action for site in check.report.sites} == {"removed"}


@pytest.mark.parametrize("options", quick([{}], [{}, {"sync_free": True}]), ids=str)
def test_gradients_of_losses_over_classes(cpp, options):
    def loss(x, labels, weight, mask):
        logits, wanted = x[mask], labels[mask]
        each = F.cross_entropy(logits, wanted, weight, reduction="none", ignore_index=2)
        summed = F.nll_loss(logits, wanted, reduction="sum", ignore_index=0)
        return each.square().sum() + summed + F.cross_entropy(logits, wanted, weight)

    check, weight = cpp.compile(loss, options, exact=False), torch.rand(19)
    for density in (0.5, 0.1, 1):
        x, labels = torch.randn(19, 90).T.requires_grad_(), torch.arange(90) % 19
        check(x, labels, weight, random_mask(90, density))


def exported(function, *inputs):
    module = type("Module", (torch.nn.Module,), {"forward": lambda self, *args: function(*args)})
    return nzpass.rewrite(torch.export.export(module(), inputs)).module()


@pytest.mark.parametrize("extreme", [torch.max, lambda t: t.min(0).values])
def test_a_rewritten_extreme_of_nothing_raises(extreme):
    rewritten = exported(lambda x: extreme(x[x > 50]), numbered([30]))
    assert rewritten(numbered([30])) == extreme(numbered([30])[numbered([30]) > 50])
    with pytest.raises(RuntimeError, match="at least 1"):
        rewritten(torch.zeros(30))


def test_rewritten_casts_and_embeddings_have_eagers_gradients():
    def loss(weight, ids):
        rows = F.embedding(ids[ids < 3], weight, scale_grad_by_freq=True).sum()
        return rows + weight[weight > 9].mean(dtype=torch.float64)

    weight, ids = numbered((5, 2), torch.bfloat16).requires_grad_(), torch.arange(9) % 5
    functions = exported(loss, weight, ids), loss
    torch.testing.assert_close(*(torch.autograd.grad(f(weight, ids), weight) for f in functions))
