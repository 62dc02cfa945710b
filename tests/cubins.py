"""Compiles every variant of the Triton kernels ahead of time, and finds each one's resources."""

import re
import subprocess
import tempfile

import sympy
import torch
import triton
from triton.backends.compiler import GPUTarget
from triton.compiler import ASTSource

from nzpass._torch.triton_calls import load_kernel
from nzpass.kernels.strides import Dims, Operand, Rows
from nzpass.kernels.triton import sources as kernels
from nzpass.ops.predicate import (
    ARITHMETIC,
    BITWISE,
    COMPARISONS,
    FUNCTIONS,
    Step,
    is_member,
    is_nonzero,
    starts_run,
)

TYPES = {
    **{torch.bool: "i1", torch.uint8: "u8", torch.int8: "i8", torch.int16: "i16"},
    **{torch.int32: "i32", torch.int64: "i64", torch.float16: "fp16", torch.bfloat16: "bf16"},
    **{torch.float32: "fp32", torch.float64: "fp64"},
}
N, M, COUNT = sympy.symbols("n m count", integer=True)
I64, F32 = torch.int64, torch.float32


def dims(*pairs):
    return Dims(*zip(*sympy.sympify(pairs), strict=True))


def chained(dtype, ops):
    """A predicate that uses each of `ops`."""
    steps = [Step("load", dtype, (0,)), Step("constant", dtype, (3,))]
    for op in ops:
        last = len(steps) - 1
        unary = op in (*FUNCTIONS, "neg", "abs")
        steps.append(
            Step(op, dtype, (last,) if unary else (0, 1) if op == "remainder" else (last, 0))
        )
    number = len(steps) - 1
    steps.append(Step("ne", torch.bool, (number, 1)))
    for op in COMPARISONS:
        steps.append(Step(op, torch.bool, (number, 0)))
        steps.append(Step("bitwise_xor", torch.bool, (len(steps) - 2, len(steps) - 1)))
    return [*steps, Step("logical_not", torch.bool, (len(steps) - 1,))]


def variants():
    """(name, kernel, its tensors' dtypes) for each template, dtype, index width and layout."""
    one, static, strided = dims((1, 0)), dims((10**6, 1)), dims((N, 1), (M, N))
    masks = {"32-bit": static, "64-bit": dims((N, 1)), "strided": strided}
    for name, mask in masks.items():
        for dtype in TYPES if name == "32-bit" else [torch.bool, F32, I64]:
            predicate, operands = is_nonzero(dtype), [Operand(dtype, mask)]
            label = f"{name} {dtype}"
            yield f"scan {label}", kernels.scan(predicate, operands), [dtype, I64, torch.int32]
        yield f"prefix {name}", kernels.prefix(mask.numel), [torch.int32, I64]
        yield f"coordinates {name}", kernels.coordinates(mask.sizes, COUNT), [I64, I64]

    for dtype in (F32, torch.float64, torch.int16):
        floats = [op for op in ARITHMETIC if op != "remainder"]
        integers = [op for op in (*ARITHMETIC, *BITWISE) if op != "div"]
        # sin and cos keep a table on the stack for huge arguments, which is no spill.
        functions = [op for op in FUNCTIONS if op not in ("sin", "cos")]
        predicate = chained(dtype, floats + functions if dtype.is_floating_point else integers)
        kernel = kernels.scan(predicate, [Operand(dtype, static)])
        yield f"predicate {dtype}", kernel, [dtype, I64, torch.int32]

    for dtype in (torch.int8, torch.bfloat16, F32, I64):
        operands, types = (
            [Operand(dtype, static), Operand(dtype, dims((M, 1)))],
            [dtype, dtype, I64, torch.int32],
        )
        yield f"isin {dtype}", kernels.scan(is_member(dtype), operands), types
        yield f"runs {dtype}", kernels.scan(starts_run(dtype), operands[:1] * 2), types
    for dtype in (torch.int32, I64):
        yield f"tally {dtype}", kernels.tally(N), [dtype, I64]
        yield f"histogram {dtype}", kernels.histogram(N, COUNT, False), [dtype, I64]
    yield "partial tallies", kernels.tally(N, M), [I64, I64]
    for dtype in (F32, torch.float64):
        yield f"histogram {dtype}", kernels.histogram(N, COUNT, True), [I64, dtype, dtype]

    layouts = {
        **{f"elements {name}": (one, mask, one) for name, mask in masks.items()},
        "short rows": (one, dims((10**5, 3)), dims((3, 1))),
        "long rows": (one, dims((N, 4096)), dims((4096, 1))),
        "columns": (dims((2, N)), dims((N, 1)), one),
        "middle": (dims((M, 77 * N)), dims((N, 77)), dims((7, 1), (11, 7))),
    }
    for name, parts in layouts.items():
        typical = [int(part.numel.subs({N: 5000, M: 9})) for part in parts]
        for dtype in (torch.bool, torch.bfloat16, F32, I64):
            for direction in ("compress", "expand"):
                clear = direction == "expand" and dtype.is_floating_point
                kernel = kernels.move(direction, Rows(dtype, *parts), COUNT, typical, clear)
                yield f"{direction} {name} {dtype}", kernel, [I64, dtype, dtype]


def resources(kernel, dtypes, capability):
    function = load_kernel(kernel.source, kernel.name)
    types = [f"*{TYPES[dtype]}" for dtype in dtypes] + ["i64"] * len(kernel.sizes)
    aligned = {(i,): [["tt.divisibility", 16]] for i in range(len(dtypes))}
    source = ASTSource(function, dict(zip(function.arg_names, types, strict=True)), attrs=aligned)
    target = GPUTarget("cuda", capability, 32)
    cubin = triton.compile(source, target=target, options={"num_warps": kernel.warps}).asm["cubin"]
    with tempfile.NamedTemporaryFile(suffix=".cubin") as file:
        file.write(cubin)
        file.flush()
        command = [triton.knobs.nvidia.cuobjdump.path, "--dump-resource-usage", file.name]
        usage = subprocess.run(command, capture_output=True, text=True, check=True).stdout
    return {key: int(re.search(rf"{key}:(\d+)", usage)[1]) for key in ("REG", "STACK", "LOCAL")}
