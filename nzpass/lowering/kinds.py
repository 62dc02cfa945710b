"""The module that lowers the current node: one for each kind of kernel, with the same functions."""

from __future__ import annotations

from typing import Any

from nzpass._torch import ir
from nzpass.config import Options
from nzpass.kernels.choice import kernels_for
from nzpass.lowering import cpp, portable, triton

# The key of a node's metadata that holds the options. Stock Inductor, given a rewritten graph,
# finds none and takes the defaults.
OPTIONS = "nzpass_options"


def current_options() -> Options:
    return ir.current_node().meta.get(OPTIONS, Options())


def kind_for(tensor: ir.Value) -> Any:
    kind = kernels_for(current_options().kernels, tensor.get_device())
    return {"cpp": cpp, "triton": triton, "portable": portable}[kind]
