"""Calls a generated C++ kernel from Inductor's IR."""

from collections.abc import Sequence
from typing import Any

import torch

from nzpass._torch import cpp_calls
from nzpass._torch.ir import Value
from nzpass.kernels.cpp import sources


def produce(kernel: sources.Kernel, inputs: Sequence[Value], *layout: Any) -> Value:
    """A kernel's result, given its dtype, shape and any strides."""
    return cpp_calls.produce(cpp_calls.cpp_call(kernel), inputs, kernel.sizes, *layout)


def mutate(kernel: sources.Kernel, tensors: Sequence[Value], may_raise: bool = False) -> None:
    cpp_calls.mutate(cpp_calls.cpp_call(kernel), tensors, kernel.sizes, may_raise)


def simple(
    label: str, inputs: Sequence[Value], dtype: torch.dtype, size: Any, **values: Any
) -> Value:
    """The result of a kernel that needs to know only its tensors' dtypes, and some `values`."""
    kernel = sources.kernel(label, [*(tensor.get_dtype() for tensor in inputs), dtype], **values)
    return produce(kernel, inputs, dtype, size)
