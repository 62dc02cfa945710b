"""sync_free where the order of the selected rows matters."""

import re

import pytest
import torch
import torch.nn.functional as F
from torch import nn

from tests.emulation import DeviceAssert
from tests.harness import EMULATED, quick, without_code_generation
from tests.programs import function_of
from tests.rows.test_masked import planted
from tests.rows.test_sync_free import SYNC_FREE

# Of vectors x and y, rows r and integers n, which are NaN or huge outside the masks m and k.
EXPRESSIONS = """
x[m].cumsum(0).square().sum()
(x[m].sort().values * torch.arange(len(x[m]), device=x.device)).sum()
x[m].topk(3).values
torch.cat([x[m], y[k]]).cumsum(0).sin().sum()
(n[m].unique() ** 2).sum(), len(n[m].unique()) * y.new_ones(())
y.nan_to_num(0, 0, 0).masked_scatter(m, x[m].flip(0))
x[m].topk(min(2 * len(y[k]), len(x[m]))).values.sum()
x[m].sort(descending=True).values[: 2 * int(k.sum())].sum()
y[m & k][x[m & k].argsort()].cumsum(0).sum()
x[m].topk(2, largest=False)
x[m].sort().values[1:4].sum(), x[m][-2:].sum(), x[m][1::2].sum()
x[m][0] * x[m][-1]
(x[m][1:] - x[m][:-1]).square().sum()
r[m].cumsum(0).square().sum(0), r[m].sort(0).values[:2].sum(0)
r[m].t().flatten().cumsum(0).sum()
r[m].flatten().topk(4).values
r[m].t().sort(1).values[:, :2].sum(1)
torch.cat([r[m], r.new_ones(2, 3), r[m] * 2]).softmax(0).square().sum()
torch.cat([x[m], y[k]]).max(), torch.cat([x[m], y[k]]).argmin()
torch.cat([x[m], y[k]]).mean()
F.pad(x[m], (1, 2), value=3).cumsum(0).sum()
x[m][x[m] > 1].cumsum(0).sum()
x[m][x[m] > 1].sort().values[:2].sum()
(lambda u, i, c: ((u * c).sum(), (u[i] * x[m]).sum(), (c * c).sum()))(*n[m].unique(return_inverse=True, return_counts=True))
(lambda u, c: (u * c * c).sum())(*n[m].unique_consecutive(return_counts=True))
n.clamp(max=9).unique(return_inverse=True)[1]
x[m].detach().unique().cumsum(0).sum()
x[m].masked_scatter(x[m] > 1, y.nan_to_num(0, 0, 0)).cumsum(0).sum()
torch.zeros_like(x).masked_scatter(k, x[m])
torch.zeros_like(x).index_put((m,), x[m].cumsum(0))
torch.zeros_like(x).index_put((k,), x[m].sort().values)
torch.isin(n, n[m]), torch.isin(n[m], n[k]).sum()
(x[m] > 1).count_nonzero()
x[m][n[k] % 2].sum()
x[m][: int(k.sum())].sum(), torch.ones(12, device=x.device)[: k.sum()].sum()
r[m][torch.cat([(x[m] > 1).nonzero()[:, 0], (x[m] < 0.8).nonzero()[:, 0]])].square().sum()
x[m].detach().cumprod(0).sum()
sum(p.sum() * i for i, p in enumerate(torch.cat([x[m], y[k]]).cumsum(0).split([len(x[m]), len(y[k])])))
x[m].log().mul(0).sub(torch.inf).topk(2).indices.lt(len(x[m])).all()
""".strip().splitlines()  # noqa: E501


def inputs(selected, others):
    m, k = torch.randperm(12) < selected, torch.randperm(12) < others
    x, y, r = planted((12,), m), planted((12,), k), planted((12, 3), m)
    n = torch.randint(5, [12]).where(m | k, 10**9)
    return x.requires_grad_(), y.requires_grad_(), r.requires_grad_(), n, m, k


def check_expression(target, expression, **arguments):
    program = function_of(f"<{expression}>", "x, y, r, n, m, k", [f"return {expression}"])
    check = target.compile(program, SYNC_FREE, exact=False, **arguments)
    accepted = 0
    for counts in [(7, 3), (0, 0), (1, 1), (12, 12), (4, 4), (2, 9), (5, 0), (0, 3)]:
        given = inputs(*counts)
        try:
            program(*given)
        except (RuntimeError, IndexError):
            if target.device == "cpu":  # on a GPU, the assert ends the process
                with pytest.raises((RuntimeError, IndexError, DeviceAssert)):
                    check.compiled(*given)
        else:
            accepted += 1
            check(*given)
    assert accepted > 1 and (check.report.graphs == 1 or arguments.get("dynamic"))
    return check


@pytest.mark.parametrize("expression", quick(EXPRESSIONS[4:9:4], EXPRESSIONS))
def test_results_and_gradients(target, expression):
    if target.name == "portable":
        pytest.skip("the rewrite is the same for every back end")
    if torch.__version__ < "2.12" and re.search(r"[])s]\[[^]]*:", expression):
        pytest.skip("a limit of this torch, listed in docs/deployment.md")
    check = check_expression(target, expression)
    assert ".item()" not in check.report.code


@pytest.mark.parametrize("dynamic", quick([False], [False, True]))
@pytest.mark.parametrize("expression", quick(EXPRESSIONS[1::2], EXPRESSIONS))
def test_without_code_generation(cpp, expression, dynamic):
    if torch.__version__ < "2.13" and ".values[:" in expression:
        pytest.skip("a limit of this torch, listed in docs/deployment.md")
    with without_code_generation():
        check_expression(cpp, expression, lowered=False, dynamic=dynamic)


def detection_loss(logits, offsets, anchors, truth, labels):
    """Matches anchors to the real boxes, and mines three hard negatives for each positive."""
    boxes, classes = truth[labels > 0], labels[labels > 0]
    distance, match = (anchors[:, None] - boxes).abs().sum(-1).min(1)
    positive = distance < 0.9
    wanted = torch.zeros_like(match)
    wanted[positive] = classes[match[positive]]
    each = F.cross_entropy(logits, wanted, reduction="none")
    found, negatives = each[positive], each[~positive]
    hardest = negatives.topk(min(3 * len(found), len(negatives))).values
    box_loss = F.smooth_l1_loss(offsets[positive], boxes[match[positive]], reduction="sum")
    return (torch.cat([found, hardest]).sum() + box_loss) / max(len(found), 1)


@pytest.mark.slow
def test_a_detection_loss_trains_with_no_host_read(gpu):
    check = EMULATED.compile(detection_loss, {**SYNC_FREE, "triton.cudagraphs": True}, exact=False)
    for real, far in [(3, 0), (1, 0), (6, 0), (2, 9)]:
        logits, offsets = torch.randn(300, 5).requires_grad_(), torch.randn(300, 4).requires_grad_()
        labels = torch.randint(1, 5, [6]) * (torch.randperm(6) < real)
        check(logits, offsets, torch.rand(300, 4) * 2 + far, planted((6, 4), labels > 0), labels)
    assert gpu.reads == 0 and gpu.graphs > 0 and check.report.graphs == 1


def test_a_mixture_of_experts_trains_with_no_host_read(gpu):
    router = nn.Linear(8, 3)
    experts = nn.ModuleList(
        nn.Sequential(nn.Linear(8, 6), nn.GELU(), nn.Linear(6, 8)) for _ in "abc"
    )

    def step(x, target):
        weight, choice = router(x).softmax(-1).topk(2)
        out = torch.zeros_like(x)
        for number, expert in enumerate(experts):
            token, slot = torch.where(choice == number)
            out.index_add_(0, token, expert(x[token]) * weight[token, slot, None])
        return F.mse_loss(out, target)

    check = EMULATED.compile(step, {**SYNC_FREE, "triton.cudagraphs": True}, exact=False)
    parameters = [*router.parameters(), *experts.parameters()]
    for bias in (0, -99):  # with the second, one expert gets no token
        router.bias.data[0] = bias
        given = torch.randn(40, 8).requires_grad_(), torch.randn(40, 8)
        check(*given)
        got, want = (torch.autograd.grad(f(*given), parameters) for f in (check.compiled, step))
        torch.testing.assert_close(got, want)
    assert gpu.reads == 0 and gpu.graphs > 0 and check.report.graphs == 1
