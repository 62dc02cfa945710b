"""The CPU kernels against eager, stock Inductor, NumPy and Polars, through the whole call.

python -m benchmarks.cpu [--threads 1 8] [--only targets] [--plot cpu.png]
"""

import argparse
import functools
import itertools
import multiprocessing
import os
from collections.abc import Callable
from concurrent.futures import ProcessPoolExecutor
from typing import Any

import torch

from benchmarks.family import family
from benchmarks.orders import orders
from benchmarks.removal import removal
from benchmarks.selections import SWEEP, consumers, large, layouts, sweep, targets
from benchmarks.tables import table
from examples.timing import compiled, race

DENSITIES = (0.01, 0.5, 0.9)
ALONE = "one thread"
PEERS = ("eager", "stock", "numpy", "polars")
WITHOUT_STOCK = ("removal", "orders", "consumers")  # it cannot trace all of them, or takes too long


SUITES = {
    "targets": targets,
    "large": large,
    "consumers": consumers,
    "sweep": sweep,
    "layouts": layouts,
    "family": family,
    "removal": removal,
    "orders": orders,
}


def measure(suite: str, threads: int) -> list[tuple[str, float, dict]]:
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
            if suite not in WITHOUT_STOCK:
                functions[case.work]["stock"] = compiled(case.function, fullgraph=True)
        if case.alone and threads > 1:
            limited = {"cpp.threads": 1}
            alone = functools.partial(compiled, case.function, backend="nzpass", options=limited)
            functions[case.work][ALONE] = functions[case.work].get(ALONE) or alone()
        calls = {name: case.call(function) for name, function in functions[case.work].items()}
        tolerance = {"rtol": 0, "atol": 0} if case.exact else {"rtol": 1e-4, "atol": 1e-5}
        torch.testing.assert_close(calls["nzpass"](), calls["eager"](), **tolerance)
        results.append((case.work, case.density, race(calls | case.others)))
    return sorted(results, key=lambda result: list(functions).index(result[0]))


def show(results: list[tuple[str, float, dict]]) -> str:
    """A row for each work, whose cells have a figure for each density."""
    peers = list(dict.fromkeys(p for result in results for p in result[2] if p != "nzpass"))
    lines = []
    for work, group in itertools.groupby(results, key=lambda result: result[0]):
        times = [seconds for _, _, seconds in group]
        ratios = {p: [s[p] / s["nzpass"] for s in times if p in s] for p in peers}
        micros = " / ".join(f"{seconds['nzpass'] * 1e6:.0f}" for seconds in times)
        cells = [" / ".join(map(rounded, ratios[peer])) for peer in peers]
        lines.append([work, micros, *cells])
    return table(["work", "us", *peers], lines)


def rounded(ratio: float) -> str:
    return f"{ratio:.{(ratio < 2) + (ratio < 10)}f}"


def plot(sweeps: dict[int, list], path: str) -> None:
    from matplotlib.figure import Figure

    figure = Figure(figsize=(10, 3.6 * len(sweeps)), layout="constrained")
    grid = figure.subplots(len(sweeps), 2, squeeze=False, sharex=True, sharey=True)
    for row, (threads, results) in zip(grid, sweeps.items(), strict=True):
        for axes, work in zip(row, ("nonzero", "x[x > t]"), strict=True):
            times = [s for name, d, s in results if name.startswith(work) and d == 0.5]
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
            print(f"\n{suite}, {threads} thread(s)\n\n{show(results)}", flush=True)
            if suite == "sweep":
                sweeps[threads] = results
    if sweeps:
        plot(sweeps, arguments.plot)
        print(f"\nThe plot is in {arguments.plot}")


if __name__ == "__main__":
    main()
