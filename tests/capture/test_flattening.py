"""A loop over groups runs as one pass, with eager's meaning."""

import copy
import re

import pytest
import torch
import torch.nn.functional as F
from torch import nn
from torch.profiler import ProfilerActivity, profile
from torch.utils.checkpoint import checkpoint

import nzpass
from nzpass import ops
from nzpass.backend import Backend
from tests import groups
from tests.groups import compare, flattened, function_from, inputs, reasons, replays
from tests.harness import EMULATED, quick, without_code_generation


def means(x, labels):
    found = []
    for k in labels.unique():
        members = x[labels == k]
        found.append((members - members.mean(0)).square().sum(0))
    return torch.stack(found)


def ranks(x, labels):
    out = x.new_zeros(len(x))
    for k in range(int(labels.max()) + 1):
        rows = labels == k
        if not rows.any():
            continue
        score = x[rows, 0]
        out[rows] = (score.argsort().argsort() + 1) / len(score) + score.softmax(0).cumsum(0)
    return out


def sample(count, rows=400):
    return torch.randn(rows, 3), torch.randint(count, [rows])


@pytest.mark.parametrize("seed", quick([*range(22), 29], range(600)))
def test_generated_programs(seed):
    with without_code_generation():
        groups.run(seed)


@pytest.mark.parametrize("seed", quick([8], [33, *range(1000, 1060)]))
def test_generated_programs_with_kernels(seed):
    groups.run(seed)


@pytest.mark.parametrize("line", groups.NEAR_MISSES, ids=lambda line: line.split("\n")[0])
def test_near_misses_run_round_by_round(line):
    function = groups.looping(groups.HEADS[1], [line], groups.ENDS[0])
    with without_code_generation():
        report, _ = compare(function, tracked=False)
    (refusal,) = (d for d in report.decisions if d.pass_name == "flatten_loops")
    named = function.source.splitlines()[refusal.line - 1].strip()
    assert not refusal.applied and named in map(str.strip, line.split("\n")), report


@pytest.fixture
def replayed():
    with replays() as spy:
        yield spy


def count_of_ops(call):
    with profile(activities=[ProfilerActivity.CPU]) as run:
        call()
    return len(run.events())


@pytest.mark.parametrize("function", [means, ranks])
def test_one_graph_serves_any_number_of_groups(cpp, function):
    check = cpp.compile(function, exact=False, lowered=False, fullgraph=True)
    with replays() as spy:
        for count in (40, 400, 1):
            check(*sample(count))
    assert flattened(check.report) and check.report.graphs == 1 and not spy.called
    assert check.calls("scan") and check.calls("histogram")
    few, many = (count_of_ops(lambda n=n: check.compiled(*sample(n))) for n in (8, 400))
    assert many <= few


@pytest.mark.parametrize("function", [means, ranks])
def test_on_a_gpu_launches_and_reads_do_not_grow(gpu, replayed, function):
    check, counts = EMULATED.compile(function, exact=False, lowered=False), []
    check(*sample(8))
    assert "round by round" not in reasons(check.report), reasons(check.report)
    for count in (8, 8000):
        x, labels = torch.randn(8000, 3), torch.randperm(8000) % count
        check.compiled(x, labels)
        gpu.clear()
        check.compiled(x, labels)
        counts.append((gpu.launches, gpu.reads))
    assert counts[0] == counts[1] and not replayed.called and flattened(check.report)


def test_masks_of_two_keys_are_counted_and_never_built(cpp):
    """The masks are too long for those of all rounds to be allowed."""

    def scores(pred, target):
        found = []
        for c in target.unique():
            p, t = pred == c, target == c
            counts = p & t, p | t, p & ~t, (pred != c) & (target != c), p ^ t, (p | t) & (pred > 2)
            dice = (p.float() * t.float()).sum() / (p.float() + t.float()).sum()
            missed = pred[t & ~p].sum() + t.float().mean()
            found.append(torch.stack([*(each.sum() for each in counts), dice, missed]))
        return torch.stack(found)

    check = cpp.compile(scores, exact=False, lowered=False)
    with without_code_generation(), replays() as spy:
        check(*torch.randint(9, [2, 200, 100]))
    assert flattened(check.report) and not spy.called, reasons(check.report)


def test_keys_that_are_negative_sparse_or_nan(cpp):
    def sums(x, keys):
        return torch.stack([x[keys == k].sum(0) for k in keys.unique()])

    check, (x, labels) = cpp.compile(sums, exact=False, lowered=False), sample(9)
    floats = (
        (labels / 2 - 2).masked_fill(labels == 3, torch.nan).masked_fill(labels == 5, torch.inf)
    )
    with without_code_generation(), replays() as spy:
        for keys in (labels * 10**15 - 7, floats, floats * 0, (labels - 4).to(torch.int8)):
            check(x, keys)
    assert flattened(check.report) and not spy.called


PROGRAMS = {
    "a comprehension with a condition": """
        return torch.cat([x[ids == k][:2] for k in range(9) if (ids == k).any()])""",
    "a sum of a generator": """
        return sum(x[ids == k].norm() for k in ids.unique()) / 2""",
    "numbers": """
        return torch.tensor([v[ids == k].sum().item() for k in range(6)])""",
    "a loss for each group": """
        y = (v > 0).long()
        return sum(F.cross_entropy(x[ids == k], y[ids == k]) for k in ids.unique())""",
    "a write through the mask": """
        out = x * 1
        for k in ids.unique():
            out[ids == k] -= x[ids == k].amax(0)
        return out""",
    "a key for each row": """
        out = torch.zeros_like(ids)
        for n, k in enumerate(ids.unique()):
            out[ids == k] = n
        return out""",
    "a write through indices": """
        out = x * 0
        for k in range(6):
            i = (ids == k).nonzero()[:, 0]
            out[i] += x[i] @ w[k]
        return out""",
    "an inner loop": """
        out = []
        for k in range(6):
            a = x[ids == k]
            for _ in range(2):
                a = a.sin() * 2
            out.append(a)
        return torch.cat(out)""",
    "an outer loop": """
        c = w[:, 0] * 1
        for _ in range(6):
            new = c * 1
            for k in range(6):
                new[k] = (x[ids == k] * c[k]).sum(0) / 9
            c = new
        return c""",
    "a graph break after it": """
        out = [x[ids == k].sum(0) for k in ids.unique()]
        torch._dynamo.graph_break()
        return torch.stack(out)""",
    "a graph break before it": """
        torch._dynamo.graph_break()
        total = 0
        for k in ids.unique():
            total += x[ids == k].exp().sum()
        return total""",
    "two loops": """
        a = torch.stack([v[ids == k].sum() for k in range(6)])
        return torch.cat([v[ids == k] - a[k] for k in range(6)])""",
    "a matrix of keys": """
        keys = ids.view(6, 6)
        return torch.stack([v.view(6, 6)[keys == k].sum() for k in range(6)])""",
    "columns": """
        return torch.stack([x.T[:, ids == k].sum(1) for k in range(6)])""",
    "no_grad around it": """
        with torch.no_grad():
            return torch.stack([x[ids == k].sum(0) for k in range(6)])""",
}


@pytest.mark.parametrize("name", PROGRAMS)
def test_other_forms(name):
    if name == "a loss for each group" and torch.__version__ < "2.12":
        pytest.skip("this torch cannot trace cross_entropy of a selection")
    with without_code_generation():
        report, replayed = compare(function_from(PROGRAMS[name]))
    assert flattened(report) and "round by round" not in reasons(report) and not replayed, reasons(
        report
    )


# Each ends a round, after `out, other, total = zeros(6, 2), ones(6), 0` and `s = v[ids == k]`.
ENDINGS = {
    "a term that changes": "t = s.sum(); total = total + t; t *= 0.5; out[k] = t",
    "an old value": "old = out[k, 0].item(); out[k] = len(s); other[k] = old",
    "two writes with gradients": "out[k, 0] = s.sum(); out[k, 1] = s.exp().sum()",
    "a term that is never added": "total += s.sum();if len(s) > 99:;    total += s.sum() * 0",
    "an outer product": "out[k] = torch.einsum('nd,ne->de', x[ids == k], x[ids == k])[0, :2]",
    "closed bins": "out[k] = v[(v >= k - 3) & (v <= k - 2)].sum()",
    "halves": "out[k] = (s.half() * 100).sum() / (len(s) * 20000 + 1)",
}


@pytest.mark.parametrize("name", ENDINGS)
def test_endings(name):
    start = "out, other, total = x.new_zeros(6, 2), x.new_ones(6), 0", "for k in range(6):"
    body = (f"    {line}" for line in re.split("; (?! )|;", f"s = v[ids == k]; {ENDINGS[name]}"))
    function = function_from(*start, *body, "return out + other[:, None] + total")
    with without_code_generation():
        report, replayed = compare(function, tracked=name not in ("an old value", "halves"))
    assert flattened(report) and not replayed, reasons(report)


class Terms:
    def __init__(self, count=0):
        self.count = count

    def __add__(self, term):
        return Terms(self.count + 1)


ALIASES = {
    "a sum under another name": """
        total = seen = w.sum()
        out = []
        for k in ids.unique():
            total += v[ids == k].sum()
            out.append(seen.clone())
        return torch.stack(out)""",
    "a view that is written to later": """
        out = [w[k] for k in ids.unique()]
        w.mul_(2)
        return torch.stack(out)""",
    "an item that is also a last value": """
        out = []
        for k in ids.unique():
            last = x[ids == k].sum(0)
            out += [last]
        last.zero_()
        return torch.vstack(out)""",
    "a key that takes both arms": """
        out = v * 0
        for i, k in enumerate((ids[:4] * 0 + torch.tensor([2, 2, 3, 4])).tolist()):
            if i % 2:
                out[k] = 1.0
            else:
                out[k] = -1.0
        return out""",
    "a sum in place and not": """
        total = w[0, 0]
        for k in ids.unique():
            total += x[ids == k].sum(0)
            total = total + 1
        return total""",
    "a sum that counts its terms": """
        total = Terms()
        for k in ids.unique():
            total += v[ids == k].sum()
        return v * total.count""",
    "one iterator twice": """
        keys = enumerate(ids.unique())
        return sum(v[ids == a[1]].sum() * b[0] for a, b in zip(keys, keys)) + v[0]""",
}


@pytest.mark.parametrize("name", ALIASES)
def test_what_a_single_pass_would_get_wrong(name):
    function = function_from(ALIASES[name])
    function.__globals__["Terms"] = Terms
    with without_code_generation():
        report, replayed = compare(function, tracked=False)
    assert replayed or not flattened(report)


def test_inputs_that_overlap_only_at_a_later_call():
    def shifted(out, x, labels):
        for k in range(1, 6):
            out[k] = x[k - 1] + (labels == k).nonzero().sum()

    fast, labels, (a, b) = nzpass.compile(shifted), sample(6)[1], torch.ones(2, 6).unbind()
    with without_code_generation():
        fast(a.clone(), a.clone(), labels)
        for call, given in ((fast, a := a.clone()), (shifted, b)):
            call(given, given[:], labels)
    torch.testing.assert_close(a, b)


FAILING = {
    "an empty group": "out[k] = x[ids == k].max()",
    "a short group": "out[k] = v[ids == k].topk(2).values.sum()",
    "a raise": "out[k] = 1;     if len(x[ids == k]) == 1:;         raise ValueError('alone')",
    "an assertion": "out[k] = 1;     assert len(x[ids == k]) > 1",
    "an index": "out[k + (ids == 2).sum().eq(0)] = x[ids == k].sum()",
}


@pytest.mark.parametrize("name", FAILING)
def test_an_error_is_eagers_and_so_are_the_writes_before_it(cpp, name):
    lines = "out = w.view(-1)[:6]", "for k in range(6):", *f"    {FAILING[name]}".split("; ")
    check = cpp.compile(function_from(*lines), exact=False, lowered=False)
    check(*inputs("even", tracked=False))
    check.raises(*inputs("uneven", tracked=False))
    assert flattened(check.report), reasons(check.report)


REPLAYED = {
    "a key comes twice": """
        out = v * 0
        for k in torch.tensor([1, 2, 3, 4, 1]) + ids[0] * 0:
            out[ids == k] += 1
        return out""",
    "bins overlap": """
        out = v * 0
        for k in range(6):
            out[(ids >= k) & (ids < k + 2)] = k
        return out""",
    "a number stays a number": """
        return sum(v[ids == k].sum() for k in ids.unique()[9:])""",
    "a tensor gets no gradient": """
        return torch.stack([x[k].sum() if v[ids == k].sum() > 99 else v[k] for k in range(6)])""",
}


@pytest.mark.parametrize("name", REPLAYED)
def test_what_one_pass_cannot_do_runs_again_in_eager(name):
    with without_code_generation():
        report, replayed = compare(function_from(REPLAYED[name]))
    assert flattened(report) and replayed, reasons(report)


def test_a_loop_whose_checks_keep_failing_goes_back_to_rounds(cpp):
    check = cpp.compile(function_from(REPLAYED["bins overlap"]), lowered=False)
    with without_code_generation(), replays() as spy:
        for _ in range(7):
            check(*inputs(tracked=False))
    assert spy.call_count == 4 and "failed in most calls" in reasons(check.report)


def test_a_loop_that_sorts_large_groups_goes_back_to_rounds(cpp):
    check = cpp.compile(ranks, exact=False, lowered=False)
    with without_code_generation():
        for _ in range(6):
            check(*sample(2, 6000))
    assert flattened(check.report) and "failed in most calls" in reasons(check.report)


def test_under_a_checkpoint_it_keeps_one_form():
    function = function_from(
        "return sum(v[(ids >= k) & (ids < k + 2)].exp().sum() for k in range(6))"
    )
    fast, given = nzpass.compile(function), inputs()
    with without_code_generation():
        for _ in range(6):
            loss = checkpoint(fast, *given, use_reentrant=False)
            fast(*given)
            both = (torch.autograd.grad(each, given[1]) for each in (loss, function(*given)))
            torch.testing.assert_close(*both)


def test_results_that_each_get_a_backward_stay_apart():
    sums = "a = b = 0", "for k in range(6):", "    a += x[ids == k].log().sum()", "    b += v[k]"
    for lines in (["return [x[ids == k].log().sum() for k in range(6)]"], [*sums, "return a, b"]):
        with without_code_generation():
            report, _ = compare(function_from(*lines))
        assert not flattened(report) and "backward of" in reasons(report)


def test_items_of_a_list_have_memory_of_their_own():
    parts = nzpass.compile(lambda x, labels: [x[labels == k] for k in range(6)], fullgraph=True)
    with without_code_generation():
        found = parts(*sample(6))
    assert type(found) is list and len({each.untyped_storage().data_ptr() for each in found}) == 6


class Experts(nn.Module):
    def __init__(self, indexes):
        super().__init__()
        self.router, self.indexes = nn.Linear(8, 6), indexes
        self.experts = nn.ModuleList(
            nn.Sequential(nn.Linear(8, 4), nn.GELU(), nn.Linear(4, 8)) for _ in range(6)
        )
        self.router.bias.data[4] = -99

    def forward(self, x):
        weight, choice = self.router(x).softmax(-1).topk(2)
        out = torch.zeros_like(x)
        if self.indexes:
            for e in choice.unique():
                token, slot = torch.where(choice == e)
                out[token] += self.experts[e](x[token]) * weight[token, slot, None]
            return out
        for e, expert in enumerate(self.experts):
            token, slot = torch.where(choice == e)
            if token.numel() == 0:
                continue
            out.index_add_(0, token, expert(x[token]) * weight[token, slot, None])
        return out


flattens_modules = pytest.mark.skipif(
    torch.__version__ < "2.12", reason="this Dynamo cannot list the attributes of a module"
)


def gradients(call, model, x):
    return torch.autograd.grad(call(x).square().sum(), list(model.parameters()), allow_unused=True)


@flattens_modules
@pytest.mark.parametrize("indexes", quick([False], [True]))
def test_an_expert_with_no_token_has_no_gradient(cpp, indexes):
    model, x = Experts(indexes), torch.randn(50, 8)
    check = cpp.compile(model, fullgraph=True)
    with replays() as spy:
        found = gradients(check.compiled, model, x)
    torch.testing.assert_close(found, gradients(model, model, x))
    assert sum(each is None for each in found) == 4 and not spy.called
    assert flattened(check.report) and "nzpass.grouped_mm" in check.report.code


@flattens_modules
@pytest.mark.parametrize(("tokens", "flat"), [(50, True), (50_000, False)])
def test_experts_with_many_tokens_run_round_by_round(tokens, flat):
    model, x, report = Experts(True), torch.randn(tokens, 8), nzpass.Report()
    with without_code_generation(), torch.no_grad():
        torch.testing.assert_close(torch.compile(model, backend=Backend(report))(x), model(x))
    assert bool(flattened(report)) == flat != ("enough work of its own" in reasons(report))


def test_a_weight_that_reaches_no_result_has_no_gradient():
    class Expert(nn.Module):
        def __init__(self):
            super().__init__()
            self.large, self.small = nn.Linear(3, 3), nn.Linear(3, 3)

        def forward(self, rows):
            return self.large(rows) if len(rows) > 3 else self.small(rows)

    def routed(x):
        found = []
        for k, expert in enumerate(experts):
            rows = expert(x[labels == k])
            if len(rows):
                found += [rows.sum(0)]
        return torch.stack(found)

    experts, labels = nn.ModuleList(Expert() for _ in range(6)), torch.tensor([0] * 5 + [1, 3, 3])
    x, report = torch.randn(8, 3), nzpass.Report()
    with without_code_generation():
        found = gradients(torch.compile(routed, backend=Backend(report)), experts, x)
    torch.testing.assert_close(found, gradients(routed, experts, x))
    assert sum(each is not None for each in found) == 6


CHANGES = {
    "a module": lambda expert: expert.__setitem__(1, nn.ReLU()),
    "an attribute": lambda expert: setattr(expert[1], "approximate", "tanh"),
    "a hook": lambda expert: expert[2].register_forward_hook(lambda module, given, y: y * 2),
    "a frozen weight": lambda expert: expert[0].weight.requires_grad_(False),
}


@flattens_modules
@pytest.mark.parametrize("name", quick(["a hook", "an attribute"], CHANGES))
def test_an_expert_that_becomes_unlike_the_others(cpp, name):
    model, x = Experts(False), torch.randn(50, 8)
    check = cpp.compile(model)
    with without_code_generation(), torch.no_grad():
        check.compiled(x)
        CHANGES[name](model.experts[3])
        torch.testing.assert_close(check.compiled(x), model(x), rtol=1e-5, atol=1e-6)
    assert flattened(check.report) and "round by round" in reasons(check.report)


@flattens_modules
def test_a_second_derivative_and_autocast():
    model, x = Experts(True), torch.randn(50, 8, requires_grad=True)
    fast, found = nzpass.compile(copy.deepcopy(model)), []
    with without_code_generation():
        for call in (fast, model):
            (first,) = torch.autograd.grad(call(x).square().sum(), x, create_graph=True)
            with torch.autocast("cpu"), torch.no_grad():
                low = call(x)
            found.append((first, low, torch.autograd.grad(first.square().sum(), x)))
    torch.testing.assert_close(*found, rtol=0.02, atol=0.02)


@pytest.mark.parametrize("function", [means, ranks])
def test_export(function):
    class Model(nn.Module):
        def forward(self, x, labels):
            return function(x, labels)

    rows = torch.export.Dim("rows", min=2)
    stored = nzpass.export(Model(), sample(9), dynamic_shapes=[{0: rows}] * 2).module()
    for x, labels in (sample(9), sample(50, 70), sample(1, 5)):
        found, wanted = stored(x.requires_grad_(), labels), function(x, labels)
        torch.testing.assert_close(found, wanted)
        both = (torch.autograd.grad(each.sin().sum(), x) for each in (found, wanted))
        torch.testing.assert_close(*both, rtol=1e-3, atol=1e-3)


def test_it_can_be_switched_off():
    with without_code_generation():
        report = nzpass.explain(means, options={"disable": ["flatten_loops"]})(*sample(9))
    assert not reasons(report) and report.blockers


@pytest.mark.parametrize("shape", [(), (3,)])
def test_the_kernel_of_a_running_sum_on_two_threads(cpp, shape):
    """One group has most rows, and a NaN stays in its own."""
    torch.set_num_threads(2)
    counts = torch.tensor([5, 0, 300_000, 1, 70_000])
    rows, owners = torch.randn(int(counts.sum()), *shape), torch.repeat_interleave(counts)
    rows[3] = torch.nan
    check = cpp.compile(lambda rows, owners: ops.SEGMENT_CUMSUM(rows, owners))
    wanted = torch.cat([part.cumsum(0) for part in rows.split(counts.tolist())])
    torch.testing.assert_close(check.compiled(rows, owners), wanted, equal_nan=True, rtol=0, atol=0)
    assert check.calls("segment_cumsum")


@pytest.mark.parametrize("width", [3, 8])
def test_the_primitives_and_their_gradients(width):
    """Rows of 8 floats suit torch's own grouped product, and the others run in tiles."""
    counts = torch.tensor([0, 37, 1, 0, 16])
    ends, owners = counts.cumsum(0), torch.arange(5).repeat_interleave(counts)
    rows, matrices = (
        torch.randn(54, width, requires_grad=True),
        torch.randn(5, width, 4, requires_grad=True),
    )
    parts = rows.split(counts.tolist())
    pairs = (
        (
            ops.GROUPED_MM(rows, matrices, ends),
            torch.cat([a @ b for a, b in zip(parts, matrices, strict=True)]),
        ),
        (ops.GROUPED_OUTER(rows, rows.sin(), ends), torch.stack([a.T @ a.sin() for a in parts])),
        (ops.SEGMENT_CUMSUM(rows, owners), torch.cat([a.cumsum(0) for a in parts])),
    )
    for pair in pairs:
        torch.testing.assert_close(*pair)
        both = (
            torch.autograd.grad(
                F.silu(r).sum(), [rows, matrices], retain_graph=True, allow_unused=True
            )
            for r in pair
        )
        torch.testing.assert_close(*both, rtol=1e-4, atol=1e-4)


def test_a_library_may_wrap_torch_select(cpp, monkeypatch):
    """PyTorch Geometric does. Dynamo calls `torch.select` for a subscript by a round's number."""
    monkeypatch.setattr(torch, "select", lambda *args: torch._C._VariableFunctions.select(*args))
    function, _ = groups.program(1)
    with without_code_generation():
        assert flattened(compare(function)[0])
        check = cpp.compile(lambda x, m: x[len(x[m])] * 1, lowered=False)
        assert isinstance(check.agrees(torch.ones(6), torch.ones(6) > 0), IndexError)


def test_a_number_is_written_on_the_device_of_its_target(gpu):
    function = function_from(
        "out = v[:6] * 0", "for k in ids.unique():", "    out[k] = 1", "return out"
    )
    check = EMULATED.compile(function, lowered=False)
    check(*inputs("uneven", tracked=False))
    assert flattened(check.report), reasons(check.report)
