"""One pass for `x[f(x)]` on the CPU, into a result whose size is estimated from a sample.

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
from nzpass.ops.predicate import Predicate, decode, sets_of


def _slack(length: sympy.Expr, dtype: torch.dtype) -> sympy.Expr:
    return ir.FloorDiv(length, tuning.ELEMENTS_PER_SPARE_BYTE * dtype.itemsize)


def _packed_by(user: fx.Node) -> tuple[fx.Node, Predicate | None] | None:
    """The tensor whose elements `user` packs, and any formula that it applies to them alone."""
    if user.target not in (ops.COMPRESS, ops.COMPRESS_MAP) or value(user).dim() != 1:
        return None
    source = user.all_input_nodes[1]
    if user.target is ops.COMPRESS:
        return source, None
    alone = user.args[1] == [source] and value(source).itemsize == value(user).itemsize
    return (source, decode(str(user.args[3]))) if alone else None


def _pair(
    scan: fx.Node, operands: Sequence[Operand]
) -> tuple[fx.Node, int, Predicate | None] | None:
    """A compress of one of the scan's contiguous operands, that one's number, and the formula."""
    values, nodes = Values(scan.graph), scan.all_input_nodes[:1]
    if scan.target is ops.FUSED_SCAN:
        nodes = list(scan.args[0])  # type: ignore[arg-type]
    for user in scan.users:
        if packed := _packed_by(user):
            source = values.mask(packed[0], user)
            for number, (node, operand) in enumerate(zip(nodes, operands, strict=True)):
                if operand.dims.strides == (1,) and values.mask(node, scan) == source:
                    return user, number, packed[1]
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
    least = tuning.SAMPLED_FROM if ir.one_thread() else tuning.SAMPLED_ON_THREADS_FROM
    suits = (
        node.target in (ops.SCAN, ops.FUSED_SCAN)
        and ir.python_wrapper()
        and ir.typical(length) >= least
        and not sets_of(predicate)
        and all(operand.dims.strides in ((0,), (1,)) for operand in operands)
    )
    if not suits or not (pair := _pair(node, operands)):
        return None
    compress, number, finish = pair
    slack = ir.per_graph("packed")[compress] = _slack(length, operands[number].dtype)
    kernel = sources.select(predicate, operands, length, number, ir.FloorDiv(slack, 2), finish)
    emit = cpp_calls.select_call(kernel, value(compress).dtype)
    return cpp_calls.produce(emit, tensors, kernel.sizes, torch.int64, shape)


def compress(kernel: sources.Kernel, inputs: Sequence[Value], count: sympy.Expr) -> Value | None:
    """What the scan packed, if it did so for the current node. `kernel` is the second pass."""
    node = ir.current_node()
    if (slack := ir.per_graph("packed").get(node)) is None:
        return None
    return cpp_calls.selected(kernel, inputs, value(node).dtype, count, slack)
