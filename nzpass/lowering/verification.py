"""Checks a selection that the graph did not make, before a kernel trusts it with an address."""

import math
import operator
from collections.abc import Sequence

import sympy
import torch

from nzpass import ops
from nzpass._torch import ir
from nzpass._torch.symbols import expression
from nzpass.graph.sizes import value
from nzpass.kernels.choice import lowering_of
from nzpass.lowering.numbers import check
from nzpass.ops.predicate import is_nonzero
from nzpass.ops.selection import NOT_A_SELECTION

aten = torch.ops.aten


def verified(selection: ir.Value, shape: Sequence[sympy.Expr]) -> ir.Value:
    """The current node's selection, stored; or a new scan of its bits, which it has to equal."""
    selection, length = ir.contiguous(selection), sympy.Mul(*shape)
    # A backward gets only what its forward has used.
    if ir.is_backward() or _scanned_length() == length:
        return selection
    bits = lowering_of(ops.UNPACK, selection)(selection, [length])
    own = ir.contiguous(lowering_of(ops.SCAN, bits)([bits], is_nonzero(torch.bool), [length]))
    differences = ir.lower(
        aten.sum.dim_IntList, ir.lower(aten.ne.Tensor, own, selection), [0], True
    )
    check(differences, 0, 0, 0, f"nzpass: {NOT_A_SELECTION}")
    return own


def _scanned_length() -> sympy.Expr | None:
    node = ir.current_node().all_input_nodes[0]
    while node.target in (ops.CHECK, ops.AFTER, operator.getitem):
        node = node.all_input_nodes[0]
    if node.target in (ops.SCAN, ops.SCAN_RUNS):
        return ir.simplify(expression(value(node.args[0]).numel()))
    if node.target in (ops.FUSED_SCAN, ops.SELECT):
        return ir.simplify(expression(math.prod(map(value, node.args[2]))))  # type: ignore[arg-type]
    return None
