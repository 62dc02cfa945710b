"""A selection moves upstream: the products run on the selected rows, with eager's results."""

import functools
import logging

import pytest
import torch
import torch.nn.functional as F
from torch import nn
from torch.profiler import ProfilerActivity, profile
from torch.utils.checkpoint import checkpoint

import nzpass
from nzpass.passes.upstream.emission import Emitter
from tests import chains
from tests.chains import compare, everything_is_costly, function_from, inputs, moves
from tests.harness import EMULATED, quick, without_code_generation

ROWS, WIDTH, CLASSES, KEPT = 512, 64, 300, 37


def product_sizes(call):
    """The sizes of the factors of every matrix product that a call runs."""
    with profile(activities=[ProfilerActivity.CPU], record_shapes=True) as run:
        call()
    events = (e for e in run.events() if e.name in ("aten::mm", "aten::addmm", "aten::bmm"))
    return {size for event in events for shape in event.input_shapes for size in shape}


def reasons(report):
    return " | ".join(d.reason for d in report.decisions if d.pass_name == "move_selections")


def head():
    return nn.Sequential(nn.Linear(WIDTH, 96), nn.ReLU(inplace=True), nn.Linear(96, CLASSES))


def batch(kept=KEPT):
    labels = torch.full([ROWS], -100)
    labels[torch.randperm(ROWS)[:kept]] = torch.randint(CLASSES, [kept])
    return torch.randn(ROWS, WIDTH, requires_grad=True), labels


LOSSES = {
    "cross_entropy": lambda f, x, y: F.cross_entropy(f(x), y),
    "subscript": lambda f, x, y: f(x)[y >= 0].square().mean(),
    "where": lambda f, x, y: torch.where(y[:, None] >= 0, f(x), 0).sin().mean(),
    "ids": lambda f, x, y: f(x)[y.topk(KEPT).indices].sum(1),
    "checkpointed head": lambda f, x, y: F.cross_entropy(checkpoint(f, x, use_reentrant=False), y),
    "checkpointed loss": lambda f, x, y: checkpoint(
        lambda x: F.cross_entropy(f(x), y), x, use_reentrant=False
    ),
}


@pytest.mark.parametrize("name", LOSSES)
def test_no_product_runs_on_every_row(cpp, name):
    """With the default cost model, in the forward and in the backward."""
    layers, (x, y) = head(), batch()
    check = cpp.compile(lambda x, y: LOSSES[name](layers, x, y), exact=False, lowered=False)
    for kept in (KEPT, 0, 1, ROWS) if name != "ids" else (ROWS,):
        check(*batch(kept))
    sizes = product_sizes(lambda: check.compiled(x, y).sum().backward())
    assert KEPT in sizes and ROWS not in sizes
    assert "100% of the arithmetic" in reasons(check.report) and check.report.graphs == 1
    assert name == "ids" or check.calls("scan")


@pytest.mark.parametrize("seed", quick(range(23), range(460)))
def test_generated_programs(seed):
    with without_code_generation():
        chains.run(seed)


@pytest.mark.parametrize("seed", quick([19, 59], range(1000, 1046)))
def test_generated_programs_with_kernels(seed):
    chains.run(seed)


@pytest.mark.parametrize("line", quick(chains.NEAR_MISSES[::2], chains.NEAR_MISSES))
def test_near_misses_stay(line):
    function = function_from("h = x @ w", line, "return h[m], seen")
    with without_code_generation():
        report = compare(function, strides=False)
    assert not moves(report) and (report.blockers or "every row is computed" in reasons(report))


def test_the_report_says_where_it_stops():
    def loss(x, y):
        return F.cross_entropy(layers(F.dropout(first(x), 0.1)), y)

    def with_logits(x, y):
        logits = layers[2](layers[0](x))
        return F.cross_entropy(logits, y), logits

    first, layers = nn.Linear(WIDTH, WIDTH), head()
    with without_code_generation():
        report = nzpass.explain(loss)(*batch())
        assert "90% of the arithmetic" in reasons(report)
        assert "stops where dropout draws random numbers" in reasons(report)
        assert [(site.op, site.action) for site in report.sites] == [("cross_entropy", "lowered")]
        report = nzpass.explain(with_logits)(*batch())
        assert "`logits` is also returned" in reasons(report) and not report.sites


def test_a_hook_that_keeps_the_logits_sees_every_row(cpp):
    layers, seen = head(), []
    layers[2].register_forward_hook(lambda module, given, result: seen.append(result.detach()))
    check = cpp.compile(lambda x, y: F.cross_entropy(layers(x), y), exact=False, lowered=False)
    with without_code_generation():
        check(*batch())
    torch.testing.assert_close(*seen)


def test_a_product_with_a_mask_keeps_its_nan_unless_values_are_finite():
    def loss(x, y):
        return (layers(x) * (y >= 0).float()[:, None]).sum()

    layers, (x, y) = head(), batch()
    poisoned = x.detach().masked_fill(y[:, None] < 0, torch.nan)
    with without_code_generation():
        assert "100% of the arithmetic runs on every row" in reasons(nzpass.explain(loss)(x, y))
        assert nzpass.compile(loss)(poisoned, y).isnan()
        fast = nzpass.compile(loss, options={"assume_finite": True})
        torch.testing.assert_close(fast(x, y), loss(x, y))
        assert ROWS not in product_sizes(lambda: fast(x, y))


def test_a_nan_in_an_unused_row_reaches_no_gradient():
    layers, (x, y) = head(), batch()
    x = x.detach().masked_fill(y[:, None] < 0, torch.nan)
    with without_code_generation():
        nzpass.compile(lambda x, y: F.cross_entropy(layers(x), y))(x, y).backward()
    assert all(parameter.grad.isfinite().all() for parameter in layers.parameters())


ERRORS = {
    "a label": ("F.cross_entropy((x @ w).mT, labels + 6)", IndexError),
    "an unselected id": ("(F.embedding(ids.where(m, 6), w) @ w)[m]", IndexError),
    "an unselected place": ("(x @ w).gather(2, ids.where(m, -1)[..., None])[m]", RuntimeError),
    "an id past a slice": ("(x @ w)[:, :4].flatten(0, 1)[ids[0, :2] * 0 + 12]", IndexError),
    "an id past the shorter of two": (
        "(x @ w)[:, (i := ids[0, :2] * 0 + 6)] + (x.sin() @ w)[:, :5][:, i]",
        IndexError,
    ),
    "a negative index": ("(x @ w).index_select(1, ids[0, :2] - 6)", (IndexError, RuntimeError)),
}


@pytest.mark.parametrize("name", ERRORS)
def test_errors_are_eagers(cpp, name):
    check = cpp.compile(function_from(f"return {ERRORS[name][0]}"))
    with everything_is_costly():
        assert isinstance(check.raises(*inputs(0.5)), ERRORS[name][1])
    assert moves(check.report)


@pytest.mark.parametrize(
    "lines",
    [
        ("h = x @ w", "x.detach().mul_(2)", "return h[m]"),
        (
            "h = x.detach() @ w.detach()",
            "m2 = m.clone()",
            "a = h[m2]",
            "m2.logical_not_()",
            "return a, h[m2]",
        ),
        ("h = x @ w", "a, b = h[m], h[m]", "a += 1", "return a, b"),
        ("h = x @ w", "return h[ids > 2] * h.sin()[ids > 2]"),
        ("h = (x @ w).sigmoid()", "k = h[m]", "k.mul_(2)", "return k"),
        ("h = x @ w", "g = h.view(-1, 6)", "h.relu_()", "return g[m.flatten()]"),
        ("return torch.where(m[..., None], x @ w, x.sin() @ w)[ids > 2]",),
        ("return ((x @ w)[m] @ w)[ids[m] > 2]",),
        ("h = (x @ w)[m]", "return h[ids[m] > 2], h.shape[0]"),
        ("return (x[0] @ x[1].T)[m[0, :, None] & m[1]]",),
        ("return (x @ x[:, :6])[m]",),
        ("return ((x @ w).long() // (ids[..., None] + 1))[m]",),
    ],
    ids=lambda lines: "; ".join(lines),
)
def test_writes_aliases_and_several_uses(lines):
    with without_code_generation():
        report = compare(function_from(*lines), tracked="detach" not in str(lines))
    assert "fails to compile" not in reasons(report)


UNTRACKED = [
    "i = ids[0, :2].clone(); a = (x @ w)[:, i]; i[0] = 7; return a + (x.sin() @ w)[:, i]",
    "k = m[..., None]; return torch.where(k, x @ w, 0) + ((x / k) @ w) * k",
    "y = x[0, :, None] * 1; a = ((x * y[:3]) @ w)[m]; y.transpose_(0, 1); return a",
    "a = (x[0] @ w)[ids[0, :3]]; a.t_(); return a",
    "y = x[0] * 1; a = (y @ w)[m[0]]; y.unsqueeze_(0); return a, y",
    "w = w * 1; h = x @ w; w.data = w.data * 2; return h[m]",
    "k = m[..., None].clone(); a = torch.where(k, x @ w, 0); k.data.logical_not_(); "
    "return a + torch.where(k, x.sin() @ w, 0)",
]
TRACKED = [
    "k = (m[0, :, None] & m[1])[..., None]; h = ((x[0, :, None] * x[1]) @ w).masked_fill(k, 0); "
    "return (h.transpose(0, 1) @ w).masked_fill(k, 0)",
    "i = ids[0, :2] % 2; return ((x @ w)[:, i] @ w)[i]",
    "h = x @ w; with torch.no_grad(): h.clamp_(-1, 1); return h[m]",
    "h = x @ w; g = h.sin(); g.detach_(); return (h * g)[m]",
    "return F.relu(input=x @ w, inplace=True)[m]",
    "n = int(m[0].sum()); return (x @ w)[:, n:][m[:, n:]]",
]
MOVING = [
    "i = ids[0, :2] * 0 - 1; return (x[:, :5] @ w)[:, i] + (x @ w)[:, i]",
    "return F.cosine_similarity((x @ w) * 1e-3, x, dim=-1, eps=1.0)[m]",
    "return F.logsigmoid(x @ w * 20)[m]",
    "return (x @ w).cumsum(-1, dtype=torch.float32)[m]",
    "return F.cross_entropy((x @ w).mT, labels)",
    "return (x @ w)[torch.arange(3)[:, None], ids[:, :2]]",
    "f = lambda t: t.transpose(1, 2).view(-1, 6) @ w.T; "
    "return checkpoint(f, x.transpose(1, 2), use_reentrant=False)[m.flatten()]",
]


@pytest.mark.parametrize("source", UNTRACKED + TRACKED + MOVING)
def test_what_changes_between_a_call_and_its_use(source):
    with without_code_generation():
        report = compare(function_from(*source.split("; ")), tracked=source not in UNTRACKED)
    assert "fails to compile" not in reasons(report)
    assert source not in MOVING or moves(report)


def test_a_first_call_under_a_checkpoint():
    layers, (x, y) = head(), batch()
    fast = nzpass.compile(loss := lambda x: F.cross_entropy(layers(x), y))
    with without_code_generation():
        results = checkpoint(fast, x, use_reentrant=False), loss(x)
    torch.testing.assert_close(*(torch.autograd.grad(each, x) for each in results))


def test_a_shift_of_a_dynamic_length():
    function = function_from("return torch.where(m[:, 1:, None], (x @ w)[:, :-1], 0)")
    with without_code_generation():
        assert moves(compare(function, dynamic=True))


def test_inputs_that_overlap_only_at_a_later_call():
    def function(x, y, mask):
        hidden = layers(x)
        y.mul_(2)
        return hidden[mask]

    layers, fast, (x, labels) = head(), nzpass.compile(function), batch()
    with without_code_generation(), torch.no_grad():
        x, wanted = x.detach(), layers(x)[labels >= 0]
        fast(x, x.clone(), labels >= 0)
        torch.testing.assert_close(fast(x, x[:], labels >= 0), wanted)


@pytest.mark.skipif(torch.__version__ < "2.14", reason="Dynamo cannot put off a logger's method")
def test_a_message_that_is_logged_once_does_not_stop_it(monkeypatch):
    def loss(x, y):
        logits = layers(x)
        logger.say_once("This is said once.")
        return F.cross_entropy(logits, y)

    said = []
    once = functools.cache(lambda self, message: said.append(message))
    monkeypatch.setattr(logging.Logger, "say_once", once, raising=False)
    layers, logger, (x, y), fast = head(), logging.getLogger("a.b"), batch(), nzpass.compile(loss)
    with without_code_generation():
        fast(x, y)
    assert ROWS not in product_sizes(lambda: fast(x, y))
    assert said == ["This is said once."]


@pytest.mark.parametrize("where", ["around", "on the head", "on the loss"])
def test_autocast(cpp, where):
    def loss(x, y):
        with torch.autocast("cpu", enabled=where != "on the loss"):
            logits = layers(x)
        with torch.autocast("cpu", enabled=where != "on the head"):
            return F.cross_entropy(logits, y), logits.dtype

    layers, (x, y), fast = head(), batch(), nzpass.compile(loss)
    with without_code_generation():
        found, wanted = fast(x, y), loss(x, y)
    assert found[1] == wanted[1]
    torch.testing.assert_close(found[0], wanted[0])
    tolerance = {} if where == "on the loss" else {"rtol": 0.02, "atol": 1e-4}
    torch.testing.assert_close(
        *(torch.autograd.grad(r[0], x) for r in (found, wanted)), **tolerance
    )
    assert ROWS not in product_sizes(lambda: fast(x, y))


def test_export():
    class Model(nn.Module):
        def __init__(self):
            super().__init__()
            self.layers = head()

        def forward(self, x, y):
            scores = self.layers(x.sin())[y > 0]
            return F.cross_entropy(self.layers(x).float(), y, label_smoothing=0.1), scores

    model, rows = Model(), torch.export.Dim("rows", min=8)
    stored = nzpass.export(model, batch(), dynamic_shapes=[{0: rows}] * 2).module()
    for x, y in (batch(), batch(0), tuple(t[:100] for t in batch(ROWS))):
        found, wanted = stored(x, y), model(x, y)
        torch.testing.assert_close(found, wanted, equal_nan=True)
        torch.testing.assert_close(*(torch.autograd.grad(r[0], x) for r in (found, wanted)))
    x, y = batch()
    assert ROWS not in product_sizes(lambda: stored(x, y))


def test_what_is_left_as_it_is():
    layers, small, (x, y) = head(), nn.Linear(WIDTH, 2), batch()
    with without_code_generation():
        assert not nzpass.explain(
            lambda x, y: F.cross_entropy(layers(x), y), options={"sync_free": True}
        )(x, y).sites
        assert not nzpass.explain(lambda x, y: F.cross_entropy(small(x), y % 2))(x, y).sites
        assert not nzpass.explain(lambda x, y: torch.where(y[:, None] > 0, x.exp(), 0))(x, y).sites
        assert not moves(nzpass.explain(lambda x, y: layers(x)[y.repeat(2) % ROWS])(x, y))


def test_a_failure_leaves_the_selection_in_place(cpp, monkeypatch):
    monkeypatch.setattr(Emitter, "run", lambda self: 1 / 0)
    monkeypatch.setattr("nzpass.crashes.warn", lambda fault, where: faults.append(fault))
    layers, faults = head(), []
    check = cpp.compile(lambda x, y: layers(x)[y >= 0], exact=False)
    check(*batch())
    assert "fails to compile with a selection moved" in reasons(check.report) and faults


@pytest.mark.parametrize("name", ["cross_entropy", "where"])
def test_on_a_gpu_it_costs_one_host_read(gpu, name):
    layers, (x, y) = head(), batch()
    check = EMULATED.compile(lambda x, y: LOSSES[name](layers, x, y), exact=False)
    with everything_is_costly():
        check(x, y)
    gpu.clear()
    check.compiled(x, y).backward()
    assert moves(check.report) and gpu.reads == 1
    # By the GPU's own costs, so little work does not repay the read.
    assert not nzpass.explain(lambda x, y: F.cross_entropy(layers(x), y))(x, y).sites
