"""The CPU kernels against eager, stock Inductor, NumPy and Polars, through the whole call.

python -m benchmarks.cpu [--threads 1 8] [--only targets] [--plot docs/cpu.png]
"""

import argparse
import multiprocessing
import os
from collections.abc import Callable, Iterator
from concurrent.futures import ProcessPoolExecutor
from typing import Any

import numpy as np
import torch

from benchmarks.cases import Case
from benchmarks.family import family
from benchmarks.removal import removal
from benchmarks.timing import compiled, race, table

DENSITIES = (0.01, 0.5, 0.9)
PEERS = ("eager", "stock", "numpy", "polars")
SWEEP = [2**power for power in range(9)]


def nonzero(x):
    return x.nonzero()


def above(x, threshold):
    return x[x > threshold]


def rows(x, mask):
    return x[mask]


def columns(x, mask):
    return x[:, mask]


def nonzero_case(work, shape, dtype, density, targets=None):
    import polars

    x = ((torch.rand(shape) < density) * (torch.rand(shape) + 1)).to(dtype)
    array = x.numpy()
    others = {"numpy": lambda: np.nonzero(array)}
    if x.dim() == 1:
        others = {"numpy": lambda: np.flatnonzero(array), "polars": polars.Series(array).arg_true}
    return Case(work, density, nonzero, (x,), others, targets or {})


def above_case(work, x, density, targets=None):
    import polars

    # A tensor threshold lets one compiled function serve every density.
    threshold = torch.tensor(1 - density).to(x.dtype)
    array, limit = x.numpy(), threshold.numpy()[()]
    others = {"numpy": lambda: array[array > limit]}
    if x.is_contiguous() and x.dtype != torch.float16:
        series = polars.Series(array.reshape(-1))
        others["polars"] = lambda: series.filter(series > float(limit))
    return Case(work, density, above, (x, threshold), others, targets or {})


def masked_case(work, function, x, length, density):
    mask = torch.rand(length) < density
    array, keep = x.numpy(), mask.numpy()
    return Case(work, density, function, (x, mask), {"numpy": lambda: function(array, keep)})


def targets(density: float) -> Iterator[Case]:
    yield nonzero_case("nonzero, bool 2^20", 2**20, torch.bool, density, {"numpy": 3})
    shape = (256, 128, 32)
    yield nonzero_case(f"nonzero, float32 {shape}", shape, torch.float32, density, {"eager": 10})
    x = torch.rand(2**20)
    yield above_case("x[x > t], float32 2^20", x, density, {"eager": 10, "polars": 1})
    within_a_tenth = {"stock": 1 / 1.1}
    yield nonzero_case("nonzero, bool 128", 128, torch.bool, density, within_a_tenth)
    yield above_case("x[x > t], float32 128", torch.rand(128), density, within_a_tenth)


def sweep(density: float) -> Iterator[Case]:
    for k in SWEEP if density == 0.5 else ():
        shape = (k, 128, 32)
        yield nonzero_case(f"nonzero, float32 {shape}", shape, torch.float32, density)
        yield above_case(f"x[x > t], float32 {shape}", torch.rand(shape), density)


def layouts(density: float) -> Iterator[Case]:
    yield above_case("x[x > t], float16 2^20", torch.rand(2**20).half(), density)
    yield above_case("x[x > t], float64 2^20", torch.rand(2**20).double(), density)
    yield above_case("x[x > t], transposed (1024, 1024)", torch.rand(1024, 1024).t(), density)
    images = torch.rand(4, 64, 64, 64).contiguous(memory_format=torch.channels_last)
    yield above_case("x[x > t], channels-last (4, 64, 64, 64)", images, density)
    yield above_case("x[x > t], float32 2^24", torch.rand(2**24), density)
    yield nonzero_case("nonzero, bool (2^19, 2)", (2**19, 2), torch.bool, density)
    yield masked_case("x[mask], (2^18, 4)", rows, torch.rand(2**18, 4), 2**18, density)
    yield masked_case("x[mask], (2048, 512)", rows, torch.rand(2048, 512), 2048, density)
    yield masked_case("x[:, mask], (2, 2^19)", columns, torch.rand(2, 2**19), 2**19, density)


SUITES = {
    "targets": targets,
    "sweep": sweep,
    "layouts": layouts,
    "family": family,
    "removal": removal,
}


def measure(suite: str, threads: int) -> list[tuple[str, float, dict, dict]]:
    """Runs in a process of its own: Polars fixes its thread count when it is imported."""
    os.environ["POLARS_MAX_THREADS"] = str(threads)
    torch.set_num_threads(threads)
    torch.manual_seed(0)
    functions: dict[str, dict[str, Callable[..., Any]]] = {}
    results = []
    for case in (case for density in DENSITIES for case in SUITES[suite](density)):
        if case.work not in functions:
            functions[case.work] = {
                "nzpass": compiled(case.function, backend="nzpass", options={"strict": True}),
                "eager": case.function,
            }
            if "disabled" not in case.others:  # stock cannot trace all of those
                functions[case.work]["stock"] = compiled(case.function, fullgraph=True)
        calls = {name: case.call(function) for name, function in functions[case.work].items()}
        tolerance = {"rtol": 0, "atol": 0} if case.exact else {"rtol": 1e-4, "atol": 1e-5}
        torch.testing.assert_close(calls["nzpass"](), calls["eager"](), **tolerance)
        results.append((case.work, case.density, race(calls | case.others), case.targets))
    return sorted(results, key=lambda result: list(functions).index(result[0]))


def show(results: list[tuple[str, float, dict, dict]]) -> str:
    lines, peers = (
        [],
        list(dict.fromkeys(p for result in results for p in result[2] if p != "nzpass")),
    )
    for work, density, seconds, wanted in results:
        ratios = {peer: seconds[peer] / seconds["nzpass"] for peer in peers if peer in seconds}
        verdicts = [
            f"{least:.2g}x {peer}: {'met' if ratios[peer] >= least else 'MISSED'}"
            for peer, least in wanted.items()
        ]
        cells = [f"{ratios[peer]:.2f}x" if peer in ratios else "" for peer in peers]
        time = f"{seconds['nzpass'] * 1e6:.0f}"
        lines.append(
            [work, "" if density is None else f"{density:.0%}", time, *cells, ", ".join(verdicts)]
        )
    return table(["work", "selected", "nzpass, us", *(f"vs {p}" for p in peers), "target"], lines)


def plot(sweeps: dict[int, list], path: str) -> None:
    from matplotlib.figure import Figure

    figure = Figure(figsize=(10, 3.6 * len(sweeps)), layout="constrained")
    grid = figure.subplots(len(sweeps), 2, squeeze=False, sharex=True, sharey=True)
    for row, (threads, results) in zip(grid, sweeps.items(), strict=True):
        for axes, work in zip(row, ("nonzero", "x[x > t]"), strict=True):
            times = [seconds for name, _, seconds, _ in results if name.startswith(work)]
            for color, name in enumerate(("nzpass", *PEERS)):
                if name in times[0]:
                    micros = [seconds[name] * 1e6 for seconds in times]
                    axes.plot(SWEEP, micros, "o-", label=name, color=f"C{color}")
            axes.set_xscale("log", base=2)
            axes.set_xticks(SWEEP, map(str, SWEEP))
            axes.set(yscale="log", xlabel="k", ylabel="microseconds a call")
            axes.set_title(f"{work}, {threads} thread(s)")
            axes.legend()
    figure.suptitle("float32 of shape (k, 128, 32), half selected")
    figure.savefig(path, dpi=90)


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--threads", type=int, nargs="+", default=[1, torch.get_num_threads()])
    parser.add_argument("--only", choices=SUITES, nargs="+", default=list(SUITES))
    parser.add_argument("--plot", default="cpu-benchmark.png", help="where to draw the sweep")
    arguments = parser.parse_args()

    print(f"torch {torch.__version__}, {torch.backends.cpu.get_cpu_capability()}")
    sweeps = {}
    for suite in arguments.only:
        for threads in dict.fromkeys(arguments.threads):
            with ProcessPoolExecutor(1, multiprocessing.get_context("spawn")) as process:
                results = process.submit(measure, suite, threads).result()
            if threads > 1:  # the targets are for one thread
                results = [(*result[:3], {}) for result in results]
            print(f"\n{suite}, {threads} thread(s)\n\n{show(results)}", flush=True)
            if suite == "sweep":
                sweeps[threads] = results
    if sweeps:
        plot(sweeps, arguments.plot)
        print(f"\nThe plot is in {arguments.plot}")


if __name__ == "__main__":
    main()
