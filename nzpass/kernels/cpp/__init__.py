"""Generated C++, for the CPU."""

import sys

import torch

from nzpass.config import USE_AUTO
from nzpass.errors import OptionError
from nzpass.kernels.cpp import lowering, single_pass, tuning
from nzpass.kernels.interface import BackEnd
from nzpass.report import Location


def _is_default(device: torch.device) -> bool:
    return device.type == "cpu" and sys.platform != "win32" and sys.byteorder == "little"


def _require(device: torch.device, where: Location) -> None:
    if device.type != "cpu":
        raise OptionError(
            f'kernels="cpp" cannot select from a {device.type} tensor.', where, USE_AUTO
        )
    if not _is_default(device):
        raise OptionError("The C++ kernels need GCC or Clang, and little-endian.", where, USE_AUTO)


BACK_END = BackEnd(lowering, tuning, _is_default, _require, lookups=True, packs=single_pass.suits)
