"""Nodes of Inductor's IR that launch Triton kernels of our own from its wrapper."""

import importlib.util
from collections.abc import Sequence
from typing import Any

from torch._inductor import ir
from torch._inductor.codecache import PyCodeCache
from torch._inductor.codegen.wrapper import pexpr
from torch._inductor.virtualized import V

from nzpass._torch.ir import Value


def triton_installed() -> bool:
    return importlib.util.find_spec("triton") is not None


def triton_interprets() -> bool:
    import triton

    return bool(triton.knobs.runtime.interpret)


def load_kernel(source: str, name: str) -> Any:
    return getattr(PyCodeCache.load(source), name)


class _Launch(ir.UserDefinedTritonKernel):
    """Inductor's node for a user's kernel, told what it writes instead of working that out."""

    def __init__(self, kernel: Any, tensors: Sequence[Value], written: Sequence[Value]) -> None:
        self.kernel, self.device = kernel, tensors[0].get_device()
        inputs: Any = self.unwrap_storage(tensors)
        kwargs = {f"t{i}": tensor for i, tensor in enumerate(inputs)}
        kwargs |= {f"ks{i}": size for i, size in enumerate(kernel.sizes)}
        nothing = ir.NoneLayout(device=self.device)
        ir.ExternKernel.__init__(self, None, nothing, inputs, tuple(kernel.sizes), kwargs)
        self.grid = [[kernel.grid, 1, 1]]
        self.ordered_kwargs_for_cpp_kernel = list(kwargs)
        self.launch_kwargs = ()
        self.mutable_args = list(written)
        self.mutation_outputs = [ir.MutationOutput(nothing, tensor, self) for tensor in written]
        V.graph.register_operation(self)

    def get_kernel_and_metadata(self) -> Any:
        import triton

        configs = [triton.Config({}, num_warps=self.kernel.warps, num_stages=1)]
        return load_kernel(self.kernel.source, self.kernel.name), configs, [], []

    def get_read_writes(self) -> Any:
        return ir.ExternKernel.get_read_writes(self)

    def can_fuse_epilogue(self) -> bool:
        return False


class _PlainLaunch(_Launch):
    """For the interpreter, which Inductor's launcher cannot drive: that asks for a stream."""

    def codegen(self, wrapper: Any) -> None:
        source = self.kernel.source
        name = wrapper.src_to_kernel.get(source)
        if name is None:
            name = f"{self.kernel.name}_{wrapper.next_kernel_suffix()}"
            wrapper.src_to_kernel[source] = name
            module = f"torch._inductor.codecache.PyCodeCache.load(r'''{source}''')"
            wrapper.define_kernel(name, f"{module}.{self.kernel.name}", gpu=False)
        arguments = [*self.codegen_args()[: len(self.inputs)], *map(pexpr, self.kernel.sizes)]
        wrapper.writeline(f"{name}[({pexpr(self.kernel.grid)},)]({', '.join(arguments)})")


def launch(kernel: Any, tensors: Sequence[Value], written: Sequence[Value]) -> None:
    """Launches a generated kernel on stored tensors, among which it writes `written`."""
    if kernel.grid != 0:
        on_cpu = tensors[0].get_device().type == "cpu"
        (_PlainLaunch if on_cpu else _Launch)(kernel, tensors, written)
