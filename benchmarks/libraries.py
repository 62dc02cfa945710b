"""Library code or whole programs, against eager and stock Inductor.

    python -m benchmarks.libraries [programs | fields | groups | names...] [--threads 2]
    python -m benchmarks.libraries programs --device cuda --jobs 8

For library code and `six_sites`, stock has Dynamo's capture flags on. It sits out the loops over
groups, whose rounds it would compile one by one.

Dynamo remembers, for all backends, a library function that one of them gave up on. So each
contender has a process of its own, and they take turns. Its first call is timed with an empty
cache, after one small compile that loads the compiler and builds its header. `--jobs` programs
compile at the same time, and are then timed one after another.
"""

import argparse
import contextlib
import multiprocessing
import os
import statistics
import sys
import tempfile
import time
from concurrent.futures import ProcessPoolExecutor, ThreadPoolExecutor

import torch

from benchmarks import fields, groups, programs, workloads
from benchmarks.tables import table
from examples.timing import burst, interleaved

SUITES = {"workloads": workloads.CASES, "programs": programs.CASES, "fields": fields.CASES}
SUITES["groups"] = groups.CASES


def six_sites():
    """A graph that is nearly all sites, so that stock has little to compile."""

    def function(x, ids, members):
        selections = x[torch.isin(ids, members)], x[x > 0.5] * 2, ids[x < 0.1]
        return ids.unique(return_counts=True), ids.bincount(), selections

    torch.manual_seed(0)
    return function, [(torch.rand(10**5), torch.randint(1000, [10**5]), torch.randint(1000, [100]))]


CAPTURED = workloads.CASES | {"six_sites": six_sites}
CASES = CAPTURED | programs.CASES | fields.CASES | groups.CASES

_ready = {}  # in a contender's process: its device, and the call to time


def start(name, cache, capture, threads, device):
    _ready["device"] = torch.device(device)
    os.environ["TORCHINDUCTOR_CACHE_DIR"] = f"{cache}/{name}"
    torch.set_num_threads(threads)
    torch._dynamo.config.capture_dynamic_output_shape_ops = capture and name == "inductor"
    torch._dynamo.config.capture_scalar_outputs = capture and name == "inductor"
    if name != "eager":
        torch.compile(lambda x: x.sin(), backend=name)(torch.zeros(64, device=device))


def prepare(name, case):
    """Compiles a case for all its inputs, checks it, and returns the seconds that took."""
    torch._dynamo.reset()
    with _ready["device"]:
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
    seconds = burst(_ready["call"], calls, torch.get_device_module(_ready["device"]).synchronize)
    if torch.get_num_threads() > 1:
        time.sleep(0.05)  # OpenMP's threads spin after their work, on the next contender's cores
    return seconds


def prepared(case, given, stack):
    """Each contender's seconds to compile, and a function that times its calls."""
    cache = stack.enter_context(tempfile.TemporaryDirectory())
    spawn, compiling, bursts = multiprocessing.get_context("spawn"), {}, {}
    for name in ("nzpass", *["inductor"] * (case not in groups.CASES), "eager"):
        settings = name, cache, case in CAPTURED, given.threads, given.device
        process = stack.enter_context(ProcessPoolExecutor(1, spawn, start, settings))
        compiling[name] = process.submit(prepare, name, case).result()
        bursts[name] = lambda calls, process=process: process.submit(timed, calls).result()
    return compiling, bursts


def measure(cases, given):
    """For each case, each contender's seconds to compile, and its seconds a call."""
    with contextlib.ExitStack() as stack, ThreadPoolExecutor(len(cases)) as threads:
        ready = list(threads.map(lambda case: prepared(case, given, stack), cases))
        for case, (compiling, bursts) in zip(cases, ready, strict=True):
            yield case, compiling, interleaved(bursts)


def main():
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("names", nargs="*", default=["workloads"])
    parser.add_argument("--threads", type=int, default=1)
    parser.add_argument("--device", default="cpu")
    parser.add_argument("--jobs", type=int, default=1)
    given, rows, speed_ups = parser.parse_args(), [], []
    cases = [each for name in given.names for each in SUITES.get(name, [name])]
    batches = (cases[first : first + given.jobs] for first in range(0, len(cases), given.jobs))
    for case, compiling, seconds in (each for batch in batches for each in measure(batch, given)):
        speed_ups.append(seconds["eager"] / seconds["nzpass"])
        ratios = [f"{speed_ups[-1]:.2f}x", "", ""]
        if "inductor" in seconds:
            ratios[1] = f"{seconds['inductor'] / seconds['nzpass']:.2f}x"
            ratios[2] = f"{compiling['nzpass'] / compiling['inductor']:.2f}x"
        rows.append([case, f"{seconds['nzpass'] * 1e6:.0f}", *ratios, f"{compiling['nzpass']:.1f}"])
        print(*rows[-1], file=sys.stderr)
    header = ["work", "nzpass, us", "vs eager", "vs stock", "compile, of stock's", "compile, s"]
    print(f"torch {torch.__version__}\n\n{table(header, rows)}\n")
    print(f"Geometric mean against eager: {statistics.geometric_mean(speed_ups):.2f}x")


if __name__ == "__main__":
    main()
