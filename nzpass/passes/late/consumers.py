"""Has a compress apply the pointwise work that follows it, so that its result is written once.

f(compress(s, x, n), compress(s, y, n))  ->  _compress_map(s, [x, y], f, n)
"""

import math

import torch
from torch import fx

from nzpass import ops
from nzpass.graph.builder import Builder, erase_unused
from nzpass.graph.expressions import Expression
from nzpass.graph.sizes import is_contiguous, same_shape, value
from nzpass.graph.values import epochs
from nzpass.kernels.choice import back_end_for
from nzpass.ops.predicate import encode
from nzpass.passes.context import Context
from nzpass.rows.table import is_pointwise


def fuse_consumers(graph: fx.Graph, context: Context) -> None:
    pointwise = set(filter(is_pointwise, graph.nodes))
    for root in [node for node in graph.nodes if node in pointwise and _is_stored(node)]:
        fake = value(root)
        if fake.dtype == torch.bool or not fake.dim() or not is_contiguous(fake):
            continue
        if back_end_for(context.options, fake.device).lowers(ops.COMPRESS_MAP):
            _fuse(root, Expression.formula(root, pointwise), context)


def _is_stored(node: fx.Node) -> bool:
    """Any other use may be one that Inductor fuses the work into."""
    return bool(node.users) and all(user.op == "output" for user in node.users)


def _fuse(root: fx.Node, formula: Expression, context: Context) -> None:
    packed = [operand for operand in formula.operands if operand.target is ops.COMPRESS]
    others = [value(operand) for operand in formula.operands if operand not in packed]
    if not packed or not all(isinstance(t, torch.Tensor) and not t.dim() for t in others):
        return
    selection, source, _, ndim, count = packed[0].args
    epoch, shape = epochs(root.graph), value(root).shape
    private = (formula.absorbed.issuperset(n.users) for n in {*formula.absorbed, *packed} - {root})
    if not all(private) or not all(
        (each.args[0], each.args[2], epoch[each]) == (selection, 0, epoch[root])
        and same_shape(value(each).shape, shape)
        for each in packed
    ):
        return

    context.applied(packed[0], "the pointwise work on the selected values runs as they are packed")
    operands = [each.args[1] if each in packed else each for each in formula.operands]
    ndims = [each.args[3] if each in packed else 0 for each in formula.operands]
    build, length = Builder(root), math.prod(value(source).shape[:ndim])  # type: ignore[misc]
    arguments = operands, ndims, encode(formula.steps), [length, *shape[1:]], count
    build.replace(build.call(ops.COMPRESS_MAP, selection, *arguments))
    erase_unused({*formula.absorbed, *packed} - {root})
