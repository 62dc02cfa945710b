"""The Triton kernels of the grouped products, under Triton's interpreter and on a GPU."""

import os
import re
import subprocess
import sys
from pathlib import Path

import pytest
import torch
import torch.nn.functional as F

from benchmarks.by_hand import peak_bytes
from nzpass import ops
from nzpass.kernels.triton import products, tuning
from tests.groups import flattened, reasons, replays
from tests.harness import EMULATED

# The rows of each group, and the sizes of its matrix.
CASES = [
    ([0, 37, 1, 0, 64, 65, 0], 5, 3),
    ([3], 1, 1),
    ([700, 0, 900], 33, 70),
    ([1] * 40 + [130], 16, 130),
    ([128, 129, 255], 128, 136),
]


def compare(counts, inner, width, device, dtype):
    def integers(*shape):  # their products are exact in every precision
        return torch.randint(-2, 3, shape).to(device, dtype)

    ends = torch.tensor(counts, device=device).cumsum(0)
    rows, others = integers(sum(counts), 2 * inner)[:, ::2], integers(sum(counts), width)
    rows[-1, 0] = torch.nan  # which may reach no other group
    parts = rows.double().split(counts)
    exactly = {"rtol": 0, "atol": 0, "equal_nan": True}
    for matrices in integers(len(counts), inner, width), integers(len(counts), width, inner).mT:
        wanted = torch.cat([a @ b for a, b in zip(parts, matrices.double(), strict=True)])
        got = products.grouped_mm(rows, matrices, ends)
        torch.testing.assert_close(got, wanted.to(dtype), **exactly)
    pairs = zip(parts, others.double().split(counts), strict=True)
    wanted = torch.stack([a.T @ b for a, b in pairs]).to(dtype)
    torch.testing.assert_close(products.grouped_outer(rows, others, ends), wanted, **exactly)


def interpreted():
    products.segments.multiply = products.segments.multiply_transposed = None
    products.segments.suits_torch = lambda *matrices: False
    tuning.LARGE_PRODUCT = tuning.RELAID_FROM = 1
    for case in CASES:
        compare(*case, "cpu", torch.float32)


def test_under_the_interpreter():
    pytest.importorskip("triton", "3.7")  # before, its interpreter runs no `for` with a new NumPy
    command = [sys.executable, "-c", f"import {__name__} as test; test.interpreted()"]
    settings = {"env": {**os.environ, "TRITON_INTERPRET": "1"}, "cwd": Path(__file__).parents[2]}
    run = subprocess.run(command, capture_output=True, text=True, **settings)
    assert run.returncode == 0, run.stderr


@pytest.mark.gpu
@pytest.mark.parametrize("precision", ["ieee", "tf32"])
@pytest.mark.parametrize("dtype", [torch.float16, torch.bfloat16, torch.float32, torch.float64])
def test_on_a_gpu(dtype, precision, monkeypatch):
    monkeypatch.setattr(torch.backends.cuda.matmul, "fp32_precision", precision)
    monkeypatch.setattr(tuning, "LARGE_PRODUCT", 1)
    monkeypatch.setattr(tuning, "RELAID_FROM", 1)
    for case in CASES:
        compare(*case, "cuda", dtype)


def test_without_these_kernels_memory_does_not_grow_with_rows_times_matrices():
    rows, matrices = torch.ones(2048, 128).double(), torch.ones(2, 128, 128).double()
    ends = torch.tensor([5, 2048])
    peak, result = peak_bytes(lambda: ops.GROUPED_MM(rows, matrices, ends))
    assert result.eq(128).all() and peak < 4 * (rows.nbytes + matrices.nbytes)


def experts(x, choice, up, down):
    out = torch.zeros_like(x)
    for e in choice.unique():
        if e == 2:
            continue
        (token,) = torch.where(choice == e)
        out.index_add_(0, token, (F.linear(x[token].half(), up[e]).clamp(-1, 1) @ down[e]).float())
    return out


def falling(x, choice, up, down):
    return torch.cat([x[choice == e].half() @ down[e] for e in choice.unique().flip(0)])


@pytest.mark.parametrize("function", [experts, falling])
def test_large_experts_in_half_precision_are_read_where_they_lie(triton, function):
    def sparse(*shape, dtype=torch.half):  # few enough that the sums are exact
        return (torch.randn(shape) / 4).round().to(dtype).requires_grad_()

    check = triton.compile(function, lowered=False)
    for used in ([0, 1, 2, 3], [1, 3]):
        choice = torch.tensor(used).repeat(2)
        with replays() as spy:
            torch._dynamo.reset()
            check(
                sparse(len(choice), 384, dtype=torch.float),
                choice,
                sparse(4, 384, 384),
                sparse(4, 384, 384),
            )
        assert spy.called == (function is falling)
    assert flattened(check.report), reasons(check.report)
    assert not re.search(r"empty_strided_cuda\(\([^)]*384, 384\)", check.report.code)


def for_each_token(x, choice, weights):
    return torch.stack([x[t] @ weights[choice[t]] for t in range(len(x))])


def pooled(x, choice, weights):
    return torch.stack([x[choice == e].mean(0) @ weights[e] for e in choice.unique()])


def chosen(x, choice, weights):
    found = []
    for e in choice.unique():
        matrix = weights[e] if e > 1 else weights[3 - e]
        found.append(x[choice == e] @ matrix)
    return torch.cat(found)


@pytest.mark.parametrize("function", [for_each_token, pooled, chosen])
def test_no_large_matrix_is_copied_for_each_round(gpu, function):
    check = EMULATED.compile(function, lowered=False)
    check(torch.ones(8, 384).half(), torch.arange(8) % 4, torch.ones(4, 384, 384).half())
    assert not flattened(check.report)
