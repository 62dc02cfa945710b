"""The tensors that the kernels can take."""

from collections.abc import Sequence

import torch
from torch.fx.experimental.symbolic_shapes import guard_or_false

REAL_DTYPES = (
    *(torch.bool, torch.uint8, torch.int8, torch.int16, torch.int32, torch.int64),
    *(torch.float16, torch.bfloat16, torch.float32, torch.float64),
)
DTYPES = (*REAL_DTYPES, torch.complex32, torch.complex64, torch.complex128)


def widest_float(device: torch.device) -> torch.dtype:
    return torch.float32 if device.type == "mps" else torch.float64


def tensor_obstacle(tensors: Sequence[torch.Tensor]) -> str | None:
    """Why the kernels cannot take these tensors together, if they cannot."""
    for tensor in tensors:
        if tensor.layout != torch.strided:
            return f"there is no kernel for the layout {tensor.layout}"
        if tensor.dtype not in DTYPES:
            return f"there is no kernel for {tensor.dtype}"
        if tensor.device != tensors[0].device:
            return f"its tensors are on different devices, {tensors[0].device} and {tensor.device}"
    if tensors[0].device.type == "meta":
        return "a meta tensor has no data to count"
    return device_limit(tensors)


def device_limit(tensors: Sequence[torch.Tensor]) -> str | None:
    """The limit of their device that these tensors are past, if any."""
    for tensor in tensors:
        if tensor.device.type != "mps":
            continue
        if tensor.dim() > 16:
            return "MPS allows at most 16 dimensions"
        if tensor.dtype in (torch.float64, torch.complex128):
            return "MPS has no float64"
        # This guards a dynamic size. A data-dependent one is at most that of an earlier site.
        if guard_or_false(tensor.numel() >= 2**31 - 1):
            return "MPS allows fewer than 2^31 - 1 elements"
    return None
