"""Nodes of Inductor's IR that call C++ kernels of our own from its wrapper."""

from collections.abc import Callable, Sequence
from pathlib import Path
from typing import Any

import sympy
import torch
from torch._inductor import ir
from torch._inductor.async_compile import get_compile_threads
from torch._inductor.codecache import CppPythonBindingsCodeCache, LambdaFuture
from torch._inductor.codegen.cpp_utils import cexpr
from torch._inductor.codegen.wrapper import pexpr
from torch._inductor.virtualized import V

from nzpass._torch.ir import Value, simplify

PLAIN_HEADER = Path(__file__).parent.parent / "kernels" / "cpp" / "plain.h"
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
    """Runs a kernel on the device of the first of `inputs`, which writes into the last.

    One that may raise is never dropped.
    """
    layout = ir.NoneLayout(device=inputs[0].get_device())
    node = _Mutator(None, layout, _Mutator.unwrap_storage(inputs), tuple(sizes))
    node.emit, node.python_kernel_name, node.cpp_kernel_name = emit, "nzpass", "nzpass"
    node.may_raise = may_raise
    V.graph.mark_buffer_mutated(node.input_name(-1))
    node.name = V.graph.register_buffer(node)
    V.graph.register_operation(node)


class _PlainCodeCache(CppPythonBindingsCodeCache):
    @classmethod
    def _get_uncompiled_header(cls, device: str) -> str:
        return str(PLAIN_HEADER)


def build_plain(async_compile: Any, types: list[str], source: str) -> Any:
    """Inductor's `cpp_pybinding`, with the plain header precompiled in place of its own."""
    if get_compile_threads() <= 1:
        return _PlainCodeCache.load_pybinding(types, source)
    submit = async_compile.submit
    return LambdaFuture(_PlainCodeCache.load_pybinding_async(types, source, submit_fn=submit))


def _defined(wrapper: Any, kernel: Any) -> str:
    """The name of a kernel in a wrapper, which has Inductor's code cache build it."""
    types, python_source = kernel.types, kernel.source("kernel")
    name = wrapper.src_to_kernel.get(python_source)
    if name is None:
        name = f"cpp_nzpass_{kernel.label}_{wrapper.next_kernel_suffix()}"
        wrapper.src_to_kernel[python_source] = name
        if V.graph.cpp_wrapper:
            definition = kernel.source(name)
        elif kernel.is_plain:
            wrapper.add_import_once(f"from {__name__} import build_plain")
            plain = PLAIN_HEADER.read_text() + python_source.partition("\n")[2]
            definition = f"build_plain(async_compile, {list(types)}, r'''\n{plain}''')"
        else:
            definition = f"async_compile.cpp_pybinding({list(types)}, r'''\n{python_source}''')"
        declaration = f'extern "C" void {name}({", ".join(types)});\n'
        wrapper.define_kernel(name, definition, gpu=False, cpp_definition=declaration)
    return name


def cpp_call(kernel: Any) -> Emit:
    """Calls a generated C++ function with the tensors, and then its sizes."""

    def emit(wrapper: Any, tensors: list[Value]) -> None:
        show, device = cexpr if V.graph.cpp_wrapper else pexpr, torch.device("cpu")
        arguments = [t.codegen_reference() for t in tensors]
        arguments += [show(simplify(size)) for size in kernel.sizes]
        wrapper.generate_kernel_call(
            _defined(wrapper, kernel),
            arguments,
            device=device,
            triton=False,
            arg_types=kernel.types,
        )

    return emit


# Among a select kernel's sizes, this stands for the length of its packed result.
ROOM = sympy.Integer(-1)


def _python_call(wrapper: Any, kernel: Any, tensors: Sequence[str], room: str = "") -> str:
    sizes = [room if size is ROOM else pexpr(simplify(size)) for size in kernel.sizes]
    return f"{_defined(wrapper, kernel)}({', '.join([*tensors, *sizes])})"


def _names_after(selection: Value) -> tuple[str, str]:
    return f"{selection.get_name()}_room", f"{selection.get_name()}_packed"


def select_call(kernel: Any, dtype: torch.dtype) -> Emit:
    """Asks a select kernel how much room it wants, and calls it with that, in a Python wrapper."""

    def emit(wrapper: Any, tensors: list[Value]) -> None:
        *operands, selection = (tensor.codegen_reference() for tensor in tensors)
        room, packed = _names_after(tensors[-1])
        wrapper.writeline(_python_call(wrapper, kernel, [*operands, selection, selection], "-1"))
        wrapper.writeline(f"{room} = reinterpret_tensor({selection}, (), (), 0).item()")
        wrapper.writeline(f"{packed} = empty_strided_cpu(({room},), (1,), {dtype})")
        wrapper.writeline(_python_call(wrapper, kernel, [*operands, packed, selection], room))

    return emit


class _Selected(ir.ExternKernelAlloc):
    kernel: Any

    def codegen(self, wrapper: Any) -> None:
        selection, source = (tensor.codegen_reference() for tensor in self.inputs)  # type: ignore[union-attr]
        count, headroom, slack = map(pexpr, self.constant_args[:3])
        (room, packed), name = _names_after(self.inputs[0]), self.get_name()
        lines = [
            f"if {count} + {headroom} <= {room}:",
            f"    {name} = reinterpret_tensor({packed}, ({count},), (1,), 0)",
            f"    if {room} - {count} > min({count}, {slack}): {name} = {name}.clone()",
            "else:",
            f"    {packed} = None",
            f"    {name} = empty_strided_cpu(({count},), (1,), {self.get_dtype()})",
            f"    {_python_call(wrapper, self.kernel, [selection, source, name])}",
            f"del {packed}",
        ]
        wrapper.writelines(lines)


def selected(
    kernel: Any, inputs: Sequence[Value], count: sympy.Expr, headroom: int, slack: sympy.Expr
) -> Value:
    """What `select_call` packed, or the result of `kernel` if that had not `headroom` to spare.

    It is copied if it has more to spare than `slack`, or than its count.
    """
    layout = ir.FixedLayout(inputs[1].get_device(), inputs[1].get_dtype(), [count])
    sizes = (count, sympy.Integer(headroom), slack, *kernel.sizes)
    node = _Selected(layout, inputs, sizes, None, "nzpass", "nzpass")
    node.kernel = kernel
    return ir.TensorBox.create(node)
