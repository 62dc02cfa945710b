"""Which back end runs on a device."""

import functools
import importlib
import pkgutil
from collections.abc import Callable
from pathlib import Path
from typing import Any

import torch

from nzpass._torch import ir
from nzpass.config import Options
from nzpass.kernels.interface import BackEnd

# Under this key, a node holds the options. Stock Inductor, given a rewritten graph, finds none.
OPTIONS = "nzpass_options"

BACK_ENDS: dict[str, BackEnd] = {
    folder.name: importlib.import_module(f"nzpass.kernels.{folder.name}").BACK_END
    for folder in pkgutil.iter_modules([str(Path(__file__).parent)])
    if folder.ispkg
}


def kernels_for(option: str, device: torch.device) -> str:
    """The name of the back end that the option `kernels` means on `device`."""
    defaults = (name for name, back_end in BACK_ENDS.items() if back_end.is_default(device))
    return next(defaults, "portable") if option == "auto" else option


def back_end_for(options: Options, device: torch.device) -> BackEnd:
    return BACK_ENDS[kernels_for(options.kernels, device)]


def current_options() -> Options:
    """The options of the node that Inductor is lowering."""
    return ir.current_node().meta.get(OPTIONS, Options())


def lowering_of(primitive: Any, tensor: ir.Value) -> Callable[..., Any]:
    """The current back end's function for a primitive on the device of `tensor`.

    A stored program may hold one that the back end lacks, whose eager form then runs.
    """
    table = back_end_for(current_options(), tensor.get_device()).lowering.TABLE
    return table.get(primitive, functools.partial(ir.call_eagerly, primitive))
