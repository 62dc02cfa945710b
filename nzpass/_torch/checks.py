"""A line of Inductor's wrapper that reads a number from a tensor, and raises if it is wrong."""

from __future__ import annotations

from collections.abc import Sequence
from typing import Any

import sympy
import torch
from torch._inductor.codegen.cpp_utils import cexpr
from torch._inductor.codegen.wrapper import pexpr
from torch._inductor.virtualized import V

from nzpass._torch import cpp_calls, ir


def cpp_string(text: str) -> str:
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
            message = f" + std::to_string({name}) + ".join(
                f"std::string({cpp_string(p)})" for p in parts
            )
            wrapper.codegen_tensor_item(torch.int64, number, name)
            wrong = f"{name} < {cexpr(least)} || {name} > {cexpr(most)}"
            wrapper.writeline(f"if ({wrong}) {{ throw std::runtime_error({message}); }}")
        else:
            message = f" + str({name}) + ".join(map(ascii, parts))
            wrapper.writeline(f"{name} = {number}.item()")
            wrapper.writeline(
                f"if not {pexpr(least)} <= {name} <= {pexpr(most)}: raise RuntimeError({message})"
            )

    number = ir.stored(
        ir.lower(
            torch.ops.aten.as_strided.default, numbers, [], [], numbers.get_layout().offset + place
        )
    )
    cpp_calls.mutate(emit, [number, numbers], [least, most], may_raise=True)
