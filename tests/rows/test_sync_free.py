"""sync_free: the count stays on the device."""

import pytest
import torch
import torch.nn.functional as F

import nzpass
from tests.harness import numbered, ops_run, quick
from tests.rows.test_masked import planted

SYNC_FREE = {"sync_free": True}


def token_loss(x, weight, labels, mask):
    hidden = F.layer_norm(F.gelu(F.linear(x[mask], weight, weight[0])), [4], weight[1])
    return F.cross_entropy(hidden @ weight, labels[mask])


def routed(x, weight, labels, mask):
    (rows,) = torch.where(mask)
    update = (x[rows] @ weight).softmax(-1) * F.embedding(labels[rows], weight)
    out = torch.ones(4, 4, device=x.device).index_add(0, labels[mask], update)
    back = torch.zeros_like(x)
    back[mask] = update
    return out, back, torch.zeros_like(x).index_put((rows,), update * 2)


def ordered(x, weight, labels, mask):
    logits = (x[mask].view(-1, 2, 2) @ weight[:2]).flatten(1)
    picked = logits[torch.arange(len(logits), device=x.device), labels[mask]]
    return (
        picked[picked > 1].sum()
        + (x[mask].t() @ x[mask]).sum()
        + x[mask].mean(0).sum().nan_to_num()
    )


def scattered(x, weight, labels, mask):
    places = labels[mask][:, None].expand(-1, 4)
    summed = weight.scatter_add(0, places, x[mask] * weight.gather(0, places))
    return summed, weight.detach().scatter_reduce(0, places, x[mask].detach(), "amax")


PROGRAMS = {f.__name__: f for f in (token_loss, routed, ordered, scattered)}
# A layer norm of close values magnifies float32's rounding past the tolerance, in eager too.
DTYPES = {**dict.fromkeys(PROGRAMS, torch.float32), "token_loss": torch.float64}


def example(count, dtype=torch.float32):
    mask = torch.randperm(12) < count
    labels = torch.randint(4, [12]).where(mask, 10**9)
    x, weight = planted((12, 4), mask, dtype), torch.rand(4, 4, dtype=dtype)
    return x.requires_grad_(), weight.requires_grad_(), labels, mask


def assert_no_read(check, *inputs):
    assert ".item()" not in check.report.code and " u0" not in check.report.code
    assert "aten::_local_scalar_dense" not in ops_run(lambda: check.compiled(*inputs))


@pytest.mark.parametrize("name", quick(["token_loss", "routed"], PROGRAMS))
def test_results_and_gradients(target, name):
    if target.name == "portable" and name != "routed":
        pytest.skip("the rewrite is the same as for Triton")
    check = target.compile(PROGRAMS[name], SYNC_FREE, exact=False)
    for count in (7, 0, 1, 12):
        check(*example(count, DTYPES[name]))
    assert check.report.graphs == 1
    assert {site.action for site in check.report.sites} == {"removed"}
    assert_no_read(check, *(t.to(target.device) for t in example(5, DTYPES[name])))


def fixed(x, values, mask, counts):
    x[mask] += values
    return x.masked_scatter(mask, values).repeat_interleave(counts, output_size=9), x[mask].max()


def test_extremes_with_their_indices_and_padding_within_rows(cpp):
    def pooled(x, weight, labels, mask):
        return F.pad(x[mask] * weight[0], (1, 2)).repeat(1, 2)[:, 1:5].max(0), x[mask].sum(
            1
        ).argmin()

    check = cpp.compile(pooled, SYNC_FREE, exact=False)
    for count in (7, 1, 0):
        check.agrees(*example(count))


def test_errors_in_the_data_are_checked_without_a_read(cpp):
    check = cpp.compile(fixed, SYNC_FREE)
    x, values, mask, counts = (
        numbered([9]),
        numbered([3]),
        torch.arange(9) < 3,
        torch.ones(9).long(),
    )
    check(x, values, mask, counts)
    assert_no_read(check, x, values, mask, counts)
    assert "selects 6 places" in str(check.raises(x, values, ~mask, counts))
    with pytest.raises(RuntimeError, match="add up to 18"):
        check.compiled(x, values, mask, counts * 2)


def branch(x):
    return x + 1 if len(x[x > 0]) > 2 else x


REFUSED = {
    "leaves the graph": lambda x: x[x > 0] * 2,
    "no rule for": lambda x: x[x > 0].median(),
    "random numbers": lambda x: torch.rand_like(x[x > 0]).sum(),
    "as a number": lambda x: (x * 2).long().abs().bincount().sum(),
    "two counts meet": lambda x: (x[x > 0] * x[x > 1]).sum(),
    "cannot lower": lambda x: x[None].unique(dim=0).sum(),
    "Python branches": branch,
}


@pytest.mark.parametrize("reason", REFUSED)
def test_what_needs_the_count_is_refused_with_the_users_line(reason):
    with pytest.raises(nzpass.UnsupportedError, match=f"(?s){reason}.*{__file__}.*nonzero_static"):
        nzpass.compile(REFUSED[reason], options=SYNC_FREE)(torch.randn(9))


def test_disabling_the_rewrite_does_not_let_a_read_through():
    with pytest.raises(nzpass.UnsupportedError, match="sync_free"):
        nzpass.compile(
            lambda x: x[x > 0].sum(), options={**SYNC_FREE, "disable": ["remove_counts"]}
        )(torch.randn(9))


@pytest.mark.gpu
@pytest.mark.parametrize("name", PROGRAMS)
def test_a_cuda_graph_replays_with_other_counts(name):
    from torch._dynamo.utils import counters

    function, skips = PROGRAMS[name], counters["inductor"]["cudagraph_skips"]
    fast = nzpass.compile(function, options={**SYNC_FREE, "triton.cudagraphs": True})
    for count in (7, 7, 7, 0, 1, 12):
        inputs = [tensor.detach().cuda() for tensor in example(count, DTYPES[name])]
        torch.compiler.cudagraph_mark_step_begin()
        torch.testing.assert_close(fast(*inputs), function(*inputs), equal_nan=True)
    assert counters["inductor"]["cudagraph_skips"] == skips
