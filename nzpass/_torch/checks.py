"""Lines of Inductor's wrapper that raise if a number in a tensor is out of range."""

from collections.abc import Sequence
from typing import Any

import sympy
import torch
from torch._inductor.codegen.cpp_utils import cexpr
from torch._inductor.codegen.wrapper import pexpr
from torch._inductor.virtualized import V

from nzpass._torch import cpp_calls, ir
from nzpass.errors import UnsupportedError

_ASSERT_MESSAGE_LENGTH = 250  # ATen refuses one of 255 bytes


def cpp_message(parts: Sequence[str], number: str) -> str:
    """A C++ expression that joins `parts` by a number."""
    literals = (f"std::string({_cpp_string(part)})" for part in parts)
    return f" + std::to_string({number}) + ".join(literals)


def _cpp_string(text: str) -> str:
    """A C++ literal with nothing in it that could end it, or the Python string around it."""
    plain = b" ,.:-_/()[]=<>"
    characters = (
        chr(c) if c in plain or bytes([c]).isalnum() else f"\\{c:03o}" for c in text.encode()
    )
    return f'"{"".join(characters)}"'


def on_host(
    numbers: ir.Value, place: sympy.Expr, least: sympy.Expr, most: sympy.Expr, parts: Sequence[str]
) -> None:
    """The message is `parts`, joined by the number. Later uses of `numbers` wait for the check."""

    def emit(wrapper: Any, tensors: list[ir.Value]) -> None:
        number, name = (
            tensors[0].codegen_reference(),
            f"nzpass_number_{wrapper.next_kernel_suffix()}",
        )
        if V.graph.cpp_wrapper:
            message = cpp_message(parts, name)
            wrapper.codegen_tensor_item(torch.int64, number, name)
            wrong = f"{name} < {cexpr(least)} || {name} > {cexpr(most)}"
            wrapper.writeline(f"if ({wrong}) {{ throw std::runtime_error({message}); }}")
        else:
            message = f" + str({name}) + ".join(map(ascii, parts))
            wrapper.writeline(f"{name} = {number}.item()")
            wrapper.writeline(
                f"if not {pexpr(least)} <= {name} <= {pexpr(most)}: raise RuntimeError({message})"
            )

    offset = numbers.get_layout().offset + place
    number = ir.lower(torch.ops.aten.as_strided.default, numbers, [], [], offset)
    if numbers.get_device().type != "cpu":  # Inductor keeps a copy out of CUDA graphs
        number = ir.lower(torch.ops.prims.device_put.default, number, torch.device("cpu"))
    cpp_calls.mutate(emit, [ir.stored(number), numbers], [least, most], may_raise=True)


def wait(numbers: ir.Value, checked: ir.Value) -> None:
    """Has later uses of `numbers` wait for the checks on another tensor."""
    cpp_calls.mutate(lambda wrapper, tensors: None, [checked, numbers], [])


def on_device(
    numbers: ir.Value, place: sympy.Expr, least: sympy.Expr, most: sympy.Expr, parts: Sequence[str]
) -> None:
    """`on_host` as an asynchronous assert, whose message cannot hold the number."""
    if V.graph.cpp_wrapper:
        raise UnsupportedError("With sync_free, only Inductor's Python wrapper can check the data.")

    def holds(_: Any) -> Any:
        number = numbers.make_loader()([place])
        low, high = (ir.ops.index_expr(bound, torch.int64) for bound in (least, most))
        return ir.ops.logical_and(ir.ops.ge(number, low), ir.ops.le(number, high))

    def emit(wrapper: Any, tensors: list[ir.Value]) -> None:
        message = "some".join(parts)[:_ASSERT_MESSAGE_LENGTH].encode("ascii", "replace").decode()
        wrapper.writeline(f"torch._assert_async({tensors[0].codegen_reference()}, {message!r})")

    condition = ir.stored(ir.pointwise(numbers, torch.bool, [], holds))
    cpp_calls.mutate(emit, [condition, numbers], [], may_raise=True)
