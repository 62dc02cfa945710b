"""Reductions over padded rows: the padding becomes the reduction's identity."""

import math
import operator
from typing import Any

import torch
from torch import fx

from nzpass import ops
from nzpass._torch.fakes import tree_leaves
from nzpass._torch.symbols import expression
from nzpass.graph.overloads import operation
from nzpass.graph.sizes import same_size, value
from nzpass.ops.formulas import identity
from nzpass.passes.removal import conditions, indexing
from nzpass.passes.removal.draft import Draft, Exit, Spread

aten = torch.ops.aten

REDUCTIONS = {
    **{name: name for name in ("sum", "prod", "amax", "amin")},
    **{"any": "sum", "all": "sum", "_largest": "amax", "argmax": "amax", "argmin": "amin"},
    **{"max": "amax", "min": "amin", "mean": "sum", "var": "sum", "var_mean": "sum"},
}


def acted_on(given: dict[str, Any], rank: int) -> list[int]:
    named = tree_leaves(given.get("dim", given.get("dims")))
    return sorted(d % max(rank, 1) for d in named if d is not None) or list(range(rank))


def rewritten(draft: Draft, node: fx.Node) -> Any:
    build, name, source = draft.build, operation(node), node.all_input_nodes[0]
    given = build.arguments()
    dims = acted_on(given, value(source).dim())
    keepdim = bool(given.get("keepdim")) or node.target is ops.LARGEST
    of_nothing = name in ("any", "all") and given.get("dim") in ([], ())  # a sum takes all for that
    if of_nothing or not set(dims).intersection(draft.dims(source)):
        return draft.same_call(node)
    several = isinstance(value(node), (tuple, list))
    placed = several and name != "var_mean" and any(u.args[1] == 1 and u.users for u in node.users)
    extreme = REDUCTIONS[name] in ("amax", "amin") and node.target is not ops.LARGEST
    if extreme and isinstance(draft, Spread):
        conditions.require_any(draft)
    if same_size(draft.length, 0) and REDUCTIONS[name] in ("amax", "amin"):
        raise draft.refuse("its mask is empty")

    dtype = tree_leaves(value(node))[0].dtype
    wide = torch.promote_types(dtype, torch.float32) if dtype.is_floating_point else torch.int64
    values = build.cast(draft.get(source), torch.bool if name in ("any", "all") else dtype)
    values = build.cast(
        build.call(aten.logical_not.default, values) if name == "all" else values, wide
    )
    if placed or name.startswith("arg"):
        return _extreme_with_place(draft, dims, keepdim)
    if name.startswith("var"):
        mean = _per_element(draft, _reduced(draft, values, dims, True), dims)
        deviations = build.call(aten.sub.Tensor, values, draft.entered(mean, source))
        squares = _reduced(
            draft, build.call(aten.mul.Tensor, deviations, deviations), dims, keepdim
        )
        correction = given.get("correction", int(given.get("unbiased", 1)))
        result = _per_element(draft, squares, dims, 1 if correction is None else correction)
        mean = build.cast(build.reshape(mean, value(result).shape), dtype)
        return (build.cast(result, dtype), mean) if several else build.cast(result, dtype)

    result = _reduced(draft, values, dims, keepdim)
    if name in ("any", "all"):
        result = build.call(aten.ne.Scalar if name == "any" else aten.eq.Scalar, result, 0)
    result = build.cast(_per_element(draft, result, dims) if name == "mean" else result, dtype)
    return (result, result) if several else result


def _extreme_with_place(draft: Draft, dims: list[int], keepdim: bool) -> Any:
    build, node = draft.build, draft.build.origin
    source, reduction = node.all_input_nodes[0], REDUCTIONS[operation(node)]
    dtype, size = value(source).dtype, expression(value(source).shape[dims[0]])
    spread = isinstance(draft, Spread)
    known = (
        (len(dims), size) == (1, draft.region.symbol)
        if spread
        else len(dims) == 1 or draft.dims(source) == [0]
    )
    if not known or dtype == torch.bool:
        raise draft.refuse(
            f"the indices of {operation(node)} depend on the order of the selected rows"
        )
    values = draft.cleaned(
        source, identity(reduction, dtype), [d for d in dims if d in draft.dims(source)]
    )
    if not isinstance(draft, Spread):  # among equal values the first wins, and padding comes last
        return build.call(node.target, values, *node.args[1:], **node.kwargs)
    both = build.call(
        aten.max.dim if reduction == "amax" else aten.min.dim, values, dims[0], keepdim
    )
    extreme, place = (build.call(operator.getitem, both, i) for i in (0, 1))
    # Padding wins only where every selected value is the identity, and then the first is wanted.
    rank = build.call(
        aten.clamp_min.default, build.call(aten.index.Tensor, indexing.ranks(draft), [place]), 0
    )
    return rank if operation(node).startswith("arg") else (extreme, rank)


def _reduced(draft: Draft, values: fx.Node, dims: list[int], keepdim: bool) -> fx.Node:
    """The origin's kind of reduction, of `values` without their padding."""
    build, node = draft.build, draft.build.origin
    source, reduction = node.all_input_nodes[0], REDUCTIONS[operation(node)]
    crossed = [d for d in dims if d in draft.dims(source)]
    result = draft.padded(values, identity(reduction, value(values).dtype), source, crossed)
    if reduction == "prod":
        for d in reversed(dims):
            result = build.call(aten.prod.dim_int, result, d, keepdim)
    elif node.target is ops.LARGEST:
        result = build.call(ops.LARGEST, result, dims)
    else:
        op = aten.sum.dim_IntList if reduction == "sum" else getattr(aten, reduction).default
        result = build.call(op, result, dims, keepdim)
    if len(dims) == value(source).dim() and draft.dims(source) == [0] and reduction != "prod":
        draft.exits.append(Exit(node, values, result, reduction))
    else:
        draft.other_exits += 1
    return result


def _per_element(draft: Draft, total: fx.Node, dims: list[int], correction: Any = 0) -> fx.Node:
    """A sum, divided by how many of the origin's elements went into it, less `correction`."""
    build, shape = draft.build, value(draft.build.origin.args[0]).shape
    number = draft.number(math.prod(expression(shape[d]) for d in dims))
    number = build.call(aten.sub.Tensor, build.cast(number, value(total).dtype), correction)
    return build.call(aten.div.Tensor, total, build.call(aten.clamp_min.default, number, 0))
