"""Compiled programs on real processes."""

import subprocess
import sys
from pathlib import Path

import pytest
import torch

pytestmark = pytest.mark.skipif(torch.__version__ < "2.13", reason="DTensor needs torch 2.13")


def torchrun(processes, *arguments):
    launcher = [sys.executable, "-m", "torch.distributed.run", "--standalone"]
    done = subprocess.run(
        [*launcher, "--local-addr=127.0.0.1", f"--nproc-per-node={processes}", "-m", *arguments],
        cwd=Path(__file__).parents[2],
        capture_output=True,
        text=True,
        timeout=900,
    )
    assert done.returncode == 0, done.stderr[:20_000]
    return done.stdout


@pytest.mark.parametrize(
    ("processes", "mesh"),
    [
        pytest.param(2, "on_a_line", marks=pytest.mark.slow),
        pytest.param(2, "writes_and_columns", marks=pytest.mark.slow),
        pytest.param(4, "on_a_square", marks=pytest.mark.slow),
    ],
)
def test_ranks_agree_with_one_device(processes, mesh):
    assert torchrun(processes, "tests.gloo_ranks", mesh).count("is done") == processes


@pytest.mark.slow
def test_example():
    assert "The losses match" in torchrun(4, "examples.tensor_parallel")


@pytest.mark.parametrize(
    ("processes", "checks"),
    [
        (2, "--no-codegen errors flattened short_lengths dropout several_results upstream ranked"),
        pytest.param(2, "--no-codegen rankings", marks=pytest.mark.slow),
        pytest.param(4, "--no-codegen rankings", marks=pytest.mark.slow),
        pytest.param(2, "training upstream", marks=pytest.mark.slow),
        pytest.param(2, "errors writes dropout control_flow bytes_sent", marks=pytest.mark.slow),
        pytest.param(2, "--no-codegen catalogue generated lengths dtypes", marks=pytest.mark.slow),
        pytest.param(4, "--no-codegen --line generated", marks=pytest.mark.slow),
        pytest.param(4, "--no-codegen gathered_columns generated writes", marks=pytest.mark.slow),
        pytest.param(4, "training strided", marks=pytest.mark.slow),
    ],
)
def test_ragged_values_agree_with_one_device(processes, checks):
    assert torchrun(processes, "tests.ragged_ranks", *checks.split()).count("is done") == processes
