"""What the passes that weigh a rewrite share: a node's nanoseconds, by a back end's tuning table.

The density of a mask is not known, so a rewrite has to be no slower at every one of DENSITIES.
"""

import math
from collections.abc import Iterable, Sequence

import torch
from torch import fx

from nzpass._torch.fakes import tree_leaves
from nzpass._torch.nodes import label
from nzpass._torch.symbols import typical_size
from nzpass.graph.sizes import value
from nzpass.graph.values import is_view
from nzpass.kernels.interface import Costs
from nzpass.rows.table import Kind, is_pointwise, kind_of

DENSITIES = (0.01, 0.5, 0.9)

SLACK = 1.05  # how much slower than the other form a rewrite may seem
UNKNOWN_SIZE = 2**16

_COSTLY = ("exp", "log", "pow", "sin", "cos", "tan", "erf", "sigmoid", "gamma", "remainder", "fmod")


def no_slower(times: Sequence[float], others: Sequence[float]) -> bool:
    return all(a <= SLACK * b for a, b in zip(times, others, strict=True))


def length(size: int | torch.SymInt) -> int:
    return UNKNOWN_SIZE if (typical := typical_size(size)) is None else typical


def numel(node: fx.Node) -> int:
    return math.prod(map(length, getattr(tree_leaves(value(node))[0], "shape", ())))


def nbytes(nodes: Iterable[fx.Node]) -> float:
    return sum(
        numel(n) * value(n).dtype.itemsize for n in nodes if isinstance(value(n), torch.Tensor)
    )


def work(ns: Costs, node: fx.Node) -> float:
    """To compute a node over all the rows."""
    name, inputs = label(node), node.all_input_nodes
    if is_view(node) or not name or name in ("full", "clone", "_unpack", "convert_element_type"):
        return 0
    if kind_of(node) is Kind.PRODUCT:
        convolves = name.startswith("convolution")
        depth = numel(inputs[1]) if convolves else value(inputs[-2:][0]).shape[-1]
        return numel(node) * (typical_size(depth) or UNKNOWN_SIZE) * ns.multiply_add
    size = max(map(numel, (node, *inputs)))
    if is_pointwise(node):
        square = name == "pow" and node.args[1] in (1, 2)
        costly = any(part in name for part in _COSTLY) and not square and "logical" not in name
        return size * (
            ns.costly if costly else ns.cheap * (4 if name in ("div", "sqrt", "rsqrt") else 1)
        )
    return size * (ns.cheap if name in ("sum", "amax", "amin", "_largest") else ns.indirect)
