"""The Triton kernels against eager, stock Inductor and CuPy, through the whole call.

    python -m benchmarks.gpu [--powers 10 16 20 24 28]

It needs only torch and Triton. Bandwidth counts the input once and the result once, and is given
as a share of a device copy's, for the whole call and for its kernels alone.
"""

import argparse
import importlib.util
import sys

import torch
from torch.autograd import DeviceType
from torch.profiler import ProfilerActivity, profile
from torch.utils._pytree import tree_leaves

from benchmarks.tables import table
from examples.timing import compiled, race
from nzpass.backend import Backend

DENSITIES = (0.01, 0.5, 0.9)
PEERS = ("eager", "stock", "cupy", "cpp_wrapper")


def above(x, threshold):
    return x[x > threshold]


def nonzero(mask):
    return mask.nonzero()


def three_gathers(a, b, c, mask):
    return a[mask], b[mask], c[mask]


def rows(x, mask):
    return x[mask]


def make_inputs(function, length, density):
    def rand(*shape):
        return torch.rand(shape, device="cuda")

    if function is above:
        return rand(length), torch.tensor(1 - density, device="cuda")
    if function is nonzero:
        return (rand(length) < density,)
    if function is rows:
        return rand(length // 256, 256), rand(length // 256) < density
    return rand(length), rand(length), rand(length), rand(length) < density


WORKS = {
    "x[x > t]": above,
    "nonzero": nonzero,
    "three gathers": three_gathers,
    "rows of 256": rows,
}


def kernel_seconds(call, calls=5):
    """The time that a call keeps the GPU busy."""
    with profile(activities=[ProfilerActivity.CUDA]) as run:
        for _ in range(calls):
            call()
        torch.cuda.synchronize()
    on_device = [event for event in run.events() if event.device_type == DeviceType.CUDA]
    return sum(event.device_time for event in on_device) / calls * 1e-6


def measure(work, length):
    function = WORKS[work]
    inputs = make_inputs(function, length, 0.5)
    functions = {
        "nzpass": compiled(function, backend=Backend(), options={"strict": True}),
        "eager": function,
        "stock": compiled(function, fullgraph=True),
    }
    if function is above and length <= 2**20:
        options = {"strict": True, "cpp_wrapper": True}
        functions["cpp_wrapper"] = compiled(function, backend=Backend(), options=options)

    for density in DENSITIES:
        inputs = make_inputs(function, length, density)
        calls = {name: lambda f=f, a=inputs: f(*a) for name, f in functions.items()}
        wanted = function(*inputs)
        for call in calls.values():
            torch.testing.assert_close(call(), wanted, rtol=0, atol=0)
        if importlib.util.find_spec("cupy"):
            import cupy

            arrays = [cupy.asarray(tensor) for tensor in inputs]
            calls["cupy"] = lambda a=arrays: function(*a)
        source = torch.rand(length, device="cuda")
        calls["copy"] = lambda s=source, d=torch.empty_like(source): d.copy_(s)  # noqa: B008
        seconds = race(calls, rounds=9, burst_seconds=0.004, finish=torch.cuda.synchronize)

        copy_rate = 2 * source.nbytes / seconds["copy"]
        moved = sum(tensor.nbytes for tensor in tree_leaves((inputs, wanted)))
        ratios = {peer: seconds[peer] / seconds["nzpass"] for peer in PEERS if peer in seconds}
        yield [
            *(work, f"2^{length.bit_length() - 1}", f"{density:.0%}"),
            f"{seconds['nzpass'] * 1e6:.0f}",
            *(f"{ratios[peer]:.2f}x" if peer in ratios else "" for peer in PEERS),
            f"{moved / seconds['nzpass'] / 1e9:.0f}",
            f"{moved / seconds['nzpass'] / copy_rate:.0%}",
            f"{moved / kernel_seconds(calls['nzpass']) / copy_rate:.0%}",
        ]


def main():
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--powers", type=int, nargs="+", default=[10, 16, 20, 24, 26, 28])
    parser.add_argument("--only", choices=WORKS, nargs="+", default=list(WORKS))
    arguments = parser.parse_args()
    if not torch.cuda.is_available():
        print("skipped: this benchmark needs a CUDA GPU")
        sys.exit()

    print(f"torch {torch.__version__}, {torch.cuda.get_device_name()}")
    torch.manual_seed(0)
    header = ["work", "size", "selected", "nzpass, us", *(f"vs {peer}" for peer in PEERS)]
    header += ["GB/s", "of copy", "kernels alone"]
    for work in arguments.only:
        lines = [line for power in arguments.powers for line in measure(work, 2**power)]
        print(f"\n{table(header, lines)}", flush=True)


if __name__ == "__main__":
    main()
