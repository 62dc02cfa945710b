"""What is particular to the Triton kernels, as far as it can be shown with or without a GPU."""

from pathlib import Path

import pytest
import sympy
import torch

import nzpass
from nzpass._torch.triton_calls import load_kernel
from nzpass.kernels.triton import sources as kernels
from nzpass.kernels.triton import tuning
from tests.api.test_api import python
from tests.harness import CUDA, EMULATED, numbered, quick, random_mask, relaid

pytest.importorskip("triton")

NOT_READY, AGGREGATE, INCLUSIVE = 0, 1, 2


@pytest.fixture(params=[EMULATED, pytest.param(CUDA, marks=pytest.mark.gpu)], ids=str)
def triton(request):
    if request.param is EMULATED:
        request.getfixturevalue("gpu")
    return request.param


@pytest.fixture
def single_pass(monkeypatch):
    monkeypatch.setattr(tuning, "SINGLE_PASS_FROM", 1)


@pytest.mark.parametrize("capability", quick([90], [80, 90]))
def test_every_variant_compiles_without_spills(capability):
    from tests.cubins import resources, variants

    usage = {name: resources(kernel, dtypes, capability) for name, kernel, dtypes in variants()}
    assert len(usage) > 90
    spilled = {name: use["STACK"] + use["LOCAL"] for name, use in usage.items()}
    for name in spilled:  # for sm_80, Triton 3.9 spills a word in the single pass over bytes
        spilled[name] -= 8 * (capability == 80 and name.startswith("select") and "int8" in name)
    assert {name: size for name, size in spilled.items() if size > 0} == {}


def test_the_interpreter_runs_the_kernels_on_cpu_tensors(tmp_path, monkeypatch):
    monkeypatch.setenv("TRITON_INTERPRET", "1")
    code = """
import torch, nzpass
def f(x, n):
    return x[x.exp() * 2 + 1 > 4], (x > 0.5).nonzero(), n.bincount(), x.repeat_interleave(n)
inputs = torch.arange(5000) % 9 / 8, torch.randint(3, [5000])
torch.testing.assert_close(nzpass.compile(f, options={"kernels": "triton"})(*inputs), f(*inputs))
print(nzpass.explain(f, options={"kernels": "triton"})(*inputs).code)
"""
    assert "nzpass_compress" in python(code, tmp_path)


@pytest.mark.parametrize("layout", ["contiguous", "transposed"])
def test_single_pass(triton, single_pass, layout):
    check = triton.compile(lambda x, y, t: (y[x > t], (x > t).nonzero()), dynamic=True)
    for shape in [(70, 300), (64, 128), (3, 5), (3, 2731), (2, 8191)]:
        for threshold in (-1.0, 0.5, 0.99, 2.0):
            x, y = relaid(torch.rand(shape), layout), relaid(numbered(shape), layout)
            kept, _ = check(x, y, torch.tensor(threshold))
            assert kept.untyped_storage().nbytes() <= kept.nbytes * tuning.SINGLE_PASS_SLACK
    assert check.calls("select") == check.report.graphs
    assert check.calls("scan") == check.calls("compress") == 0


def test_single_pass_results_are_not_overwritten_and_have_gradients(triton, single_pass):
    def select(x, mask):
        first = x[mask]
        second = (x * 2)[(x * first.sum()).flip(0) > 50]
        return first, second, x + second.sum()

    triton.compile(select)(numbered([9000]).requires_grad_(), torch.arange(9000) % 3 == 0)


def test_the_tuning_table_chooses_by_length(triton, monkeypatch):
    monkeypatch.setattr(tuning, "SINGLE_PASS_FROM", 3000)
    check = triton.compile(lambda short, long: (short[short > 50], long[long > 50]))
    check(numbered([2999]), numbered([3000]))
    assert (check.calls("select"), check.calls("scan"), check.calls("compress")) == (1, 1, 1)


def test_tally_of_many_programs(triton, monkeypatch):
    monkeypatch.setattr(tuning, "TALLY_PROGRAMS", 3)
    check = triton.compile(lambda n: torch.ops.nzpass.tally(n), lowered=False, dynamic=True)
    for length, low, high in [(20_000, 0, 9), (2049, -7, -1), (2, 3, 5), (9000, 2**52, 2**53)]:
        check(torch.randint(low, high, [length]))


def test_prefix_sum_over_many_programs(triton, monkeypatch):
    monkeypatch.setitem(tuning.SHAPES, "prefix", tuning.Shape(32, 1))
    monkeypatch.setattr(tuning, "PREFIX_PROGRAMS", 4)
    for blocks in (0, 1, 31, 32, 33, 128, 129, 700):
        counts = torch.randint(1025, (blocks,), dtype=torch.int32, device=triton.device)
        selection = torch.full((17 * blocks + 1,), -1, device=triton.device)
        kernel = kernels.prefix(sympy.Integer(blocks * 1024))
        load_kernel(kernel.source, kernel.name)[(int(kernel.grid),)](counts, selection)
        assert selection.tolist() == [-1] * 16 * blocks + [0, *counts.cumsum(0).tolist()]


def test_a_wrong_count_writes_nothing_out_of_bounds(triton):
    kernel = kernels.coordinates([sympy.Integer(5000)], sympy.Integer(1500))
    selection = torch.ops.nzpass.scan(torch.ones(5000, device=triton.device))
    out = torch.full((5000,), -1, device=triton.device)
    load_kernel(kernel.source, kernel.name)[(int(kernel.grid),)](selection, out)
    assert out.tolist() == [*range(1500), *[-1] * 3500]


@pytest.fixture
def look_back():
    """Kernels that run the look-back functions on prepared states, with a window of 32 tiles."""
    here = Path(__file__).parents[1]
    device = Path(kernels.__file__).with_name("device.py").read_text()
    return lambda name: load_kernel(f"{device}\n\n{(here / 'look_back.py').read_text()}", name)


def states(*tiles, device="cpu"):
    return torch.tensor([count * 4 + flag for flag, count in tiles], device=device)


@pytest.mark.parametrize(
    ("tiles", "found", "remaining"),
    [
        ([(INCLUSIVE, 5), (INCLUSIVE, 9)], 9, 0),
        ([(NOT_READY, 0), (INCLUSIVE, 2**40), (AGGREGATE, 3), (AGGREGATE, 0)], 2**40 + 3, 0),
        ([(AGGREGATE, 5), (AGGREGATE, 9)], 14, 0),
        ([(INCLUSIVE, 5), (NOT_READY, 0)], 0, 2),
        ([(INCLUSIVE, 5), (NOT_READY, 0), (AGGREGATE, 3), (AGGREGATE, 4)], 7, 2),
        ([(INCLUSIVE, 5), *[(AGGREGATE, 2)] * 40], 64, 9),
    ],
)
def test_one_look_back(triton, look_back, tiles, found, remaining):
    out = torch.zeros(2, dtype=torch.int64, device=triton.device)
    look_back("once")[(1,)](states(*tiles, device=triton.device), out, len(tiles), num_warps=1)
    assert out.tolist() == [found, remaining]


def test_look_back_waits_for_a_tile_that_is_not_ready(gpu, look_back, monkeypatch):
    from tests.emulation import memory, ptx

    monkeypatch.setattr(ptx, "MAX_STEPS", 5000)
    tiles = states((INCLUSIVE, 100), (NOT_READY, 0), *[(AGGREGATE, 1)] * 50, (NOT_READY, 0))
    out = torch.zeros(1, dtype=torch.int64)
    with pytest.raises(memory.Fault, match="does not end"):
        look_back("whole")[(1,)](tiles, out, 52, 7, num_warps=1)
    assert tiles[52] == 7 * 4 + AGGREGATE
    tiles[1] = 20 * 4 + AGGREGATE
    look_back("whole")[(1,)](tiles, out, 52, 7, num_warps=1)
    assert out.item() == 170 and tiles[52] == 177 * 4 + INCLUSIVE


def test_kernels_that_cannot_run_say_what_to_do(monkeypatch):
    def select(x):
        return x[x > 0]

    with pytest.raises(nzpass.OptionError, match=r"(?s)x\[x > 0\].*TRITON_INTERPRET=1"):
        nzpass.compile(select, options={"kernels": "triton"})(torch.randn(7, 11))
    monkeypatch.setattr("nzpass.kernels.triton.triton_installed", lambda: False)
    with pytest.raises(nzpass.CompilerError, match="pip install triton") as missing:
        nzpass.compile(select, options={"kernels": "triton"})(torch.randn(7, 11))
    assert "portable" not in str(missing.value)


def test_rows_in_every_position(triton):
    check = triton.compile(
        lambda x, m: (x[m[:2]], x[:, m], x[..., m[:1100].repeat(2)[: x.shape[2]]])
    )
    check(numbered((2, 1030, 5)).requires_grad_(), random_mask(1030, 0.5))
