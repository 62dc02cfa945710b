"""Lets a C++ kernel write its result straight into the slice that it is assigned to."""

import itertools
from typing import Any

import torch
from torch import fx
from torch._inductor import ir
from torch._inductor.codegen.wrapper import pexpr
from torch._inductor.virtualized import V

from nzpass._torch.cpp_calls import mutate
from nzpass._torch.ir import Value, python_wrapper

aten = torch.ops.aten
_RELOCATABLE = "nzpass_relocatable"


def relocatable(result: Value) -> Value:
    """Marks what `produce` gave as a result that `write_into` may write elsewhere."""
    setattr(result.data.data, _RELOCATABLE, True)
    return result


def write_into(target: Value, source: Value) -> bool:
    """Has the kernel that makes `source` fill a contiguous part of another buffer, if it can."""
    into, view = target.data, source.data
    made: Any = getattr(view.data if isinstance(view, ir.ReinterpretView) else view, "data", None)
    if not (
        hasattr(made, _RELOCATABLE)
        and _copies_a_whole_result()
        and isinstance(into, ir.ReinterpretView)
    ):
        return False
    own, wanted = made.get_layout(), into.get_layout()
    same_layout = own.dtype == wanted.dtype and own.stride == view.get_stride() == wanted.stride
    owns_memory = isinstance(into.data.data, (ir.InputBuffer, ir.ComputedBuffer))  # type: ignore[attr-defined]
    if not (same_layout and owns_memory and _may_run_now(made, into) and python_wrapper()):
        return False

    def emit(wrapper: Any, tensors: list[Value]) -> None:
        # Inductor may put its own assert of this after the write.
        for a, b in zip(map(pexpr, own.size), map(pexpr, wanted.size), strict=True):
            if a != b:
                wrapper.writeline(f"if {a} != {b}: raise RuntimeError('{a} == {b}')")
        made.emit(wrapper, tensors)

    mutate(emit, [*made.inputs, target], [*made.constant_args, *wanted.size, wanted.offset])
    return True


def _may_run_now(kernel: Any, target: Any) -> bool:
    """Whether a kernel that was lowered earlier reads nothing written since, nor its new target."""
    since = itertools.takewhile(lambda buffer: buffer is not kernel, reversed(V.graph.buffers))
    written = {target.get_name(), *(name for each in since for name in each.get_mutation_names())}
    read = [kernel.input_name(place) for place in range(len(kernel.inputs))]
    # Names tell buffers apart only if none is an alias of another.
    buffers = (V.graph.name_to_buffer.get(name) for name in (*read, target.get_name()))
    aliased = any(each is not None and each.get_inputs_that_alias_output() for each in buffers)
    return not aliased and written.isdisjoint(read)


def _copies_a_whole_result() -> bool:
    """Whether the current node is the one use of a primitive's result, perhaps expanded."""
    node: Any = V.graph.current_node
    node = node.args[1] if node.target is aten.copy_.default else None
    while (
        isinstance(node, fx.Node)
        and sum(u.target is not aten.sym_size.int for u in node.users) == 1
    ):
        if node.target is not aten.expand.default:
            return getattr(node.target, "namespace", None) == "nzpass"
        node = node.args[0]
    return False
