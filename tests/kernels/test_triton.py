"""What is particular to the Triton kernels, as far as it can be shown with or without a GPU."""

import pytest
import sympy
import torch

import nzpass
from nzpass._torch.triton_calls import load_kernel
from nzpass.kernels.triton import sources as kernels
from nzpass.kernels.triton import tuning
from tests.api.test_api import python
from tests.harness import numbered, quick, random_mask

pytest.importorskip("triton")


@pytest.mark.parametrize("capability", quick([90], [80, 90]))
def test_every_variant_compiles_without_spills(capability):
    from tests.cubins import resources, variants

    usage = {name: resources(kernel, dtypes, capability) for name, kernel, dtypes in variants()}
    assert len(usage) > 90
    spilled = {name: use["STACK"] + use["LOCAL"] for name, use in usage.items()}
    for name in spilled:  # Triton 3.6 and 3.8 spill a little there
        spilled[name] -= 16 * name.startswith("expand elements strided")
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
