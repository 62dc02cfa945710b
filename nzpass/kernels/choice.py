"""Which kind of kernel runs on a device, and what that kind cannot do there."""

from __future__ import annotations

import sys

import torch

from nzpass._torch.triton_calls import triton_installed, triton_interprets
from nzpass.errors import CompilerError, OptionError
from nzpass.report import Location


def kernels_for(option: str, device: torch.device) -> str:
    """What the option `kernels` means on `device`: "cpp", "triton" or "portable"."""
    if option != "auto":
        return option
    if device.type == "cpu" and _cpp_builds():
        return "cpp"
    # ROCm also calls its devices "cuda", but the Triton kernels hold PTX.
    return "triton" if device.type == "cuda" and torch.version.hip is None else "portable"


def _cpp_builds() -> bool:
    return sys.platform != "win32" and sys.byteorder == "little"


def require_kernels(option: str, device: torch.device, where: Location) -> None:
    """Raises unless the kernels that the option asks for can run on `device`."""
    kind, use_auto = kernels_for(option, device), 'Use kernels="auto" to choose by device.'
    if kind == "cpp" and device.type != "cpu":
        raise OptionError(
            f'kernels="cpp" cannot select from a {device.type} tensor.', where, use_auto
        )
    if kind == "cpp" and not _cpp_builds():
        raise OptionError("The C++ kernels need GCC or Clang, and little-endian.", where, use_auto)
    if kind != "triton":
        return
    if not triton_installed():
        fix = 'Run `pip install triton`, or use kernels="portable".'
        raise CompilerError("The Triton kernels need Triton, which is not installed.", where, fix)
    if device.type == "cpu" and not triton_interprets():
        fix = f"{use_auto} To test them on the CPU, start Python with TRITON_INTERPRET=1."
        raise OptionError("The Triton kernels run on CUDA tensors, not on the CPU.", where, fix)
    if device.type != "cpu" and kernels_for("auto", device) != "triton":
        raise OptionError(f"The Triton kernels need an NVIDIA GPU, not {device}.", where, use_auto)
