"""Nodes of Inductor's IR that call C++ kernels of our own from its wrapper."""

from collections.abc import Callable, Sequence
from typing import Any

import sympy
import torch
from torch._inductor import ir
from torch._inductor.codegen.cpp_utils import cexpr
from torch._inductor.codegen.wrapper import pexpr
from torch._inductor.virtualized import V

from nzpass._torch import cpp_builds
from nzpass._torch.ir import Value, per_graph, simplify, typical
from nzpass._torch.symbols import symbols_of

Emit = Callable[[Any, list[Any]], None]  # writes a call to a wrapper, given its tensors
LEAST_BYTES = 2 << 20  # of a buffer whose memory `runtime.memory` may keep
allocate = torch._C._dynamo.guards._empty_strided_cpu  # type: ignore[attr-defined]
reinterpret = torch._C._dynamo.guards._reinterpret_tensor  # type: ignore[attr-defined]


def use_count(storage: torch.UntypedStorage) -> int:
    return torch._C._storage_Use_Count(storage._cdata)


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


def _build_arguments(kernel: Any) -> tuple[list[str], str, bool]:
    source = kernel.source("kernel")
    if kernel.is_plain:
        source = cpp_builds.PLAIN_HEADER.read_text() + source.partition("\n")[2]
    return kernel.types, f"\n{source}", kernel.is_plain


def _start_build(kernel: Any) -> None:
    """The compiler then works while Inductor lowers and schedules the rest of the graph.

    When the wrapper asks for the same source, Inductor's code cache gives it this build.
    """
    started, text = per_graph("builds"), kernel.source("kernel")
    if not V.graph.cpp_wrapper and text not in started:
        started[text] = cpp_builds.start(*_build_arguments(kernel))


def _may_have_large_buffers() -> bool:
    """A graph of fixed, small shapes is spared the cost of asking at each allocation."""
    tensors = (*V.graph.graph_inputs.values(), *V.graph.buffers)
    shapes = (t.maybe_get_size() for t in tensors if isinstance(t, ir.IRNode))
    return any(
        size.free_symbols.difference(symbols_of(size))
        or typical(size) * torch.int64.itemsize >= LEAST_BYTES
        for size in (sympy.Mul(*shape) for shape in shapes if shape)
    )


def _prepare(wrapper: Any) -> None:
    """Has a Python wrapper import what it needs, and allocate every buffer through `memory`."""
    if id(wrapper) not in (prepared := per_graph("wrappers")):
        prepared[id(wrapper)] = wrapper
        wrapper.add_import_once("from nzpass._torch import cpp_builds")
        wrapper.add_import_once("from nzpass.runtime import memory")
        if _may_have_large_buffers():
            wrapper.header.writeline("empty_strided_cpu = memory.empty_strided_cpu")


def _defined(wrapper: Any, kernel: Any) -> str:
    """The name of a kernel in a wrapper, which has Inductor's code cache build it."""
    types, text = kernel.types, kernel.source("kernel")
    name = wrapper.src_to_kernel.get(text)
    if name is None:
        name = f"cpp_nzpass_{kernel.label}_{wrapper.next_kernel_suffix()}"
        wrapper.src_to_kernel[text] = name
        if V.graph.cpp_wrapper:
            definition = kernel.source(name)
        else:
            _prepare(wrapper)
            call = "cpp_builds.build({}, r'''{}''', {}, async_compile)"
            definition = call.format(*_build_arguments(kernel))
        declaration = f'extern "C" void {name}({", ".join(types)});\n'
        wrapper.define_kernel(name, definition, gpu=False, cpp_definition=declaration)
    return name


def cpp_call(kernel: Any) -> Emit:
    """Calls a generated C++ function with the tensors, and then its sizes."""
    _start_build(kernel)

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
    _start_build(kernel)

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
        count, slack = map(pexpr, self.constant_args[:2])
        (room, packed), name = _names_after(self.inputs[0]), self.get_name()
        lines = [
            f"if {count} <= {room}:",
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
    kernel: Any, inputs: Sequence[Value], dtype: torch.dtype, count: sympy.Expr, slack: sympy.Expr
) -> Value:
    """What `select_call` packed, or the result of `kernel` if that did not fit.

    It is copied if it has more to spare than `slack`, or than its count.
    """
    layout = ir.FixedLayout(inputs[1].get_device(), dtype, [count])
    sizes = (count, slack, *kernel.sizes)
    node = _Selected(layout, inputs, sizes, None, "nzpass", "nzpass")
    node.kernel = kernel
    _start_build(kernel)
    return ir.TensorBox.create(node)
