"""Reductions over padded rows: the padding becomes the reduction's identity."""

from __future__ import annotations

import math
from dataclasses import dataclass
from typing import TYPE_CHECKING, Any

import torch
from torch import fx

from nzpass import ops
from nzpass._torch.symbols import expression
from nzpass.graph.sizes import same_size, value
from nzpass.ops.formulas import identity
from nzpass.rows.table import TABLE, operation, results_of

if TYPE_CHECKING:
    from nzpass.rows.padded.layout import Padded

aten = torch.ops.aten


@dataclass
class Exit:
    """Where values leave the region: `result` is their reduction, or their write to `base`."""

    values: fx.Node
    result: fx.Node
    reduction: str = ""
    base: fx.Node | None = None
    ndim: int = 1


def rewritten(layout: Padded, node: fx.Node, dims: list[int]) -> Any:
    build, name, source = layout.build, operation(node), node.all_input_nodes[0]
    given, monoid = build.arguments(), TABLE[node.target].monoid
    keepdim = bool(given.get("keepdim")) or node.target is ops.LARGEST
    several = isinstance(value(node), (tuple, list))
    placed = several and name != "var_mean" and any(u.args[1] == 1 and u.users for u in node.users)
    if monoid in ("amax", "amin") and node.target is not ops.LARGEST:
        layout.require_any()
    if same_size(layout.length, 0) and monoid in ("amax", "amin"):
        raise layout.refuse("its mask is empty")
    if placed or name.startswith("arg"):
        if value(source).dtype == torch.bool:
            return layout.along()
        crossed = [d for d in dims if d in layout.dims(source)]
        values = layout.cleaned(source, identity(monoid, value(source).dtype), crossed)
        return layout.placed_extreme(values, dims, keepdim)

    dtype = results_of(node)[0].dtype
    wide = torch.promote_types(dtype, torch.float32) if dtype.is_floating_point else torch.int64
    values = build.cast(layout.get(source), torch.bool if name in ("any", "all") else dtype)
    values = build.cast(
        build.call(aten.logical_not.default, values) if name == "all" else values, wide
    )
    if name.startswith("var"):
        mean = _per_element(layout, _reduced(layout, values, dims, True), dims)
        deviations = build.call(aten.sub.Tensor, values, layout.entered(mean, source))
        squares = build.call(aten.mul.Tensor, deviations, deviations)
        correction = given.get("correction", int(given.get("unbiased", 1)))
        total = _reduced(layout, squares, dims, keepdim)
        result = _per_element(layout, total, dims, 1 if correction is None else correction)
        mean = build.cast(build.reshape(mean, value(result).shape), dtype)
        return (build.cast(result, dtype), mean) if several else build.cast(result, dtype)
    result = _reduced(layout, values, dims, keepdim)
    if name in ("any", "all"):
        result = build.call(aten.ne.Scalar if name == "any" else aten.eq.Scalar, result, 0)
    result = build.cast(_per_element(layout, result, dims) if name == "mean" else result, dtype)
    return (result, result) if several else result


def _reduced(layout: Padded, values: fx.Node, dims: list[int], keepdim: bool) -> fx.Node:
    """The current node's kind of reduction, of `values` without their padding."""
    build, node = layout.build, layout.node
    source, monoid = node.all_input_nodes[0], TABLE[node.target].monoid
    crossed = [d for d in dims if d in layout.dims(source)]
    result = layout.padded(values, identity(monoid, value(values).dtype), source, crossed)
    if monoid == "prod":
        for d in reversed(dims):
            result = build.call(aten.prod.dim_int, result, d, keepdim)
    elif node.target is ops.LARGEST:
        result = build.call(ops.LARGEST, result, dims)
    else:
        op = aten.sum.dim_IntList if monoid == "sum" else getattr(aten, monoid).default
        result = build.call(op, result, dims, keepdim)
    if len(dims) == value(source).dim() and layout.dims(source) == [0] and monoid != "prod":
        layout.exits.append(Exit(values, result, monoid))
    else:
        layout.other_exits += 1
    return result


def _per_element(layout: Padded, total: fx.Node, dims: list[int], correction: Any = 0) -> fx.Node:
    """A sum, divided by how many of the current node's elements went into it, less `correction`."""
    build, shape = layout.build, value(layout.node.args[0]).shape
    number = layout.number(math.prod(expression(shape[d]) for d in dims))
    number = build.call(aten.sub.Tensor, build.cast(number, value(total).dtype), correction)
    return build.call(aten.div.Tensor, total, build.call(aten.clamp_min.default, number, 0))
