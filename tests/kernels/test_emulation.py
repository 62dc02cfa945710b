"""The CUDA path on an emulated GPU: what it costs, and that the emulation notices faults."""

import dataclasses
import itertools

import pytest
import torch
from torch.profiler import ProfilerActivity, profile

from nzpass._torch import ir
from nzpass.capture.profitability import Judge
from nzpass.kernels.triton import sources, tuning
from nzpass.runtime import accounts
from tests import differential
from tests.harness import EMULATED, numbered, quick
from tests.programs import count_free, function_of, whole_family
from tests.test_differential import count_free_inputs

pytestmark = pytest.mark.usefixtures("gpu")


def sample(length):
    x, y, numbers = torch.rand(length), torch.rand(length), torch.randint(3, [length])
    return {
        "x": x,
        "y": y,
        "m": x > 0.5,
        "n": numbers,
        "v": y[x > 0.5],
        "rows": torch.rand(length // 20, 20),
    }


def costs(gpu, expression, length=50_011, options=None, tracked=False):
    """Checks an expression against eager, and leaves the counts of one more call in `gpu`."""
    given = sample(length)
    given["x"].requires_grad_(tracked)
    program = function_of(f"<{expression}>", ", ".join(given), [f"return {expression}"])
    check = EMULATED.compile(program, options, exact=False, fullgraph=True)
    check(*given.values())
    gpu.clear()
    return check.compiled(*given.values())


# Launches and host reads.
BUDGETS = {
    "x[x > 0.5]": (3, 1),
    "(rows > 0.5).nonzero()": (3, 1),
    "x[x > 0.5].sum()": (2, 0),
    "x[(x - y).abs() > 0.2].mean()": (2, 0),
    "F.mse_loss(x[m], y[m])": (2, 0),
    "F.binary_cross_entropy_with_logits(x[y > 0.2], y[y > 0.2])": (2, 0),
    "F.cross_entropy(rows[m[: len(rows)]], n[: len(rows)][m[: len(rows)]])": (2, 0),
    "x[x > 0.5].max()": (4, 1),
    "n.bincount()": (5, 1),
    "x.repeat_interleave(n)": (5, 1),
    "x.masked_scatter(m, y), x.index_put((m,), v), x[y > 0.3], n.bincount()": (15, 1),
    "x[m][y[m] > 0.5], x[y > 0.3], rows[rows.sum(1) > 10]": (15, 3),
}


@pytest.mark.parametrize("length", quick([100_000], [20_011, 100_000]))
@pytest.mark.parametrize("expression", BUDGETS)
def test_budgets(gpu, expression, length):
    costs(gpu, expression, length)
    launches, reads = BUDGETS[expression]
    launches += torch.__version__ < "2.13" and "repeat_interleave" in expression  # it fuses less
    assert 0 < gpu.launches <= launches and gpu.reads <= reads, vars(gpu)


@pytest.mark.parametrize(
    ("expression", "launches"), [("x[m]", 1), ("x[x > 0.5] * 2", 2), ("F.mse_loss(x[m], y[m])", 1)]
)
def test_the_budget_of_a_backward(gpu, expression, launches):
    result = costs(gpu, expression, tracked=True)
    gpu.clear()
    result.backward(torch.ones_like(result))
    assert 0 < gpu.launches <= launches and gpu.reads == 0, vars(gpu)


def test_bytes_loaded_by_a_filter(gpu):
    costs(gpu, "x[x > 0.5]")
    assert 1 <= gpu.loaded / (4 * 50_011) <= 1.61


@pytest.mark.skipif(torch.__version__ < "2.13", reason="this Inductor takes no hint for a count")
def test_a_sum_of_repeats_is_spread_over_blocks(gpu):
    costs(gpu, "x.repeat_interleave(n).sum()")
    (first, grid), _ = gpu.kernels[-2:]
    assert "sum" in first and grid[0] > 1


CHECKED = ["x[m].max()", "x.index_put((m,), v)", "x.masked_scatter(m, y)"]


@pytest.mark.parametrize("expression", [*CHECKED, "x.repeat_interleave(n)", "n.bincount()"])
def test_no_read_is_inside_a_cuda_graph(gpu, expression):
    costs(gpu, expression, 3000, {"triton.cudagraphs": True})
    assert gpu.graphs > 0 and gpu.reads == 1


@pytest.mark.parametrize(
    "more", [{"disable": ["share_count_reads"]}, {"graph_partition": False}], ids=str
)
def test_nor_is_it_with_other_options(gpu, more):
    costs(gpu, "n.bincount(), x.index_put((m,), v)", 3000, {"triton.cudagraphs": True, **more})
    assert gpu.reads > 0


def test_no_cuda_graph_is_recorded_for_each_count(gpu):
    costs(gpu, "x[m] * 2", 3000, {"triton.cudagraphs": True})
    assert gpu.graphs == 1  # the scan's


@pytest.mark.parametrize("expression", CHECKED)
def test_sync_free_checks_are_part_of_one_cuda_graph(gpu, expression):
    hostile = """  # \\n \'\'\' \"\"\" {x} é \\"""
    costs(gpu, expression + hostile, 3000, {"sync_free": True, "triton.cudagraphs": True})
    assert (gpu.graphs, gpu.reads) == (1, 0)


@pytest.mark.parametrize("options", [{}, {"triton.cudagraphs": True}], ids=str)
def test_checks_that_share_a_read_raise_in_order_and_before_a_write(options):
    def program(x, mask, values, bins):
        x[mask] = values
        return bins.bincount()

    check = EMULATED.compile(program, options)
    x, mask, values, bins = torch.rand(9), torch.arange(9) < 3, torch.rand(3), torch.arange(5)
    check(x, mask, values, bins)
    assert "selects 6 places" in str(check.raises(x, ~mask, values, bins - 1))
    with pytest.raises(RuntimeError, match="one is -1"):
        check.compiled(x, mask, values, bins - 1)


@pytest.mark.parametrize(
    ("kernel", "old", "new", "fault"),
    [
        ("nzpass_compress", "+ 0 ]", "+ 1048576 ]", "out of bounds"),
        ("nzpass_scan", "%ctaid.x", "0", "uninitialised"),
        ("nzpass_compress", "popc.b32", "brev.b32", "unknown instruction"),
    ],
)
def test_a_broken_kernel_is_noticed(gpu, kernel, old, new, fault):
    from tests.emulation.memory import Fault

    gpu.edit = lambda name, ptx: ptx.replace(old, new, 1) if name == kernel else ptx
    with pytest.raises(Fault, match=fault):
        costs(gpu, "x[x > 0.5]")


def test_a_dependence_on_the_order_of_blocks_is_noticed(gpu, monkeypatch):
    """Each program of this prefix sum starts from the total that the one before it stores."""
    from tests.emulation.memory import Fault

    generate = sources.prefix

    def chained(length):
        kernel = generate(length)
        broken = "total = tl.load(starts + first, first > 0, other=0)"
        return dataclasses.replace(
            kernel, source=kernel.source.replace("total = tl.sum(partial)", broken)
        )

    monkeypatch.setitem(tuning.SHAPES, "prefix", tuning.Shape(32, 1))
    monkeypatch.setattr(sources, "prefix", chained)
    # With every byte defined beforehand, nothing but the order can be at fault.
    monkeypatch.setattr(
        ir, "empty", lambda like, dtype, shape: ir.contiguous(ir.full(like, dtype, shape, 0))
    )
    with pytest.raises(Fault, match="order of the blocks"):
        costs(gpu, "x[x > 0.5]")


def test_a_wrong_comparison_is_noticed(gpu):
    gpu.edit = lambda name, ptx: ptx.replace("setp.gt.f32", "setp.lt.f32", 1)
    with pytest.raises(AssertionError, match=r"not match|not equal|not close"):
        costs(gpu, "x[x > 0.5]")


def test_a_mask_that_is_read_as_bytes(gpu):
    assert costs(gpu, "x[(m.view(torch.uint8) * 2 > n).flip(0)]", 99).numel()


def test_a_count_is_compared_with_a_tensor_that_stays_on_the_cpu(gpu):
    assert not costs(gpu, "torch.tensor(999) < len(x[m]) * 8", 99)


# Seed 154 fixes a count, and has kernels that read its selection before the count is checked.
@pytest.mark.parametrize("seed", quick([154], range(200)))
def test_programs_from_the_whole_family(seed):
    if all(words in whole_family(seed).source for words in ("torch.int8) *", "s, accumulate=True")):
        pytest.skip("stock Inductor too adds bytes atomically, which Triton refuses")
    differential.check(seed)


@pytest.mark.parametrize("seed", quick([12], range(40)))
def test_count_free_programs(gpu, seed):
    check = EMULATED.compile(
        count_free(seed, True), {"sync_free": True}, exact=False, fullgraph=True
    )
    for count in (5, 0, 1, 11):
        check(*count_free_inputs(11, count))
    assert gpu.reads == 0


@pytest.mark.parametrize("weighted", [False, True])
def test_a_histogram_of_few_bins_makes_few_atomics(gpu, weighted):
    check = EMULATED.compile(lambda n, w: n.bincount(w if weighted else None), fullgraph=True)
    weights, few = torch.randint(9, [5003]).float(), 32 if weighted else 256
    for bins in (1, 5, few, few + 1):
        numbers = torch.randint(bins, [5003]).index_fill(0, torch.tensor(7), bins - 1)
        check(numbers, weights)
        gpu.clear()
        check.compiled(numbers, weights)
        assert gpu.atomics <= 5 * bins + 20 if bins <= few else gpu.atomics >= 5003


def test_a_stored_histogram_of_weights_is_deterministic_on_request(gpu):
    check = EMULATED.compile(lambda n, w: torch.ops.nzpass.histogram(n, w, 4), lowered=False)
    torch.use_deterministic_algorithms(True)
    try:
        check(torch.randint(4, [100]), torch.rand(100))
    finally:
        torch.use_deterministic_algorithms(False)
    assert not check.calls("histogram")


def test_a_long_cumsum_needs_no_read(gpu):
    costs(gpu, "n[m].cumsum(0).sum()", 20_000, {"sync_free": True})
    assert gpu.reads == 0 and any("spl" in name and max(grid) > 1 for name, grid in gpu.kernels)


def test_no_kernel_runs_before_the_check_that_guards_it(gpu):
    """An assert on the device would end the process, where eager raises on the host."""
    assert "s.expand(3)" in whole_family(21).source
    differential.check(21)


def test_a_check_that_eager_makes_on_the_device_is_not_replayed(gpu):
    check = EMULATED.compile(lambda x, m, values: x.masked_scatter(m, values))
    given = numbered([9]), torch.arange(9) < 5, numbered([4])
    assert "ends the CUDA context" in str(check.raises(*given))
    with profile(activities=[ProfilerActivity.CPU]) as run, pytest.raises(RuntimeError):
        check.compiled(*given)
    assert "aten::masked_scatter" not in {event.name for event in run.events()}


@pytest.mark.parametrize("read", [lambda x, i: x[i], lambda x, i: x.index_select(0, i)])
def test_a_gather_from_an_empty_selection_raises_on_the_host(read):
    check = EMULATED.compile(lambda x, m, i: read(x[m], i) * 2, lowered=False)
    given = [(numbered((6, 2)), torch.arange(6) < n, torch.tensor([0, 1])) for n in (3, 0)]
    assert [check.agrees(*each) is None for each in given] == [True, False]


@pytest.mark.parametrize(("wait", "graphs"), [(0, 0), (2e6, 1)], ids=["idle", "shared"])
def test_only_steady_times_drop_a_graph(monkeypatch, wait, graphs):
    """The compiled form takes twice as long, and another process may make either form wait."""
    waits = itertools.cycle([0, wait, wait])
    times = (each + next(waits) for each in itertools.cycle([2e5, 1e5]))
    monkeypatch.setattr(accounts, "may_time", lambda: True)
    monkeypatch.setattr(Judge, "_time", lambda *_: next(times))
    check = EMULATED.compile(lambda x: x[x > 50], lowered=False)
    check(numbered([99]))
    assert check.report.graphs == graphs
