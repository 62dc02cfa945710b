"""Compares every kernel with eager on one device, and prints a table for a bug report."""

import importlib.metadata
import platform
import statistics
from collections.abc import Callable
from typing import Any

import torch
from torch.utils.benchmark import Timer

from nzpass._torch.frames import extra_compile
from nzpass.backend import Backend
from nzpass.check.programs import PROGRAMS, Data, Program, sample
from nzpass.kernels.choice import kernels_for
from nzpass.report import Report

# Lengths, on both sides of a tile's, and the share that is selected.
CASES = [(70_001, 0.5), (5, 0.5), (4096, 1.0), (4097, 0.0), (33_333, 0.01)]
ROUNDS = 5


def check(device: torch.device, power: int) -> bool:
    """Says whether every result was eager's. It times 2 ** `power` elements."""
    kernels = kernels_for("auto", device)
    name = torch.cuda.get_device_name(device) if device.type == "cuda" else platform.machine()
    packages = ["nzpass", "torch", *["triton"] * (kernels == "triton")]
    print(", ".join(f"{package} {importlib.metadata.version(package)}" for package in packages))
    print(f"{device} ({name}), {kernels} kernels, {torch.get_num_threads()} threads")
    print(f"Times are in microseconds, for 2^{power} elements of which half are selected.\n")
    print(_row("program", "result", "nzpass", "eager", "copy", "speed-up"))
    timed = sample(2**power, 0.5, device)
    passed = [_run(program, timed) for program in PROGRAMS]
    print(f"\n{sum(passed)} of {len(passed)} programs equal eager.")
    return all(passed)


def _row(name: str, result: str, *figures: str) -> str:
    return f"{name:24} {result:8}{''.join(f'{figure:>10}' for figure in figures)}".rstrip()


def _run(program: Program, timed: Data) -> bool:
    def compiled(dynamic: bool) -> Callable[[Data], Any]:
        # A report bypasses the caches, so that this machine builds each kernel.
        options = {"strict": True, **program.options}
        return extra_compile(
            program.function,
            backend=Backend(Report()),
            options=options,
            dynamic=dynamic,
            fullgraph=True,
        )

    try:
        fast, figures = compiled(dynamic=True), []
        for length, density in CASES:
            _compare(program, fast, sample(length, density, timed.x.device))
        if program.timed:
            _compare(program, fast := compiled(dynamic=False), timed)
            ours, eager, copy = _times([fast, program.function, lambda data: data.x.clone()], timed)
            figures = [*(f"{t * 1e6:.0f}" for t in (ours, eager, copy)), f"{eager / ours:.2f}x"]
    except (AssertionError, RuntimeError) as error:
        print(_row(program.name, "DIFFERS" if type(error) is AssertionError else "FAILS"))
        print(f"    {' '.join(str(error).split())[:300]}", flush=True)
        return False
    print(_row(program.name, "equal", *figures), flush=True)
    return True


def _compare(program: Program, fast: Callable[[Data], Any], data: Data) -> None:
    def results(function: Callable[[Data], Any]) -> Any:
        result = function(data)
        return (result, torch.autograd.grad(result, data.x, result)) if program.tracked else result

    data.x.requires_grad_(program.tracked)
    torch.testing.assert_close(results(fast), results(program.function), rtol=0, atol=0)


def _times(functions: list[Callable[[Data], Any]], data: Data) -> list[float]:
    """The median seconds of each, from interleaved rounds."""
    timers = [
        Timer("f(data)", globals={"f": f, "data": data}, num_threads=torch.get_num_threads())
        for f in functions
    ]
    calls = 2 if data.x.is_cpu else 20
    rounds = [[timer.timeit(calls).median for timer in timers] for _ in range(ROUNDS)]
    return list(map(statistics.median, zip(*rounds, strict=True)))
