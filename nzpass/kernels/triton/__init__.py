"""Generated Triton, for NVIDIA GPUs."""

import torch

from nzpass._torch.triton_calls import triton_installed, triton_interprets
from nzpass.config import USE_AUTO
from nzpass.errors import CompilerError, OptionError
from nzpass.kernels.interface import BackEnd
from nzpass.kernels.triton import lowering, products, tuning  # noqa: F401
from nzpass.report import Location


def _is_default(device: torch.device) -> bool:
    return device.type == "cuda" and torch.version.hip is None  # ROCm cannot run the kernels' PTX


def _require(device: torch.device, where: Location) -> None:
    if not triton_installed():
        fix = "Run `pip install triton`. Inductor needs it for every kernel on a GPU."
        raise CompilerError("The Triton kernels need Triton, which is not installed.", where, fix)
    if device.type == "cpu" and not triton_interprets():
        fix = f"{USE_AUTO} To test them on the CPU, start Python with TRITON_INTERPRET=1."
        raise OptionError("The Triton kernels run on CUDA tensors, not on the CPU.", where, fix)
    if device.type != "cpu" and not _is_default(device):
        raise OptionError(f"The Triton kernels need an NVIDIA GPU, not {device}.", where, USE_AUTO)


BACK_END = BackEnd(lowering, tuning, _is_default, _require, asynchronous=True)
