"""Guesses which sizes will vary, so that a second input compiles nothing.

Dynamo compiles for the first input's sizes, and all over again once they change. The lengths of the
data that a program selects from nearly always do. A wrong guess costs speed, and changes no result.
"""

import torch
from torch import fx
from torch.fx.experimental.symbolic_shapes import guard_or_false

from nzpass._torch import dynamo
from nzpass._torch.nodes import all_nodes
from nzpass._torch.symbols import symbols_of, typical_size
from nzpass.graph.notes import is_on_data, tensors_of

_FIXED_UP_TO = 4  # coordinates, channels and the like
_LONG = 256  # outside a loop, shorter data are compiled for their sizes


def equate_lengths(call: dynamo.Call) -> None:
    """Guards that two operands' dynamic sizes are equal, if they now are.

    Each input has symbols of its own, and a site has kernels only for sizes that provably fit.
    """
    firsts: dict[int | None, tuple[torch.Tensor, int | torch.SymInt]] = {}
    for tensor in call.tensors:
        for size in (n for n in tensor.shape if isinstance(n, torch.SymInt) and not symbols_of(n)):
            owner, first = firsts.setdefault(typical_size(size), (tensor, size))
            if owner is not tensor:
                guard_or_false(first == size)


def let_lengths_vary(module: fx.GraphModule, in_loop: bool, fragment: bool) -> bool:
    """Says whether the frame has to be traced again, since one of its sizes is now dynamic."""
    sites = list(filter(is_on_data, all_nodes(module)))
    if not (sites or in_loop or fragment):
        return False
    # A network is faster for fixed sizes, and takes much longer to compile for any.
    upstream = set(sites)
    for node in reversed(module.graph.nodes):
        upstream.update(node.all_input_nodes if node in upstream or not sites else ())
    if any(dynamo.is_parameter(node) for node in upstream if node.op == "placeholder"):
        return False

    operands = (t for site in sites for t in tensors_of(*site.all_input_nodes))
    scanned = {
        n
        for t in operands
        if t.dtype == torch.bool or t.dim() == 1
        for n in t.shape
        if type(n) is int
    }
    inputs = dynamo.variable_inputs()
    lengths = {
        name: {
            dim: n
            for dim, n in enumerate(fake.shape)
            if type(n) is int and n > _FIXED_UP_TO
            if dim < max(fake.dim() - 1, 1) or (n in scanned and n >= _LONG) or n > 16 * _LONG
        }
        for name, fake in inputs.items()
    }
    longest = max((n for dims in lengths.values() for n in dims.values()), default=0)
    if longest < (1 if in_loop else _LONG):
        return False
    # A small tensor beside a long one, such as the centres of its points, is most likely fixed.
    sizes = {
        n
        for dims in lengths.values()
        if longest <= 16 * max([0, *dims.values()])
        for n in dims.values()
    }
    for name, dims in lengths.items():
        varying = [dim for dim, n in dims.items() if n in sizes or n >= _LONG]
        dynamo.let_vary(name, inputs[name], varying)
    return True
