"""Prints the wrapper that Inductor generates for fake CUDA tensors. It needs no GPU.

The interpreter has to be off before Triton is imported, so this runs in a process of its own.
"""

import ast
import re
import types
from unittest import mock

import torch
import triton
from torch._inductor.codecache import PyCodeCache
from torch._inductor.debug import DebugContext
from torch._inductor.graph import GraphLowering
from torch._inductor.runtime.hints import DeviceProperties
from torch._inductor.virtualized import V
from torch._subclasses import FakeTensorMode
from torch.fx.experimental.proxy_tensor import make_fx
from torch.fx.experimental.symbolic_shapes import ShapeEnv
from triton.backends.compiler import GPUTarget
from triton.compiler import ASTSource

from nzpass import pipeline
from nzpass.config import Options
from nzpass.passes.context import Context

aten = torch.ops.aten
HOPPER = GPUTarget("cuda", 90, 32)


def program(x):
    return aten.masked_select(x, aten.gt(x, 0.5)), aten.nonzero(x)


def main():
    driver = mock.Mock()
    driver.get_current_target.return_value = HOPPER
    triton.runtime.driver.set_active(driver)
    limits = {"multi_processor_count": 132, "regs_per_multiprocessor": 65536, "warp_size": 32}
    limits |= {"max_threads_per_multi_processor": 2048, "major": 9}
    card = types.SimpleNamespace(name="H100", minor=0, gcnArchName="", **limits)
    properties = DeviceProperties(type="cuda", index=0, cc=90, **limits)

    mode = FakeTensorMode(shape_env=ShapeEnv())
    with (
        mock.patch("torch.cuda.get_device_properties", return_value=card),
        mock.patch("torch.cuda.get_device_capability", return_value=(9, 0)),
        mock.patch("torch.cuda.current_device", return_value=0),
        mock.patch.object(DeviceProperties, "create", return_value=properties),
        mock.patch("torch._inductor.scheduler.has_triton", return_value=True),
        V.set_fake_mode(mode),
        V.set_debug_handler(DebugContext()),
    ):
        with mode:
            x = torch.empty(50, 100, device="cuda:0")
        module = make_fx(program, tracing_mode="fake")(x)
        for stage in ("joint", "late"):
            pipeline.run_passes(module.graph, Context(Options(strict=True), compiling=True), stage)
        graph = GraphLowering(module, [x], shape_env=mode.shape_env, is_inference=True)
        with V.set_graph_handler(graph), V.set_extern_kernel_nodes([]):
            graph.run(x)
            wrapper = graph.codegen()[0].value
    print(wrapper)

    # Inductor copies each kernel and the functions that it calls. The copies have to compile too.
    for name, source in re.findall(
        r"async_compile.triton\('(nzpass_\w+)', ('{3}.*?'{3})", wrapper, re.DOTALL
    ):
        kernel = getattr(PyCodeCache.load(ast.literal_eval(source)), name)
        meta, (config,) = kernel.triton_meta, kernel.configs
        tree = ASTSource(kernel.fn, meta["signature"], meta["constants"], meta["configs"][0])
        cubin = triton.compile(tree, target=HOPPER, options={"num_warps": config.num_warps})
        print(f"compiled {name}: {len(cubin.asm['cubin'])} bytes")


if __name__ == "__main__":
    main()
