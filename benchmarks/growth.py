"""Time and memory from 2^20 to 2^28 float32, half selected, against a copy, on one thread.

    python -m benchmarks.growth [bandwidth.png]

The bytes of a call are those of its input and its result. The copy goes into memory that is
already mapped; a call allocates its result, unless nzpass has kept a storage for it.
"""

import sys

import torch
from matplotlib.figure import Figure
from torch.profiler import ProfilerActivity, profile

import nzpass
from benchmarks.selections import above, nonzero
from benchmarks.tables import table
from examples.timing import compiled, race

POWERS = range(20, 29, 2)


def allocated(call):
    """The bytes that a call allocates, its result included."""
    nzpass.empty_cache()
    with profile(activities=[ProfilerActivity.CPU], profile_memory=True) as run:
        call()
    events = run.profiler.kineto_results.events()
    return sum(max(event.nbytes(), 0) for event in events if event.name() == "[memory]")


def measure(length):
    """Each call's seconds, the bytes that it reads and writes, and its scratch bytes."""
    x, zero = torch.randn(length).relu_(), torch.tensor(0.0)
    copy = torch.zeros_like(x)
    select, locate = (compiled(function, backend="nzpass") for function in (above, nonzero))
    calls = {
        "x[x > 0]": lambda: select(x, zero),
        "nonzero": lambda: locate(x),
        "x.clone()": x.clone,
        "copy": lambda: copy.copy_(x),
    }
    results = {name: call().nbytes for name, call in calls.items()}
    return {
        name: (seconds, x.nbytes + results[name], allocated(calls[name]) - results[name])
        for name, seconds in race(calls, rounds=5).items()
    }


def main():
    torch.set_num_threads(1)
    measured = {power: measure(2**power) for power in POWERS}
    rows = []
    for power, calls in measured.items():
        rows.append([f"2^{power}"])
        for name in ("x[x > 0]", "nonzero"):
            seconds, _, scratch = calls[name]
            rows[-1] += [f"{seconds * 1e9 / 2**power:.2f}", f"{scratch / 2**power:.3f}"]
    units = ("ns an element", "scratch bytes an element")
    print(table(["length", *(f"{n}: {u}" for n in ("x[x > 0]", "nonzero") for u in units)], rows))

    figure = Figure(figsize=(7, 3.8), layout="constrained")
    axes = figure.subplots()
    for name in measured[POWERS[0]]:
        rates = [calls[name][1] / calls[name][0] / 1e9 for calls in measured.values()]
        axes.plot(POWERS, rates, "k--" if name == "copy" else "o-", label=name)
    axes.set_xticks(POWERS, [f"$2^{{{power}}}$" for power in POWERS])
    axes.set(xlabel="float32 elements", ylabel="GB/s, input and result", ylim=0)
    axes.set_title("One thread, half selected, against the machine's copy")
    axes.legend()
    figure.savefig(sys.argv[1] if sys.argv[1:] else "cpu-benchmark.png", dpi=90)


if __name__ == "__main__":
    main()
