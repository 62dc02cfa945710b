"""Programs whose inputs vary in size, each over its whole stream, against eager and stock Inductor.

    python -m benchmarks.streams [pipelines | loops | names...] [--regions] [--patience SECONDS]

Each contender has a process of its own, on one thread, with an empty cache. They compile side by
side, so a compile is counted in seconds of the processor. Then they take turns at whole passes.
"""

import argparse
import contextlib
import multiprocessing
import os
import statistics
import sys
import tempfile
import time
import warnings

import torch

from benchmarks import loops, pipelines
from benchmarks.tables import table
from examples.timing import burst, interleaved

SUITES = {"pipelines": pipelines.CASES, "loops": loops.CASES}
CASES = pipelines.CASES | loops.CASES
CONTENDERS = {
    "nzpass": {"backend": "nzpass"},
    "regions": {"backend": "nzpass", "options": {"regions": True}},
    "stock": {"backend": "inductor"},
}

_ready = {}  # in a contender's process: the pass to time


def processor_seconds():
    return sum(os.times()[:4])


def prepare(name, case, cache):
    """Runs and checks a case. Gives the seconds of its first call, and of its first two passes."""
    os.environ["TORCHINDUCTOR_CACHE_DIR"] = f"{cache}/{name}"
    warnings.simplefilter("ignore")
    torch.set_num_threads(1)
    torch._inductor.config.compile_threads, torch._inductor.config.fallback_random = 1, True
    function, inputs = CASES[case]()
    params = getattr(function, "params", ())

    def step(form, arguments):
        torch.default_generator.manual_seed(0)
        with torch.set_grad_enabled(bool(params)):
            result = form(*arguments)
        return result, params and torch.autograd.grad(result, params, materialize_grads=True)

    wanted, fast = [step(function, arguments) for arguments in inputs], function
    if name != "eager":
        torch.compile(torch.nonzero, backend=CONTENDERS[name]["backend"])(torch.ones(9))
        torch.compile(torch.sin, backend=CONTENDERS[name]["backend"])(torch.ones(64))
        fast = torch.compile(function, **CONTENDERS[name])
    start = processor_seconds()
    results = [step(fast, inputs[0])]
    first = processor_seconds() - start
    results += [step(fast, arguments) for arguments in inputs[1:]]
    _ready["pass"] = lambda: [step(fast, arguments) for arguments in inputs]
    _ready["pass"]()
    whole = processor_seconds() - start
    # Faster R-CNN samples from proposals with tied scores, whose order eager's sort leaves open.
    atol = 5e-3 if case == "rcnn_training" else 1e-3
    if name != "stock":
        torch.testing.assert_close(results, wanted, rtol=1e-3, atol=atol)
    return first, whole


def timed(calls):
    return burst(_ready["pass"], calls)


def measure(case, names, patience):
    """The compile times and the seconds a pass of each contender that has finished compiling."""
    with contextlib.ExitStack() as stack:
        cache, spawn = (
            stack.enter_context(tempfile.TemporaryDirectory()),
            multiprocessing.get_context("spawn"),
        )
        pools = {name: stack.enter_context(spawn.Pool(1)) for name in names}
        waiting = {
            name: pool.apply_async(prepare, (name, case, cache)) for name, pool in pools.items()
        }
        compiling, end = {}, time.monotonic() + patience
        for name, result in waiting.items():
            try:
                compiling[name] = result.get(
                    max(end - time.monotonic(), 0) if name == "stock" else None
                )
            except multiprocessing.TimeoutError:
                pools[name].terminate()
        bursts = {n: lambda calls, pool=pools[n]: pool.apply(timed, (calls,)) for n in compiling}
        return compiling, interleaved(bursts, rounds=9)


def main():
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("names", nargs="*", default=list(SUITES))
    parser.add_argument("--regions", action="store_true", help="that option, in place of stock")
    parser.add_argument("--patience", type=float, default=240, help="how long stock may compile")
    given = parser.parse_args()
    peer = "regions" if given.regions else "stock"
    header = ["work", "ms a pass", "eager", peer, "compile, s: first input", "all", f"{peer}: all"]
    print(f"torch {torch.__version__}")
    for name in given.names:
        rows, speed_ups = [], []
        for case in SUITES.get(name, [name]):
            compiling, seconds = measure(case, ["nzpass", "eager", peer], given.patience)
            ours, finished = seconds["nzpass"], peer in seconds
            speed_ups.append(seconds["eager"] / ours)
            ratios = [f"{speed_ups[-1]:.2f}", f"{seconds[peer] / ours:.2f}" if finished else ""]
            compiles = [f"{each:.0f}" for each in compiling["nzpass"]]
            other = f"{compiling[peer][1]:.0f}" if finished else "unfinished"
            rows.append([f"`{case}`", f"{ours * 1e3:.1f}", *ratios, *compiles, other])
            print(*rows[-1], compiling, file=sys.stderr, flush=True)
        print(f"\n{table(header, rows)}\n")
        print(f"Geometric mean against eager: {statistics.geometric_mean(speed_ups):.2f}x")


if __name__ == "__main__":
    main()
