"""Generated programs that compute every row and use only some, and near misses that need them all.

    python -m tests.chains FIRST LAST [--no-codegen]

In each, `h` is [batch, length, width]. The prelude ends in the first matrix product.
"""

import contextlib
import random
import sys
import traceback
from unittest import mock

import torch
from torch.utils.checkpoint import checkpoint

from nzpass.passes import costs
from tests.harness import CPP, without_code_generation
from tests.programs import function_of

BATCH, LENGTH, WIDTH = 3, 8, 6
STARTS = [
    "h = F.linear(x, w, w[0])",
    "h = x @ w",
    "h = (x.reshape(-1, 6) @ w.T).view(x.shape)",
    "h = F.embedding(ids, w) @ w + x",
    "h = torch.einsum('btk,kj->btj', x, w)",
    "h = (x[:, :1] * x[:1]) @ w",
    "h = x[0, :, :4].expand(len(x), -1, -1), x[:, :1, 4:].repeat(1, x.shape[1], 1)\n"
    "h = torch.cat(h, 2) @ w",
    "h = F.conv1d(x.transpose(1, 2), w[..., None], w[1]).transpose(1, 2)",
    "h = x.cumsum(1) @ w",
]
WITHIN_A_ROW = [
    "h = F.gelu(h) @ w",
    "h = h + F.linear(h.tanh(), w)",
    "h = F.layer_norm(h, (6,), w[0], w[1])",
    "h = h * h.square().mean(-1, keepdim=True).add(1).rsqrt()",
    "h = h.softmax(-1) - h.cumsum(2)",
    "h = F.relu(h * 2, inplace=True)",
    "h = h + 1; h.mul_(x); h += 2",
    "h = torch.cat([h[..., 2:], x[..., :2]], -1)",
    "a, b = h.chunk(2, -1); h = torch.stack([b, a.sin()], -1).flatten(2)",
    "h = h.view(*h.shape[:2], 2, 3).transpose(2, 3).reshape(h.shape)",
    "h = h.transpose(0, 1).contiguous().sigmoid().transpose(0, 1)",
    "h = h.flatten(0, 1).cos().unflatten(0, x.shape[:2])",
    "h = h * (x > 0).float() * x[0] + x[:, :1]",
    "h = h - h.gather(2, ids[..., None]) + w[ids]",
    "h = h + h.max(-1, keepdim=True).values + torch.zeros_like(h)",
    "h = h.sort(-1).values.flip(-1)",
    "h = h - h.logsumexp(-1, True) + h.var(-1, keepdim=True) + x.std(2)[..., None]",
    "h = F.pad(h, (1, 1))[..., 2:] + h.topk(2).values.sum(-1, keepdim=True)",
    "h = F.glu(torch.cat([h, x], -1)) + h.median(-1).values[..., None]",
    "h = F.rms_norm(h, (6,), w[0]).scatter(2, ids[..., None], 0.0)",
    "h = F.normalize(h, dim=-1)",
    "h = F.batch_norm(h.transpose(1, 2), w[0].detach(), w[1].detach().exp(), w[2]).transpose(1, 2)",
    "h = F.dropout(h, 0.5, training=False)",
    "h = h * h.detach().sigmoid()",
    "with torch.no_grad(): g = h.tanh() @ w\nh = h * g",
    "h = checkpoint(lambda t: t.sin() @ w, h, use_reentrant=False)",
]
# After one of these, the products before it have to run on every row.
NEAR_MISSES = [
    "h = F.batch_norm(h.transpose(1, 2), None, None, training=True).transpose(1, 2)",
    "h = F.scaled_dot_product_attention(h, h, h)",
    "h = h - h.mean(1, keepdim=True)",
    "h = h.cumsum(1).cumsum(0)",
    "h = h.roll((1, 1), (0, 1))",
    "h = h.transpose(1, 2).reshape(h.shape).transpose(0, 2).reshape(h.shape)",
    "seen.append(h.detach())",
    "h.register_hook(lambda g: g + 1) if h.requires_grad else seen.append(h)",
    "h = h * 1; h[0] = h[-1].flip(0)",
    "h = h * h.detach().sum()",
]
USES = [
    "h[m]",
    "h[m].sum() + h[m].square().mean(0)",
    "h[:, m[0]]",
    "h[m[:, 0]]",
    "h.masked_select(m[..., None])",
    "h.sum(-1).masked_select(m)",
    "h[:, 1:][m[:, :-1]]",
    "h[:, ::2].flatten(0, 1)[m[:, ::2].flatten()]",
    "h.flatten(0, 1)[ids[0, :4] - 3]",
    "h[:, ids[0, :2]]",
    "h.index_select(1, ids[0, :3])",
    "h[ids[:, :2] % 3, ids[:, 2:4]]",
    "h[m.nonzero(as_tuple=True)]",
    "torch.where(m[..., None], h, 0.5)",
    "torch.where(m[:, :, None].expand_as(x), x, h)",
    "h.masked_fill(m[..., None], -1.0)",
    "(h * 1).masked_fill_(m[0, :, None], 2.0)",
    "x.index_put((m,), h[m])",
    "F.cross_entropy(h.flatten(0, 1), labels.flatten())",
    "F.cross_entropy(h[:, :-1].reshape(-1, 6), labels[:, 1:].reshape(-1), label_smoothing=0.1)",
    "F.cross_entropy(h.transpose(1, 2), labels, w[0].detach().exp(), reduction='none')",
    "F.cross_entropy(h.mT, labels.relu(), w[0].detach().exp(), None, 0, label_smoothing=0.2)",
    "F.nll_loss(h.log_softmax(-1).mT, labels, reduction='sum')",
]


def program(seed):
    """The function, and whether its first product may run on the selected rows."""
    draw = random.Random(seed)
    lines = [draw.choice(STARTS), *draw.sample(WITHIN_A_ROW, draw.randint(0, 3))]
    if misses := draw.random() < 0.3:
        lines.insert(draw.randint(1, len(lines)), draw.choice(NEAR_MISSES))
    return function_from(*lines, f"return {USES[seed % len(USES)]}, seen"), not misses


def function_from(*lines):
    body = ["seen = []", *"\n".join(lines).split("\n")]
    function = function_of(f"<chain {hash(lines)}>", "x, w, m, ids, labels", body)
    function.__globals__["checkpoint"] = checkpoint
    return function


def inputs(density, length=LENGTH, tracked=True):
    x, w = torch.randn(BATCH, length, WIDTH).double(), torch.randn(WIDTH, WIDTH).double() / 2
    m, ids = torch.rand(BATCH, length) < density, torch.randint(WIDTH, (BATCH, length))
    return x.requires_grad_(tracked), w.requires_grad_(tracked), m, ids, ids.where(m, -100)


@contextlib.contextmanager
def everything_is_costly():
    """Has the cost model move a selection in a program as small as these, and keep it there."""
    work = costs.work
    with contextlib.ExitStack() as scope:
        for module in ("nzpass.passes.costs", "nzpass.passes.removal.costs"):
            scope.enter_context(mock.patch(f"{module}.work", lambda *given: work(*given) * 1e6))
        yield


def moves(report):
    return [d for d in report.decisions if d.pass_name == "move_selections" and d.applied]


def compare(function, tracked=True, dynamic=False, target=CPP, **arguments):
    """Checks the function with none, one, some and all of its rows selected."""
    torch._dynamo.reset()
    check = target.compile(function, lowered=False, exact=False, dynamic=dynamic, **arguments)
    with everything_is_costly():
        for number, density in enumerate((0.4, 0, 0, 1)):
            x, w, m, ids, labels = inputs(density, LENGTH + 2 * number * dynamic, tracked)
            if number == 2:
                m[0, 1], labels[0, 1] = True, 2
            check(x, w, m, ids, labels)
    return check.report


def run(seed):
    torch.manual_seed(seed)
    function, free = program(seed)
    try:
        strides = free and "batch_norm" not in function.source  # whose layout stock changes too
        report = compare(function, tracked=seed % 4 != 0, dynamic=seed % 5 == 0, strides=strides)
        assert not any("fails to compile" in d.reason for d in report.decisions), report
        assert moves(report) or not free, report
    except Exception as error:
        raise AssertionError(f"seed {seed}:\n{function.source}") from error


if __name__ == "__main__":
    from nzpass.runtime import accounts

    accounts.may_time, failed = lambda: False, 0
    torch.set_num_threads(1)
    with without_code_generation() if "--no-codegen" in sys.argv else contextlib.nullcontext():
        for seed in range(int(sys.argv[1]), int(sys.argv[2])):
            try:
                run(seed)
            except AssertionError as error:
                failed += 1
                print(error, *traceback.format_exception(error.__cause__)[-4:], sep="", flush=True)
    print(f"{failed} differ")
    sys.exit(bool(failed))
