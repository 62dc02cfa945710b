"""Nodes of Inductor's IR that call C++ kernels of our own from its wrapper."""

from __future__ import annotations

from collections.abc import Callable, Sequence
from typing import Any

import sympy
import torch
from torch._inductor import ir
from torch._inductor.codegen.cpp_utils import cexpr
from torch._inductor.codegen.wrapper import pexpr
from torch._inductor.virtualized import V

from nzpass._torch.ir import Value, simplify

Emit = Callable[[Any, list[Any]], None]  # writes a call to a wrapper, given its tensors


class _Producer(ir.ExternKernelOut):
    """A kernel that fills a new buffer, which is its last tensor."""

    emit: Emit

    def codegen(self, wrapper: Any) -> None:
        self.emit(wrapper, [*self.inputs, self])


class _Mutator(ir.ExternKernel):
    """A kernel that writes into its last tensor."""

    emit: Emit
    may_raise: bool

    def codegen(self, wrapper: Any) -> None:
        self.emit(wrapper, list(self.inputs))

    def has_side_effects(self) -> bool:
        return self.may_raise

    def should_allocate(self) -> bool:
        return False

    def get_mutation_names(self) -> Sequence[str]:
        return [self.input_name(-1)]

    def get_unbacked_symbol_defs(self) -> Any:
        return ir.OrderedSet()


def produce(
    emit: Emit,
    inputs: Sequence[Value],
    sizes: Sequence[sympy.Expr],
    dtype: torch.dtype,
    shape: Sequence[sympy.Expr],
    strides: Sequence[sympy.Expr] | None = None,
) -> Value:
    """The result of a kernel. `sizes` has to name every symbol that the call uses."""
    layout = ir.FixedLayout(inputs[0].get_device(), dtype, list(shape), strides)
    node = _Producer(layout, inputs, tuple(sizes), None, None, "nzpass", "nzpass")
    node.emit = emit
    return ir.TensorBox.create(node)


def mutate(
    emit: Emit, inputs: Sequence[Value], sizes: Sequence[sympy.Expr], may_raise: bool = False
) -> None:
    """Runs a kernel that writes into the last of `inputs`. One that may raise is never dropped."""
    layout = ir.NoneLayout(device=inputs[-1].get_device())
    node = _Mutator(None, layout, _Mutator.unwrap_storage(inputs), tuple(sizes))
    node.emit, node.python_kernel_name, node.cpp_kernel_name = emit, "nzpass", "nzpass"
    node.may_raise = may_raise
    V.graph.mark_buffer_mutated(node.input_name(-1))
    node.name = V.graph.register_buffer(node)
    V.graph.register_operation(node)


def cpp_call(
    label: str,
    types: Sequence[str],
    source: Callable[[str], str],
    sizes: Sequence[sympy.Expr],
) -> Emit:
    """Calls a C++ function of the tensors and then `sizes`, built by Inductor's code cache.

    `source(name)` is a translation unit that defines the function under that name.
    """

    def emit(wrapper: Any, tensors: list[Value]) -> None:
        python_source = source("kernel")
        name = wrapper.src_to_kernel.get(python_source)
        if name is None:
            name = f"cpp_nzpass_{label}_{wrapper.next_kernel_suffix()}"
            wrapper.src_to_kernel[python_source] = name
            if V.graph.cpp_wrapper:
                definition = source(name)
            else:
                definition = f"async_compile.cpp_pybinding({list(types)}, r'''\n{python_source}''')"
            declaration = f'extern "C" void {name}({", ".join(types)});\n'
            wrapper.define_kernel(name, definition, gpu=False, cpp_definition=declaration)
        show = cexpr if V.graph.cpp_wrapper else pexpr
        arguments = [t.codegen_reference() for t in tensors] + [show(simplify(s)) for s in sizes]
        device = torch.device("cpu")
        wrapper.generate_kernel_call(name, arguments, device=device, triton=False, arg_types=types)

    return emit
