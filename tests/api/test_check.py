"""python -m nzpass check."""

import re
import runpy
from pathlib import Path

import pytest
import torch

import nzpass
from nzpass import check
from nzpass.kernels.cpp import sources


def command(monkeypatch, *arguments):
    monkeypatch.setattr("sys.argv", ["nzpass", "check", *arguments])
    with pytest.raises(SystemExit) as end:
        runpy.run_module("nzpass", run_name="__main__")
    return end.value.code


def labels(folder):
    template = next((Path(nzpass.__file__).parent / "kernels" / folder).glob("entry.*")).read_text()
    tests = re.findall(r'label (?:==|in) (\(.*?\)|"\w+")', template)
    return set(re.findall(r"\w+", " ".join(tests)))


def test_it_prints_a_table_and_fails_on_a_difference(monkeypatch, capsys):
    monkeypatch.setattr(check, "PROGRAMS", check.PROGRAMS[1:2])
    assert not command(monkeypatch, "--device", "cpu", "--power", "10")
    assert re.search(r"mask.nonzero\(\) +equal( +\d+){3} +[\d.]+x", capsys.readouterr().out)

    generate = sources.kernel

    def half_written(label, *args, **values):
        wrong = {"count": values["count"] // 2} if label == "coordinates" else {}
        return generate(label, *args, **values | wrong)

    monkeypatch.setattr(sources, "kernel", half_written)
    assert command(monkeypatch, "--device", "cpu")
    assert re.search("DIFFERS|FAILS", capsys.readouterr().out)


def test_a_device_that_is_not_there(monkeypatch, capsys):
    assert command(monkeypatch, "--device", "cuda:99") == 2
    assert "cannot use the device cuda:99" in capsys.readouterr().err


@pytest.mark.slow
def test_it_runs_every_cpp_kernel(monkeypatch):
    generate, seen = sources.kernel, set()
    monkeypatch.setattr(sources, "kernel", lambda n, *a, **k: seen.add(n) or generate(n, *a, **k))
    assert check.check(torch.device("cpu"), 20)
    # These need torchvision, and Inductor's C++ wrapper.
    assert labels("cpp") - seen <= {"suppress", "check"}


@pytest.mark.slow
def test_it_runs_every_triton_kernel(gpu, monkeypatch):
    monkeypatch.setattr(check, "kernels_for", lambda *_: "triton")
    monkeypatch.setattr(check, "ROUNDS", 1)
    assert check.check(torch.device("cpu"), 12)
    assert {name.removeprefix("nzpass_") for name, _ in gpu.kernels} >= labels("triton") | {
        "compress",
        "expand",
    }
