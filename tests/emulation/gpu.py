"""Runs the CUDA wrappers that torch.compile generates, on a machine with no GPU.

The compiler sees each input as a CUDA tensor of an H100. The wrappers then run unchanged on host
memory. Each Triton kernel, Inductor's own included, is compiled for sm_90 and its PTX interpreted.
Calls into ATen run on the CPU. A CUDA graph is not recorded, but a host read inside one is a fault.
"""

import contextlib
import ctypes
import dataclasses
import functools
import subprocess
import tempfile
import types
import warnings
from pathlib import Path
from unittest import mock

import torch
import triton
from torch._dynamo.device_interface import CudaInterface
from torch._dynamo.source import FloatTensorSource
from torch._dynamo.variables import builder
from torch._inductor import compile_fx, output_code
from torch._inductor.runtime import triton_helpers
from torch._inductor.runtime.triton_heuristics import CachingAutotuner
from torch._subclasses.meta_utils import MetaTensorDescriber
from torch.utils import _triton
from torch.utils._python_dispatch import TorchDispatchMode, _disable_current_modes
from torch.utils._pytree import tree_leaves

from nzpass._torch import calls
from tests.emulation import Fault, launches
from tests.emulation.launches import is_placed, is_real, on_device, place

aten = torch.ops.aten
CARD = types.SimpleNamespace(
    name="H100", major=9, minor=0, gcnArchName="", warp_size=32, multi_processor_count=132,
    regs_per_multiprocessor=65536, max_threads_per_multi_processor=2048, max_threads_per_block=1024,
    total_memory=80 << 30, L2_cache_size=50 << 20, shared_memory_per_block_optin=227 << 10,
    shared_memory_per_block=48 << 10, shared_memory_per_multiprocessor=228 << 10,
)  # fmt: skip
_NO_KERNEL = (aten.empty, aten.empty_strided, aten.set_, aten.resize_, aten._local_scalar_dense)


class Gpu:
    """What the wrappers have done since `clear`. A test may `edit` each kernel's PTX."""

    def __init__(self):
        self.edit, self.capturing = lambda name, ptx: ptx, False
        self.clear()

    def clear(self):
        self.kernels = []  # each one's name and grid
        self.library_calls = []  # each is one launch or more
        self.reads = self.graphs = 0  # waits of the host, and replays of CUDA graphs
        self.loaded = self.stored = 0  # bytes of global memory, by Triton kernels
        self.atomics = 0  # on global memory, one for each thread that takes part

    @property
    def launches(self):
        return len(self.kernels) + len(self.library_calls)


class _Library(TorchDispatchMode):
    """Runs a wrapper's calls into ATen, and counts those that launch or wait."""

    def __init__(self, gpu):
        super().__init__()
        self.gpu = gpu

    def __torch_dispatch__(self, op, _, args=(), kwargs=None):
        kwargs = kwargs or {}
        reads_device = any(map(on_device, tree_leaves((args, kwargs))))
        device = kwargs.get("device")
        writes_device = device.type == "cuda" if device else reads_device
        if op is aten.copy_.default:
            writes_device = on_device(args[0])
        waits = {torch.Tag.data_dependent_output, torch.Tag.dynamic_output_shape} & set(op.tags)
        if reads_device and ((waits and op is not aten.index.Tensor) or not writes_device):
            if self.gpu.capturing:
                raise Fault(f"{op} waits for the device inside a CUDA graph")
            self.gpu.reads += 1
        output = op(*args, **kwargs)
        launched = not (op.is_view or op.namespace == "inductor" or op.overloadpacket in _NO_KERNEL)
        for tensor in filter(is_real, tree_leaves(output)):
            place(tensor, writes_device)
            if launched:
                launches.note_written(tensor)
        self.gpu.library_calls += [str(op)] * (launched and writes_device)
        return output


@functools.cache
def _shim():
    # Autograd starts its threads at its first use, and must start none for this device.
    torch.ones((), requires_grad=True).backward()
    torch_root, source = Path(torch.__file__).parent, Path(__file__).with_name("device.cpp")
    with tempfile.TemporaryDirectory() as folder:
        paths = [f"-I{torch_root}/include", f"-L{torch_root}/lib", "-o", f"{folder}/device.so"]
        command = ["g++", "-std=c++20", "-shared", "-fPIC", source, *paths, "-lc10", "-ltorch_cpu"]
        subprocess.run(command, check=True)
        return ctypes.CDLL(f"{folder}/device.so")


def _factory(op):
    def on_host(*args, **kwargs):
        return place(op(*args, **{**kwargs, "device": "cpu"}), True)

    return on_host


def _compiler_patches():
    """Those under which torch compiles for a GPU that it does not have."""
    describe, wrap = MetaTensorDescriber.describe_tensor, builder.wrap_to_fake_tensor_and_record

    def wrap_input(value, *args, source, **kwargs):
        if is_real(value) and not is_placed(value):
            place(value, not isinstance(source, FloatTensorSource))
        return wrap(value, *args, source=source, **kwargs)

    def describe_input(self, tensor, **kwargs):
        found = describe(self, tensor, **kwargs)
        cuda = torch.device("cuda", 0)
        return dataclasses.replace(found, device=cuda) if on_device(tensor) else found

    def constant(result):
        return staticmethod(lambda *args, **kwargs: result)

    describers = CudaInterface, CudaInterface.Worker, torch.cuda
    return [
        (builder, "wrap_to_fake_tensor_and_record", wrap_input),
        (MetaTensorDescriber, "describe_tensor", describe_input),
        (triton.runtime.driver, "_active", mock.Mock(get_current_target=lambda: launches.HOPPER)),
        (triton_helpers, "set_driver_to_gpu", constant(None)),
        (CachingAutotuner, "precompile", constant(None)),
        (CudaInterface, "is_available", constant(True)),
        (CudaInterface, "is_bf16_supported", constant(True)),
        *((owner, "get_device_properties", constant(CARD)) for owner in describers),
        *((owner, "current_device", constant(0)) for owner in (CudaInterface, torch.cuda)),
        *((torch.cuda, name, constant(None)) for name in ("set_device", "_lazy_init")),
        (torch.cuda, "_DeviceGuard", contextlib.nullcontext),
        (torch.cuda, "Event", mock.Mock),
        (torch.accelerator, "is_available", constant(False)),
        (torch._C, "_cuda_getCurrentRawStream", constant(0)),
    ]


def _wrapper_patches(gpu):
    """Those under which the compiled code runs."""
    build, call = output_code.CompiledFxGraph.__init__, output_code.CompiledFxGraph.__call__

    def build_wrapper(self, function, graph, module, *args, **kwargs):
        build(self, function, graph, module, *args, **kwargs)
        fakes = (node.meta.get("val") for node in module.graph.find_nodes(op="placeholder"))
        self.device_inputs = [getattr(fake, "is_cuda", False) for fake in fakes]

    def call_wrapper(self, inputs):
        for value, device in zip(inputs, self.device_inputs, strict=True):
            if is_real(value) and not is_placed(value):
                place(value, device)
        del value  # the wrapper frees its inputs
        with _Library(gpu):
            return call(self, inputs)

    def run_tuned(tuner, *args, stream):
        with _disable_current_modes():
            launches.launch_tuned(gpu, tuner, args)

    def run_plain(function, *args, grid, warmup, num_warps=4):
        launches.launch_plain(gpu, function, args, grid, num_warps)

    def capture(function, *args, **kwargs):
        def replay(inputs):
            gpu.graphs += 1
            with mock.patch.object(gpu, "capturing", True):
                return function(inputs)

        return replay

    guards = torch._C._dynamo.guards
    return [
        (output_code.CompiledFxGraph, "__init__", build_wrapper),
        (output_code.CompiledFxGraph, "__call__", call_wrapper),
        (calls, "_FIRST_CALLS", 2**62),  # later ones would pass that wrapper by
        (CachingAutotuner, "run", run_tuned),
        (triton.JITFunction, "run", run_plain),
        (guards, "_empty_strided_cuda", launches.allocate),
        (guards, "_empty_strided_cpu_pinned", guards._empty_strided_cpu),
        (compile_fx, "cudagraphify", capture),
        (output_code, "maybe_handle_backward_generation", lambda *args: None),
    ]


@contextlib.contextmanager
def emulated_gpu():
    """Gives a `Gpu`, on which all that is compiled inside the block runs."""
    gpu = Gpu()
    with contextlib.ExitStack() as scope:
        _shim().exchange()
        scope.callback(_shim().exchange)
        _triton.has_triton.cache_clear()
        scope.callback(_triton.has_triton.cache_clear)
        for owner, name, replacement in (*_compiler_patches(), *_wrapper_patches(gpu)):
            scope.enter_context(mock.patch.object(owner, name, replacement, create=True))
        library = scope.enter_context(torch.library._scoped_library("aten", "IMPL"))
        with warnings.catch_warnings():
            warnings.simplefilter("ignore")  # a CUDA build has kernels of its own
            for op in (aten.empty.memory_format, aten.empty_strided.default):
                library.impl(op, _factory(op), "CUDA")
        scope.enter_context(torch.autograd.set_multithreading_enabled(False))
        # Shape padding would time matrix products.
        settings = {"fx_graph_cache": False, "compile_threads": 1, "shape_padding": False}
        scope.enter_context(torch._inductor.config.patch(settings))
        scope.enter_context(torch._functorch.config.patch(enable_autograd_cache=False))
        yield gpu
