"""Compiles a Triton kernel for an H100, and interprets it on the memory of host tensors."""

import ctypes
import functools
import struct

import numpy as np
import torch
import triton
from triton.backends.compiler import GPUTarget
from triton.compiler import ASTSource
from triton.runtime.jit import mangle_type

from tests.emulation import Fault
from tests.emulation.memory import POISON, Allocation, Memory
from tests.emulation.ptx import Kernel

HOPPER = GPUTarget("cuda", 90, 32)
parsed = functools.cache(Kernel)


def place(tensor, device):
    """Notes whether a host tensor, with all its views, stands for one on the device."""
    tensor.untyped_storage().is_emulated = device
    return tensor


def is_placed(tensor):
    return hasattr(tensor.untyped_storage(), "is_emulated")


def is_real(value):
    return type(value) in (torch.Tensor, torch.nn.Parameter) and torch._C._has_storage(value)


def on_device(value):
    return is_real(value) and getattr(value.untyped_storage(), "is_emulated", False)


def _bytes(storage):
    return np.frombuffer((ctypes.c_uint8 * storage.nbytes()).from_address(storage.data_ptr()), "u1")


def allocate(size, stride, dtype):
    tensor = torch.empty_strided(size, stride, dtype=dtype)
    storage = tensor.untyped_storage()
    _bytes(storage)[:], storage.defined = POISON, np.zeros(storage.nbytes(), bool)
    return place(tensor, True)


def note_written(tensor):
    """For a write that no interpreted kernel has made."""
    if (defined := getattr(tensor.untyped_storage(), "defined", None)) is not None:
        width = tensor.element_size()
        strides = [*(stride * width for stride in tensor.stride()), 1]
        rest = defined[tensor.storage_offset() * width :]
        np.lib.stride_tricks.as_strided(rest, [*tensor.shape, width], strides)[:] = True


def _allocation(storage):
    defined = getattr(storage, "defined", None)
    defined = np.ones(storage.nbytes(), bool) if defined is None else defined
    return Allocation(storage.data_ptr(), _bytes(storage), defined)


def _bits(value, kind):
    if isinstance(value, torch.Tensor):
        if not on_device(value):
            raise Fault("a kernel is given a host tensor")
        return value.data_ptr()
    if kind in ("fp32", "fp64"):
        return int.from_bytes(struct.pack("f" if kind == "fp32" else "d", value), "little")
    if kind == "i32" and not -(2**31) <= value < 2**31:
        raise Fault(f"{value} is passed as 32 bits")
    return int(value)


def _launch(gpu, function, binary, arguments, grid):
    """`arguments` has a value and a type for each parameter that is no constant."""
    name = function.__name__
    kernel = parsed(gpu.edit(name, binary.asm["ptx"]), binary.metadata.shared)
    storages = {v.untyped_storage() for v, _ in arguments if isinstance(v, torch.Tensor)}
    memory = Memory(list(map(_allocation, storages)), kernel.blocks_wait)
    # Triton adds two pointers to scratch memory. Inductor's split scan needs its blocks in order.
    bits = [*(_bits(*argument) for argument in arguments), 0, 0]
    kernel.launch(grid, bits, memory, shuffle=name.startswith("nzpass"))
    gpu.kernels.append((name, tuple(grid)))
    gpu.loaded += memory.loaded
    gpu.stored += memory.stored
    gpu.atomics += memory.atomics


def launch_tuned(gpu, tuner, args):
    """A launch from a wrapper, with Inductor's options and the first of its configurations."""
    config = tuner.configs[0]
    meta = tuner._create_compile_meta(config)
    if not hasattr(tuner, "emulated"):
        source = ASTSource(tuner.fn, meta["signature"], meta["constants"], meta["configs"][0])
        tuner.emulated = triton.compile(source, HOPPER, tuner._create_compile_options(config, meta))
    args, grid = tuner._interpret_args_grid(args, config)
    named = zip(tuner.fn.arg_names, args, strict=False)
    given = [(v, meta["signature"][name]) for name, v in named if name not in meta["constants"]]
    _launch(gpu, tuner.fn, tuner.emulated, given, grid)


def launch_plain(gpu, function, args, grid, warps):
    """A launch written as `kernel[grid](...)`."""
    tensors = [place(value, True) for value in args if isinstance(value, torch.Tensor)]
    kinds = [*map(mangle_type, tensors), *["i32"] * (len(args) - len(tensors))]
    source = ASTSource(function, dict(zip(function.arg_names, kinds, strict=True)))
    binary = triton.compile(source, HOPPER, {"num_warps": warps})
    _launch(gpu, function, binary, list(zip(args, kinds, strict=True)), (*grid, 1, 1)[:3])
