"""The rules for gathers and scatters with padding.

A padding index reads place 0. It writes a zero if the write adds, and otherwise goes to one more
place at the end, which is cut off again.
"""

from __future__ import annotations

import math
import operator
from typing import TYPE_CHECKING, Any

import torch
from torch import fx
from torch.fx.experimental.symbolic_shapes import statically_known_true

from nzpass._torch.symbols import is_data_dependent
from nzpass.graph.builder import Builder
from nzpass.graph.indices import INDEX, INDEX_PUT
from nzpass.graph.sizes import is_number, same_size, value
from nzpass.rows.table import operands_of, operation

if TYPE_CHECKING:
    from nzpass.rows.padded.layout import Padded

aten = torch.ops.aten
IN_RANGE = "nzpass_in_range"  # on an index whose places are all checked, or else 0
# The padding's indices are not those that the program has promised to be in range.
_CHECKED: dict[Any, Any] = {
    aten._unsafe_index.Tensor: INDEX,
    aten._unsafe_index_put.default: INDEX_PUT,
}


def may_be_empty(size: Any) -> bool:
    return is_data_dependent(size) and not statically_known_true(size > 0)


def from_start(build: Builder, index: fx.Node, size: Any, outside: Any) -> fx.Node:
    """Indices with negative ones counted from `size`, and `outside` for those out of range."""
    call, is_tensor = build.call, isinstance(value(size), torch.Tensor)
    wrapped = call(aten.lt.Scalar, index, 0), call(aten.add.Tensor, index, size)
    index = call(aten.where.self, *wrapped, index)
    limit = size if is_tensor else build.full([], size, torch.int64, index)
    bounds = call(aten.ge.Scalar, index, 0), call(aten.lt.Tensor, index, limit)
    inside = call(aten.logical_and.default, *bounds)
    return call(aten.where.self, inside, index, build.full([], outside, value(index).dtype, index))


def _operands(layout: Padded, node: fx.Node) -> list[fx.Node]:
    """The new forms of a node's operands, in which the padding of each index is in range."""
    old, dims = operands_of(node), layout.flow.indices
    sizes = {number: value(old[0]).shape[dim] for number, dim in dims.items()}
    if any(same_size(size, 0) for size in sizes.values()):
        raise layout.refuse("it indexes into nothing")
    return [layout.place(t, sizes[n]) if n in sizes else layout.get(t) for n, t in enumerate(old)]


def _call(layout: Padded, node: fx.Node, operands: list[fx.Node]) -> fx.Node:
    args, kwargs = layout.with_operands(operands, layout.get)
    return layout.build.call(_CHECKED.get(node.target, node.target), *args, **kwargs)


def gather(layout: Padded, node: fx.Node) -> fx.Node:
    name = operation(node)
    if name == "_unsafe_masked_index" or (name.startswith("nll") and layout.dims(node.args[2])):
        raise layout.refuse(f"nzpass has no rule for {name} with padding")
    if name.startswith("nll") and not layout.dims(node.args[1]):
        raise layout.refuse("it takes the selected rows for classes")
    result = _call(layout, node, _operands(layout, node))
    return layout.entered(result, node) if isinstance(value(node), torch.Tensor) else result


def scatter(layout: Padded, node: fx.Node) -> fx.Node:
    build, given, flow = layout.build, layout.build.arguments(), layout.flow
    old, new = operands_of(node), _operands(layout, node)
    if "mask" in given:  # the backward of embedding
        if not layout.dims(old[1]) or layout.dims(old[0]):
            raise layout.refuse("its gather has a mask that does not cover the selected rows")
        return _call(layout, node, [new[0], layout.cleaned(old[1], False), *new[2:]])
    if not (is_number(alpha := given.get("alpha", 1)) and math.isfinite(alpha)):
        raise layout.refuse("its alpha may not leave a zero as it is")
    # For each index that has padding which would write somewhere, the axes of that padding.
    padding = {n: [flow.operands[n][d] for d in layout.dims(old[n])] for n in flow.indices}
    padding = {n: axes for n, axes in padding.items() if not flow.roles.keys().isdisjoint(axes)}
    if not padding:
        return _call(layout, node, new)
    number, axes = next(iter(padding.items()))
    if any(other != axes for other in padding.values()):
        raise layout.refuse("its indices broadcast the selected rows against each other")
    covered = {flow.operands[-1][d] for d in layout.dims(old[-1])}.issuperset(axes)
    if covered and (given.get("accumulate") or operation(node).endswith("add")):
        return _call(layout, node, [*new[:-1], layout.cleaned(old[-1])])

    dim, shape = flow.indices[number], list(value(new[0]).shape)
    size = build.size(shape[dim])
    spare = build.full([*shape[:dim], 1, *shape[dim + 1 :]], 0, value(node).dtype, new[0])
    index = from_start(build, new[number], size, build.arithmetic(operator.add, size, 1))
    new[0] = build.call(aten.cat.default, [new[0], spare], dim)
    new[number] = layout.padded(index, size, old[number])
    written = build.call(aten.slice.Tensor, _call(layout, node, new), dim, 0, size)
    written = build.call(aten.clone.default, written, memory_format=torch.contiguous_format)
    return build.laid_out(written, value(node).stride())
