"""One pass for `x[f(x)]` on one CPU thread, into a result whose size is estimated from a sample.

The scan packs `x` as it goes. Its compress then takes that, and runs only if it did not fit.
"""

from collections.abc import Sequence

import sympy
import torch
from torch import fx

from nzpass import ops
from nzpass._torch import cpp_calls, ir
from nzpass._torch.ir import Value
from nzpass.graph.sizes import value
from nzpass.graph.values import Values
from nzpass.kernels.cpp import sources, tuning
from nzpass.kernels.strides import Operand
from nzpass.ops.predicate import Predicate, sets_of
from nzpass.ops.selection import BLOCK


def _slack(length: sympy.Expr, dtype: torch.dtype) -> sympy.Expr:
    return ir.FloorDiv(length, tuning.ELEMENTS_PER_SPARE_BYTE * dtype.itemsize)


def _pair(scan: fx.Node, operands: Sequence[Operand]) -> tuple[fx.Node, int] | None:
    """A compress of one of the scan's contiguous operands, and that operand's number."""
    values, nodes = Values(scan.graph), scan.all_input_nodes[:1]
    if scan.target is ops.FUSED_SCAN:
        nodes = list(scan.args[0])  # type: ignore[arg-type]
    for user in scan.users:
        if user.target is ops.COMPRESS and value(user).dim() == 1:
            source = values.mask(user.all_input_nodes[1], user)
            for number, (node, operand) in enumerate(zip(nodes, operands, strict=True)):
                if operand.dims.strides == (1,) and values.mask(node, scan) == source:
                    return user, number
    return None


def scan(
    tensors: Sequence[Value],
    operands: Sequence[Operand],
    predicate: Predicate,
    length: sympy.Expr,
    shape: Sequence[sympy.Expr],
) -> Value | None:
    """The selection, of this `shape`, if the current node is a scan that one pass suits."""
    node = ir.current_node()
    suits = (
        node.target in (ops.SCAN, ops.FUSED_SCAN)
        and ir.one_thread()
        and ir.python_wrapper()
        and ir.typical(length) >= tuning.SAMPLED_FROM
        and not sets_of(predicate)
        and all(operand.dims.strides in ((0,), (1,)) for operand in operands)
    )
    if not suits or not (pair := _pair(node, operands)):
        return None
    compress, number = pair
    dtype = operands[number].dtype
    spare = ir.FloorDiv(_slack(length, dtype) + BLOCK, 2)
    kernel = sources.select(predicate, operands, length, number, spare)
    emit = cpp_calls.select_call(kernel, dtype)
    ir.per_graph("packed")[compress] = _slack(length, dtype)
    return cpp_calls.produce(emit, tensors, kernel.sizes, torch.int64, shape)


def compress(
    selection: Value, source: Value, kernel: sources.Kernel, count: sympy.Expr
) -> Value | None:
    """What the scan packed, if it did so for the current node. `kernel` is the second pass."""
    slack = ir.per_graph("packed").get(ir.current_node())
    if slack is None:
        return None
    return cpp_calls.selected(kernel, [selection, source], count, BLOCK, slack)
