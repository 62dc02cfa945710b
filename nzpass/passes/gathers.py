"""Turn a gather through a mask's coordinates into a compress, so that no index is built.

    x[mask.nonzero(as_tuple=True)]                 ->  compress(scan(mask), x)
    x.index_select(0, mask.nonzero().squeeze(1))   ->  the same
    the index_put that is their backward           ->  expand(scan(mask), grad, zeros)
    x[repeat(counts)]                              ->  repeat(counts, x)

The mask has to have the very shape of the dimensions indexed: its coordinates would also index
a larger tensor, and have to raise on a smaller one. An index of shape (count, 1) leaves a
dimension of size one in eager's result, so it does here.
"""

from typing import Any

import torch
from torch import fx

from nzpass import ops
from nzpass.graph.builder import Builder, erase_unused
from nzpass.graph.columns import column_of
from nzpass.graph.indices import INDEX, INDEX_PUT, accumulates, indices_of, values_fit
from nzpass.graph.limits import tensor_obstacle
from nzpass.graph.sizes import same_shape, same_size, value
from nzpass.graph.values import epochs
from nzpass.passes.context import Context

aten = torch.ops.aten

_TARGETS = (INDEX, aten.index_select.default, INDEX_PUT)


def fuse_gathers(graph: fx.Graph, context: Context) -> None:
    epoch = epochs(graph)
    for node in [node for node in graph.nodes if node.target in _TARGETS]:
        subscript = _subscript(node)
        indices = [index for index in subscript if index is not None]
        if len(indices) == 1 and indices[0].target is ops.REPEAT:
            _fuse_repeat(node, indices[0], subscript.index(indices[0]), epoch, context)
            continue
        columns = [column_of(index) for index in indices]
        if not any(columns):
            continue
        coordinates = next(filter(None, columns)).coordinates
        selection, shape, count = coordinates.args
        mask_shape = [value(size) for size in shape]  # type: ignore[union-attr]
        source, index, dim = value(node.args[0]), value(indices[0]), subscript.index(indices[0])
        ndim = len(mask_shape)
        # The index's dimensions in the result, and those of them that have size one.
        spanned = range(dim, dim + index.dim())
        ones = [d for d, size in zip(spanned, index.shape, strict=True) if same_size(size, 1)]
        indexed_shape = [*source.shape[:dim], *index.shape, *source.shape[dim + ndim :]]

        found = [column and (column.coordinates, column.number) for column in columns]
        if found != [(coordinates, number) for number in range(ndim)]:
            reason = "the indices are not all the columns of one nonzero, in order"
        elif subscript[dim : dim + ndim] != indices:
            reason = "the indexed dimensions are not adjacent"
        elif len(ones) != index.dim() - 1 or any(
            not same_shape(value(other).shape, index.shape) for other in indices
        ):
            reason = "the indices broadcast against each other"
        elif not same_shape(mask_shape, source.shape[dim : dim + ndim]):
            reason = "the mask may not have the shape of the indexed dimensions"
        elif epoch.get(coordinates) != epoch[node]:
            reason = "a mutation since the nonzero may have changed the indices"
        elif node.target is INDEX_PUT and not values_fit(node, indexed_shape):
            reason = "the values may not fit the indexed places"
        else:
            reason = tensor_obstacle([source, index]) or ""
        if reason:
            context.declined(node, reason)
            continue

        build, base = Builder(node), node.all_input_nodes[0]
        assert isinstance(selection, fx.Node)
        if node.target is INDEX_PUT:
            values = build.broadcast(node.args[2], indexed_shape)
            for d in reversed(ones):
                values = build.call(aten.squeeze.dim, values, d)
            result = build.expand(selection, values, base, dim, ndim, accumulates(node))
        else:
            strides = [stride for d, stride in enumerate(value(node).stride()) if d not in ones]
            result = build.compress(selection, base, dim, ndim, count, strides)
            for d in ones:
                result = build.call(aten.unsqueeze.default, result, d)
        context.applied(node, "it uses the nonzero's selection, not its indices")
        build.replace(result)
        erase_unused(indices)


def _fuse_repeat(
    node: fx.Node, numbers: fx.Node, dim: int, epoch: dict[fx.Node, int], context: Context
) -> None:
    summary, counts, rows, _, total = numbers.args
    source = node.all_input_nodes[0]
    if node.target is INDEX_PUT or rows is not None:
        return
    if not same_size(value(source).shape[dim], value(counts).shape[0]):
        context.declined(node, "there may not be one repeat for each row")
    elif epoch.get(numbers) != epoch[node]:
        context.declined(node, "a mutation may have changed the repeats or the indices")
    elif reason := tensor_obstacle([value(source), value(counts)]):
        context.declined(node, reason)
    else:
        build = Builder(node)
        context.applied(node, "it repeats the rows themselves, not their indices")
        build.replace(
            build.laid_out(build.repeat(summary, counts, source, dim, total), value(node).stride())
        )
        erase_unused([numbers])


def _subscript(node: fx.Node) -> list[Any]:
    if node.target is not aten.index_select.default:
        return indices_of(node)
    source, dim, index = node.args
    if value(index).dim() != 1 or value(source).dim() == 0:
        return []
    return [*[None] * (dim % value(source).dim()), index]
