"""Times each Triton kernel alone at each tile shape, to fill nzpass/kernels/triton/tuning.py.

python -m benchmarks.tune_gpu [--power 26]
"""

import argparse
from unittest import mock

import sympy
import torch
from triton.testing import do_bench

from benchmarks.tables import table
from nzpass._torch.triton_calls import load_kernel
from nzpass.kernels.strides import Dims, Operand, Rows
from nzpass.kernels.triton import sources as kernels
from nzpass.kernels.triton import tuning
from nzpass.ops.predicate import Step, is_nonzero

DENSITIES = (0.01, 0.5, 0.9)
CANDIDATES = [
    tuning.Shape(tile, warps)
    for tile in (1024, 2048, 4096, 8192)
    for warps in (1, 2, 4, 8, 16)
    if 4 <= tile // (32 * warps) <= 64
]
ABOVE = [
    Step("load", torch.float32, (0,)),
    Step("load", torch.float32, (1,)),
    Step("gt", torch.bool, (0, 1)),
]


def dims(size, stride=1):
    return Dims((sympy.Integer(size),), (sympy.Integer(stride),))


def launcher(kernel, *tensors):
    function = load_kernel(kernel.source, kernel.name)[(int(kernel.grid),)]
    return lambda: function(*tensors, num_warps=kernel.warps)


def launchers(x, density):
    """For each thing to time: its entry in the tuning table, and a function that builds it."""
    length, one = len(x), dims(1, 0)
    threshold = torch.tensor(1 - density, device="cuda")
    mask = x > threshold
    count = int(mask.sum())
    selection, scratch = torch.ops.nzpass.scan(mask), torch.ops.nzpass.scan(mask)
    counts = torch.zeros(length // 1024, dtype=torch.int32, device="cuda")
    out, places = torch.empty_like(x), torch.empty(count, dtype=torch.int64, device="cuda")
    operands = [Operand(x.dtype, dims(length)), Operand(x.dtype, dims(length, 0))]
    size, total = sympy.Integer(length), sympy.Integer(count)

    def rows(width):
        keep = mask[: length // width]
        shape = Rows(x.dtype, one, dims(len(keep), width), dims(width, width > 1 and 1))
        kernel = kernels.move(
            "compress", shape, sympy.Integer(int(keep.sum())), [1, len(keep), width]
        )
        return launcher(kernel, torch.ops.nzpass.scan(keep), x, out)

    def scan(predicate, operands, *tensors):
        return launcher(kernels.scan(predicate, operands), *tensors, scratch, counts)

    flags = [Operand(torch.bool, dims(length))]
    return {
        "scan, float32": ("scan", lambda: scan(ABOVE, operands, x, threshold)),
        "scan, bool": ("scan", lambda: scan(is_nonzero(torch.bool), flags, mask)),
        "prefix": ("prefix", lambda: launcher(kernels.prefix(size), counts, scratch)),
        "coordinates": (
            "coordinates",
            lambda: launcher(kernels.coordinates([size], total), selection, places),
        ),
        "elements": ("elements", lambda: rows(1)),
        "rows of 4": ("rows", lambda: rows(4)),
        "rows of 256": ("rows", lambda: rows(256)),
    }


def main():
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--power", type=int, default=26)
    parser.add_argument("--only", nargs="+", help="the rows to time")
    arguments = parser.parse_args()
    x = torch.rand(2**arguments.power, device="cuda")
    print(f"A copy takes {do_bench(x.clone) * 1e3:.0f} us. Microseconds at {DENSITIES} selected:")

    by_density = [launchers(x, density) for density in DENSITIES]
    names = arguments.only or list(by_density[0])
    lines = []
    for shape in CANDIDATES:
        cells = []
        for name in names:
            with mock.patch.dict(tuning.SHAPES, {by_density[0][name][0]: shape}):
                calls = [each[name][1]() for each in by_density]
            times = [do_bench(call, warmup=1, rep=5, return_mode="median") for call in calls]
            cells.append(" ".join(f"{time * 1e3:.0f}" for time in times))
        lines.append([str(shape.tile), str(shape.warps), *cells])
    print(table(["tile", "warps", *names], lines))


if __name__ == "__main__":
    main()
