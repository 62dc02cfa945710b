"""Times programs that come with a form written by hand, on one thread.

A pass is one call for each of a program's inputs, with its backward if it has parameters. The
contenders take turns at passes in one process. Memory is the most that a call holds at once, less
the gradients that it returns.
"""

import itertools
import sys
import time
import warnings

import torch
from torch.profiler import ProfilerActivity, profile
from torch.utils._pytree import tree_leaves

import nzpass
from benchmarks.tables import table
from examples.timing import compiled, race


def step(form, function, arguments):
    params = getattr(function, "params", ())
    with torch.set_grad_enabled(bool(params)):
        result = form(*arguments)
    leaves = [*params, *(a for a in arguments if a.requires_grad)]
    return result, params and torch.autograd.grad(result, leaves, materialize_grads=True)


def peak_bytes(call):
    """The most that `call` holds at once on the CPU, and its result."""
    nzpass.empty_cache()  # A storage that was kept would not show in the profile.
    with profile(activities=[ProfilerActivity.CPU], profile_memory=True) as run:
        result = call()
    events = sorted(run.profiler.kineto_results.events(), key=lambda event: event.start_ns())
    changes = (event.nbytes() for event in events if event.name() == "[memory]")
    return max(itertools.accumulate(changes)), result


def measure(function, inputs, with_stock):
    def passing(form):
        return lambda: [step(form, function, arguments) for arguments in inputs]

    def activations(form):
        peak, (_, gradients) = peak_bytes(lambda: step(form, function, inputs[0]))
        return (peak - sum(each.nbytes for each in tree_leaves(gradients))) / 2**20

    forms = {"nzpass": compiled(function, backend="nzpass", dynamic=None), "eager": function}
    forms |= {"by hand": function.by_hand}
    start, results = time.perf_counter(), passing(forms["nzpass"])()
    compiling = time.perf_counter() - start
    torch.testing.assert_close(results, passing(function)(), rtol=1e-3, atol=1e-4)
    forms |= {"stock": compiled(function, dynamic=None)} if with_stock else {}
    seconds = race({name: passing(form) for name, form in forms.items()}, rounds=9)
    ours = seconds.pop("nzpass")
    memory = f"{activations(forms['nzpass']):.1f}", f"{activations(function):.1f}"
    return [
        f"{ours * 1e3:.1f}",
        *(f"{t / ours:.2f}" for t in seconds.values()),
        *memory,
        f"{compiling:.0f}",
    ]


def main(cases, with_stock=True):
    warnings.simplefilter("ignore", UserWarning)
    torch.set_num_threads(1)
    torch.compile(torch.nonzero, backend="nzpass")(torch.ones(9))
    header = ["program", "ms a pass", "eager", "by hand", *["stock"] * with_stock]
    rows = []
    for name in sys.argv[1:] or cases:
        torch._dynamo.reset()
        rows.append([f"`{name}`", *measure(*cases[name](), with_stock)])
        print(*rows[-1], file=sys.stderr, flush=True)
    print(f"torch {torch.__version__}\n")
    print(table([*header, "MiB", "eager's MiB", "first pass, s"], rows))
