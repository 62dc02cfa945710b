"""Library code against eager and stock Inductor with capture on, on one thread.

    python -m benchmarks.libraries [names...]

Dynamo remembers, for all backends, a library function that one of them gave up on. So each
contender has a process of its own, and they take turns. Its first call is timed with an empty
cache, after one small compile that loads the compiler and builds its header.
"""

import contextlib
import multiprocessing
import os
import statistics
import sys
import tempfile
import time
from concurrent.futures import ProcessPoolExecutor

import torch

from benchmarks.timing import burst, interleaved, table
from benchmarks.workloads import CASES

_ready = {}  # in a contender's process: the call to time


def start(name, cache):
    os.environ["TORCHINDUCTOR_CACHE_DIR"] = f"{cache}/{name}"
    torch.set_num_threads(1)
    torch._dynamo.config.capture_dynamic_output_shape_ops = name == "inductor"
    torch._dynamo.config.capture_scalar_outputs = name == "inductor"
    if name != "eager":
        torch.compile(lambda x: x.sin(), backend=name)(torch.zeros(64))


def prepare(name, case):
    """Compiles a case for all its inputs, checks it, and returns the seconds that took."""
    torch._dynamo.reset()
    function, inputs = CASES[case]()
    fast = function if name == "eager" else torch.compile(function, backend=name)
    before = time.perf_counter()
    results = [fast(*arguments) for arguments in inputs]
    seconds = time.perf_counter() - before
    torch.testing.assert_close(results, [function(*a) for a in inputs], rtol=1e-4, atol=1e-4)
    _ready["call"] = lambda: fast(*inputs[0])
    return seconds


def timed(calls):
    return burst(_ready["call"], calls)


def measure(case):
    """Each contender's seconds to compile, and its seconds a call."""
    with contextlib.ExitStack() as stack:
        cache = stack.enter_context(tempfile.TemporaryDirectory())
        spawn, compiling, bursts = multiprocessing.get_context("spawn"), {}, {}
        for name in ("nzpass", "inductor", "eager"):
            process = stack.enter_context(ProcessPoolExecutor(1, spawn, start, (name, cache)))
            compiling[name] = process.submit(prepare, name, case).result()
            bursts[name] = lambda calls, process=process: process.submit(timed, calls).result()
        return compiling, interleaved(bursts)


def main():
    rows, speed_ups = [], []
    for case in sys.argv[1:] or CASES:
        compiling, seconds = measure(case)
        eager, stock = (seconds[peer] / seconds["nzpass"] for peer in ("eager", "inductor"))
        speed_ups.append(eager)
        ratios = [f"{r:.2f}x" for r in (eager, stock, compiling["nzpass"] / compiling["inductor"])]
        rows.append([case, f"{seconds['nzpass'] * 1e6:.0f}", *ratios, f"{compiling['nzpass']:.1f}"])
        print(*rows[-1], file=sys.stderr)
    header = ["work", "nzpass, us", "vs eager", "vs stock", "compile, of stock's", "compile, s"]
    print(f"torch {torch.__version__}\n\n{table(header, rows)}\n")
    print(f"Geometric mean against eager: {statistics.geometric_mean(speed_ups):.2f}x")
    print("Targets: 1.8x eager overall, 3x on pyg_subgraph, 0.95x stock, 1.3x its compile time.")


if __name__ == "__main__":
    main()
