"""Library code or whole programs, against eager and stock Inductor.

    python -m benchmarks.libraries [programs | fields | names...] [--threads 2]

For library code and `six_sites`, stock has Dynamo's capture flags on.

Dynamo remembers, for all backends, a library function that one of them gave up on. So each
contender has a process of its own, and they take turns. Its first call is timed with an empty
cache, after one small compile that loads the compiler and builds its header.
"""

import argparse
import contextlib
import multiprocessing
import os
import statistics
import sys
import tempfile
import time
from concurrent.futures import ProcessPoolExecutor

import torch

from benchmarks import fields, programs, workloads
from benchmarks.tables import table
from examples.timing import burst, interleaved

SUITES = {"workloads": workloads.CASES, "programs": programs.CASES, "fields": fields.CASES}


def six_sites():
    """A graph that is nearly all sites, so that stock has little to compile."""

    def function(x, ids, members):
        selections = x[torch.isin(ids, members)], x[x > 0.5] * 2, ids[x < 0.1]
        return ids.unique(return_counts=True), ids.bincount(), selections

    torch.manual_seed(0)
    return function, [(torch.rand(10**5), torch.randint(1000, [10**5]), torch.randint(1000, [100]))]


CAPTURED = workloads.CASES | {"six_sites": six_sites}
CASES = CAPTURED | programs.CASES | fields.CASES

_ready = {}  # in a contender's process: the call to time


def start(name, cache, capture, threads):
    os.environ["TORCHINDUCTOR_CACHE_DIR"] = f"{cache}/{name}"
    torch.set_num_threads(threads)
    torch._dynamo.config.capture_dynamic_output_shape_ops = capture and name == "inductor"
    torch._dynamo.config.capture_scalar_outputs = capture and name == "inductor"
    if name != "eager":
        torch.compile(lambda x: x.sin(), backend=name)(torch.zeros(64))


def prepare(name, case):
    """Compiles a case for all its inputs, checks it, and returns the seconds that took."""
    torch._dynamo.reset()
    function, inputs = CASES[case]()
    fast = function if name == "eager" else torch.compile(function, backend=name)
    before = time.perf_counter()
    results = [step(fast, function, arguments, case) for arguments in inputs]
    seconds = time.perf_counter() - before
    wanted = [step(function, function, arguments, case) for arguments in inputs]
    # A rounding may give the ray marcher one more step, of about 1e-3.
    atol = 2e-3 if case in programs.CASES else 1e-4
    torch.testing.assert_close(results, wanted, rtol=1e-4, atol=atol)
    _ready["call"] = lambda: step(fast, function, inputs[0], case)
    return seconds


def step(form, function, arguments, case):
    """A call of one form of a function; of a training program, with its backward."""
    result = form(*arguments)
    if case in workloads.CASES or not getattr(result, "requires_grad", False):
        return result
    leaves = [*getattr(function, "params", ()), *(a for a in arguments if a.requires_grad)]
    return result, torch.autograd.grad(result, leaves, materialize_grads=True)


def timed(calls):
    seconds = burst(_ready["call"], calls)
    if torch.get_num_threads() > 1:
        time.sleep(0.05)  # OpenMP's threads spin after their work, on the next contender's cores
    return seconds


def measure(case, threads):
    """Each contender's seconds to compile, and its seconds a call."""
    with contextlib.ExitStack() as stack:
        cache = stack.enter_context(tempfile.TemporaryDirectory())
        spawn, compiling, bursts = multiprocessing.get_context("spawn"), {}, {}
        for name in ("nzpass", "inductor", "eager"):
            settings = name, cache, case in CAPTURED, threads
            process = stack.enter_context(ProcessPoolExecutor(1, spawn, start, settings))
            compiling[name] = process.submit(prepare, name, case).result()
            bursts[name] = lambda calls, process=process: process.submit(timed, calls).result()
        return compiling, interleaved(bursts)


def main():
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("names", nargs="*", default=["workloads"])
    parser.add_argument("--threads", type=int, default=1)
    arguments, rows, speed_ups = parser.parse_args(), [], []
    for case in (each for name in arguments.names for each in SUITES.get(name, [name])):
        compiling, seconds = measure(case, arguments.threads)
        eager, stock = (seconds[peer] / seconds["nzpass"] for peer in ("eager", "inductor"))
        speed_ups.append(eager)
        ratios = [f"{r:.2f}x" for r in (eager, stock, compiling["nzpass"] / compiling["inductor"])]
        rows.append([case, f"{seconds['nzpass'] * 1e6:.0f}", *ratios, f"{compiling['nzpass']:.1f}"])
        print(*rows[-1], file=sys.stderr)
    header = ["work", "nzpass, us", "vs eager", "vs stock", "compile, of stock's", "compile, s"]
    print(f"torch {torch.__version__}\n\n{table(header, rows)}\n")
    print(f"Geometric mean against eager: {statistics.geometric_mean(speed_ups):.2f}x")


if __name__ == "__main__":
    main()
