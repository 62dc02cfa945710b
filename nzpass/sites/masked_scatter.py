"""x.masked_scatter(mask, source)  ->  expand_static(check(scan(mask), ...), source, x)"""

import functools
import operator
from typing import Any

import torch
from torch import fx

from nzpass import ops
from nzpass._torch.nodes import in_backward
from nzpass._torch.symbols import is_data_dependent
from nzpass.distributed.description import Operation, replicated
from nzpass.graph.builder import Builder
from nzpass.graph.sizes import Size, broadcast_shape, broadcasts_to, same_size, value
from nzpass.ops.checks import NUMBER
from nzpass.sites.declaration import Op, Spelled, Spelling, masked_obstacle

aten = torch.ops.aten


def _on_shards(name: str, *args: Any, **kwargs: Any) -> Operation:
    operation = replicated(name, "input", "mask", "source", tested=["mask"])(*args, **kwargs)
    input, mask, source = operation.operands.values()
    usual = mask.dtype == torch.bool and source.dtype == input.dtype and input.dim()
    if usual and broadcasts_to(mask.shape, input.shape) and not same_size(source.numel(), 0):
        operation.assigned = range(input.dim())
    return operation


class MaskedScatter(Op):
    """`masked_scatter`, in place or not."""

    spellings, sized, checks_data = ("masked_scatter", "masked_scatter_"), False, True
    kept_whole = (aten.masked_scatter.default,)
    overloads = (*kept_whole, aten.masked_scatter_.default, aten.masked_scatter_backward.default)
    on_shards = {name: functools.partial(_on_shards, name) for name in spellings}
    obstacle = staticmethod(masked_obstacle)

    def spell(self, build: Spelling) -> Spelled:
        if build.origin.target is aten.masked_scatter_backward.default:
            return _spell_backward(build)
        given = build.arguments()
        shape = broadcast_shape(value(given["self"]).shape, value(given["mask"]).shape) or [1]
        mask, row = _by_rows(build, given["mask"], shape)
        selection = build.scan(mask)
        source, width = build.flat(given["source"]), build.product(row)
        rows = build.arithmetic(operator.floordiv, value(source).shape[0], width)
        if not same_size(value(rows) * value(width), value(source).shape[0]):
            source = build.call(
                aten.as_strided.default,
                build.call(aten.clone.default, source),
                [build.product([rows, width])],
                [1],
            )
        cause = (
            "Number of elements of source < number of ones in mask: masked_scatter has too few "
            f"values for the {NUMBER} {'rows' if row else 'places'} that its mask selects."
        )
        checked = selection
        if not in_backward(build.origin):
            checked = build.check(selection, -1, 0, rows, cause, in_kernel=True)
        base, values = (
            build.contiguous(build.broadcast(given["self"], shape)),
            build.reshape(source, [rows, *row]),
        )
        result = build.expand(checked, values, base, 0, value(mask).dim(), False, ops.EXPAND_STATIC)
        return Spelled(
            selection, build.reshape(result, value(build.origin).shape), "as scan and expand"
        )


def _spell_backward(build: Builder) -> Spelled:
    grad, mask, sizes = build.arguments().values()
    shape = broadcast_shape(value(grad).shape, value(mask).shape) or [1]
    mask, row = _by_rows(build, mask, shape)
    selection, numel, width = build.scan(mask), build.product(sizes), build.product(row)
    rows = build.arithmetic(operator.floordiv, numel, width)
    strides = [0] * (len(row) + 1)
    grad = build.broadcast(grad, shape)
    result = build.compress(
        selection, grad, 0, value(mask).dim(), rows, strides, ops.COMPRESS_STATIC
    )
    if not same_size(value(rows) * value(width), value(numel)):
        unused = build.arithmetic(operator.sub, numel, build.product([rows, width]))
        zeros = build.full([unused], 0, value(grad).dtype, grad)
        result = build.call(aten.cat.default, [build.flat(result), zeros])
    return Spelled(selection, build.reshape(result, sizes), "as scan and compress")


def _by_rows(build: Builder, mask: fx.Node, shape: list[Size]) -> tuple[fx.Node, list[Size]]:
    """A mask over the fewest first dimensions of `shape`, and the shape of the rows under it."""
    mask = build.broadcast(mask, shape)
    while value(mask).dim() > 1 and same_size(value(mask).stride(-1), 0):
        width = value(mask).shape[-1]
        if is_data_dependent(width) or same_size(width, 0):
            break
        mask = build.call(aten.select.int, mask, -1, 0)
    return mask, shape[value(mask).dim() :]
