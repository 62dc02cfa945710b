"""What bounds the time of a compile. The tests count graphs and nodes, and time nothing."""

import pytest
import torch
import torch.nn.functional as F
from torch import nn

import nzpass
from benchmarks import loops
from nzpass.backend import Backend
from nzpass.capture import limits
from tests.harness import EAGER_OPS, ops_run, without_code_generation


def work(function, *calls, options=None):
    """How many nodes have been compiled after each call, and the report."""
    torch._dynamo.reset()
    nodes, totals, report = [], [], nzpass.Report()
    fast = torch.compile(function, backend=Backend(report), options=options)
    with without_code_generation(lambda graph: nodes.append(len(graph.nodes))):
        for arguments in calls:
            torch.testing.assert_close(fast(*arguments), function(*arguments))
            totals.append(sum(nodes))
    return totals, report


def thresholds(x, rounds):
    total = 0
    for k in range(rounds):
        total = total + x[x > x[k]].mean()
    return total


def history(x, rounds):
    means = []
    for _ in range(rounds):
        x = (x * 0.9).sin() + x.flip(0) * 0.1
        means.append(x.mean().item())
    return torch.tensor(means)


def after_a_site(x, rounds):
    x = x[x > 0.5]
    for _ in range(rounds):
        x = (x * 0.9).sin()
    return x


def by_lengths(x, rounds):
    sizes = torch.arange(len(x)).remainder(rounds).bincount().tolist()
    return x.split(sizes)[1].nonzero(), sum(sizes)


def in_a_comprehension(x, rounds):
    return torch.stack([x[x > x[k]].sum() for k in range(rounds)])


@pytest.mark.parametrize(
    "function", [thresholds, history, after_a_site, by_lengths, in_a_comprehension]
)
def test_ten_times_the_rounds_compile_no_more(function):
    x = torch.rand(9000, dtype=torch.float64)
    (few,), _ = work(function, (x, 20))
    (many, more), report = work(function, (x, 200), (x, 201))
    assert 0 < many == few and not report.limits
    assert more == many or function is by_lengths  # whose number is an operand of the graph


def test_a_few_rounds_stay_one_graph_until_their_number_changes():
    def means(batch):
        return [x[x > 0.5].mean() for x in batch]

    batches = [(list(torch.rand(n, 9000)),) for n in (2, 3, 4, 7)]
    assert not work(means, batches[0])[1].blockers
    totals, report = work(means, *batches)
    assert totals[1] == totals[3] and len(report.blockers) == 1


def test_fullgraph_and_a_stack_of_layers_are_unrolled(round_by_round):
    class Layer(nn.Module):
        def forward(self, x):
            return x + x[x > 0.5].mean()

    assert not work(nn.Sequential(*(Layer() for _ in range(6))), (torch.rand(9),))[1].blockers
    with without_code_generation():
        assert len(nzpass.explain(thresholds, fullgraph=True)(torch.rand(9), 6).sites) == 6


@pytest.mark.parametrize("name", ["kmeans", "env_rollout", "ctc_collapse"])
def test_other_sizes_of_a_loop_compile_nothing(name):
    function, inputs = loops.CASES[name]()
    totals, report = work(function, *inputs)
    assert 0 < totals[0] == totals[-1] and not report.limits


def test_a_stream_of_lengths_compiles_once():
    def curve(score, label):
        assert score.shape == label.shape
        order = score[label >= 0].argsort()
        return F.pad(order[order > 5], (0, 1), value=len(label)), score[:, None][label > 0]

    stream = [(torch.rand(n), torch.randint(-1, 2, (n,))) for n in (900, 700, 1201, 300)]
    totals, report = work(curve, *stream)
    assert totals[0] == totals[-1] and report.graphs == 1


def test_lengths_stay_fixed_before_a_layer_and_on_request():
    layer, x = nn.Linear(4, 4).requires_grad_(False), torch.rand(900, 4)
    for function, arguments in [
        (lambda x: layer(x).nonzero(), {}),
        (torch.nonzero, {"dynamic": False}),
    ]:
        code = nzpass.explain(function, **arguments)(x).code
        assert "(900, 4)" in code and "(s" not in code.partition("def call")[2].replace("(self", "")


def test_a_size_from_floats_breaks_the_graph():
    def resized(image):
        scale = min(32 / min(image.shape[-2:]), 50 / max(image.shape[-2:]))
        return F.interpolate(image, [int(n * scale) for n in image.shape[-2:]]).nonzero()

    _, report = work(resized, *[(torch.rand(1, 1, *size),) for size in [(20, 30), (24, 22)]])
    assert "formula is too long" in str(report)


def selecting(x):
    return x[x > 0.5].sum()


def test_a_frame_past_its_budget_runs_in_eager_and_the_report_says_so():
    def outer(x):
        return selecting(x) * 2

    x = torch.rand(99)
    totals, report = work(outer, (x,), (x[:50],), options={"budget": 1e-6})
    (limit,) = report.limits
    assert totals == [0, 0] and "took more than 1e-06 seconds" in limit.reason
    assert "def outer" in limit.source()
    assert work(outer, (x,), options={"budget": 100})[1].graphs == 1
    with pytest.raises(nzpass.OptionError, match="positive number"):
        nzpass.compile(outer, options={"budget": "long"})


def test_one_call_has_a_limit_of_its_own(monkeypatch):
    monkeypatch.setattr(limits, "_LONGEST_CALL", 0)
    (limit,) = work(selecting, (torch.rand(99),))[1].limits
    assert "one of its calls" in limit.reason


def test_past_the_recompile_limit_callees_still_compile():
    def named(x, name):
        return selecting(x) + len(name)

    with torch._dynamo.config.patch(recompile_limit=1):
        _, report = work(named, *[(torch.rand(99), name) for name in ("a", "bc", "def")])
    assert "recompile limit" in report.limits[0].reason
    assert [each.function for each in report.compiles] == ["named", "selecting"]


def test_regions_leave_the_layers_to_eager():
    class Model(nn.Module):
        def __init__(self):
            super().__init__()
            self.body, self.head = nn.Sequential(nn.Linear(2, 1), nn.Tanh()), nn.Linear(1, 3)

        def forward(self, x):
            scores = self.body(x)
            kept = scores[scores[:, 0] > scores.mean()]
            return self.head(kept).softmax(1)

    model, report, x = Model(), nzpass.Report(), torch.rand(2**17, 2)
    fast = torch.compile(model, backend=Backend(report), options={"regions": True})
    with torch.no_grad():
        torch.testing.assert_close(fast(x), model(x))
        ran = ops_run(lambda: fast(x))
    assert report.graphs == 1 and [site.action for site in report.sites] == ["lowered"]
    assert {"aten::tanh", "aten::softmax"} <= ran and not EAGER_OPS & ran


def test_a_function_that_only_calls_another_is_traced_once():
    def inner(x):
        kept = x[x > 0.5]
        return kept * 2 if len(kept) > 3 else kept

    def outer(x):
        assert len(x) > 1
        return inner(x)

    with torch._dynamo.config.patch(recompile_limit=2):
        report = nzpass.Report()
        fast = torch.compile(outer, backend=Backend(report), dynamic=False)
        with without_code_generation():
            for length in (20, 30, 40):
                torch.testing.assert_close(fast(x := torch.rand(length)), outer(x))
    assert report.limits and all("outer" not in each.source() for each in report.limits)
