"""How each operation is written with padding. An operation that has no rule keeps the count."""

from __future__ import annotations

import math
import operator
from typing import Any

import torch
from torch import fx

from nzpass import ops
from nzpass._torch.graphs import OpOverload, bound_symbols, expression, may_mutate, tree_leaves
from nzpass.analysis.predicates import is_pointwise, name_of
from nzpass.analysis.sizes import same_size, value
from nzpass.ops.bitmap import identity
from nzpass.passes.removal import conditions, indexing
from nzpass.passes.removal.draft import Draft, Exit

aten, prims = torch.ops.aten, torch.ops.prims

REDUCTIONS = {
    **{name: name for name in ("sum", "prod", "amax", "amin")},
    **{"any": "sum", "all": "sum", "_largest": "amax", "argmax": "amax", "argmin": "amin"},
    **{"max": "amax", "min": "amin", "mean": "sum", "var": "sum", "var_mean": "sum"},
}
PRODUCTS = ("mm", "bmm", "addmm", "baddbmm", "matmul", "linear", "mv")
_RESHAPES = ("view", "reshape", "_unsafe_view", "flatten")
_DIVISIONS = ("div", "floor_divide", "remainder", "fmod")
# These move no value from one row to another.
_ROW_KEEPING = (
    *("alias", "detach", "permute", "t", "transpose", "unsqueeze", "expand", "contiguous"),
    *("empty", "zeros", "ones", "zeros_like", "ones_like", "empty_like", "new_zeros", "new_ones"),
)
# Nor do these, along another dimension.
_ALONG_A_DIMENSION = (
    *("select", "slice", "squeeze", "cat", "split", "split_with_sizes", "unbind", "flip"),
    *(
        "select_scatter",
        "slice_scatter",
        "cumsum",
        "cumprod",
        "sort",
        "topk",
    ),
    *("_softmax", "_log_softmax", "softmax", "log_softmax", "logsumexp"),
)


def rewritten(draft: Draft, node: fx.Node) -> Any:
    """The new form of a node of the region."""
    build, name = draft.at(node), name_of(node)
    if node.target is operator.getitem:
        parts, place = draft.get(node.args)
        return (
            parts[place] if isinstance(parts, tuple) else build.call(operator.getitem, parts, place)
        )
    tags = node.target.tags if isinstance(node.target, OpOverload) else ()
    if torch.Tag.nondeterministic_seeded in tags or "rand" in name:
        raise draft.refuse("it draws random numbers for the selection")
    if may_mutate(node):
        raise draft.refuse("it writes in place")
    if bound_symbols(node):
        raise draft.refuse(f"{name} takes another size from it")
    if any(getattr(t, "dtype", torch.bool).is_complex for t in tree_leaves(value(node))):
        raise draft.refuse("it has complex numbers")

    if node.target in (ops.COMPRESS, ops.EXPAND, ops.COORDINATES):
        if node.args[0] is not draft.selection:
            raise draft.refuse("it meets the selection of another mask")
        return {"compress": _compress, "expand": _expand, "coordinates": _coordinates}[name](
            draft, node
        )
    if name in ("full", "scalar_tensor", "full_like", "new_full"):
        return _filled(draft, node)
    if name in REDUCTIONS and not (name in ("max", "min") and "other" in build.arguments()):
        return _reduction(draft, node)
    if is_pointwise(node):
        return _pointwise(draft, node)
    if name in _RESHAPES:
        return _reshape(draft, node)
    if name in PRODUCTS or name in ("convolution", "convolution_backward"):
        return _product(draft, node)
    if name in indexing.RULES:
        return indexing.RULES[name](draft, node)
    if name in ("constant_pad_nd", "pad", "repeat"):
        _require_rows_unchanged(draft, node)
    elif name in _ALONG_A_DIMENSION:
        _require_other_dimension(draft, node)
    elif name not in _ROW_KEEPING:
        raise draft.refuse(f"nzpass has no rule for {name or node.target} over padded rows")
    result = _same_call(draft, node)
    return (
        result
        if draft.dims(node.all_input_nodes[0]) or name != "expand"
        else draft.entered(result, node)
    )


def _same_call(draft: Draft, node: fx.Node) -> fx.Node:
    kwargs = {key: draft.get(argument) for key, argument in node.kwargs.items()}
    return draft.build.call(node.target, *draft.get(node.args), **kwargs)


def _acted_on(given: dict[str, Any], rank: int) -> list[int]:
    named = tree_leaves(given.get("dim", given.get("dims")))
    return sorted(d % max(rank, 1) for d in named if d is not None) or list(range(rank))


def _require_other_dimension(draft: Draft, node: fx.Node) -> None:
    given, name = draft.build.arguments(), name_of(node)
    tensors = [n for n in (*node.all_input_nodes, node) if isinstance(value(n), torch.Tensor)]
    whole = name == "slice" and given["start"] in (0, None) and given["step"] == 1
    if whole and given["end"] in (None, 2**63 - 1):
        return
    if any(draft.region.has(value(n)) for n in node.all_input_nodes):
        raise draft.refuse(f"{name} needs the count as a place")
    if set(_acted_on(given, value(tensors[0]).dim())) & set(draft.dims(tensors[0])) or (
        name == "cat" and any(draft.dims(t) != draft.dims(tensors[0]) for t in tensors)
    ):
        raise draft.refuse(f"{name} depends on the order of the selected rows")


def _require_rows_unchanged(draft: Draft, node: fx.Node) -> None:
    """For a pad or a repeat, which may only lengthen the other dimensions."""
    source, amounts = node.all_input_nodes[0], node.args[1]
    assert isinstance(amounts, (list, tuple))
    for d in draft.dims(source):
        back = value(source).dim() - 1 - d
        changed = (
            amounts[-1 - back] != 1
            if name_of(node) == "repeat"
            else any(amounts[2 * back : 2 * back + 2])
        )
        if changed:
            raise draft.refuse(f"{name_of(node)} depends on the order of the selected rows")
    if any(draft.region.has(value(n)) for n in node.all_input_nodes):
        raise draft.refuse(f"{name_of(node)} needs the count as a number")


def _compress(draft: Draft, node: fx.Node) -> fx.Node:
    _, source, _, ndim, _ = draft.build.arguments().values()
    source = draft.get(source)
    for entry, known in draft.sources.items():
        if (
            known == (source, ndim)
            and value(entry).dim() == value(node).dim()
            and node.args[2] == 0
        ):
            return draft.entered(entry, node)
    shape = draft.get(list(value(node).shape))
    entry = draft.build.reshape(source, shape) if ndim > 1 else source
    entry = draft.build.call(aten.alias.default, entry)
    draft.sources[entry] = source, ndim if node.args[2] == 0 else -1
    return draft.entered(entry, node)


def _expand(draft: Draft, node: fx.Node) -> fx.Node:
    build = draft.build
    _, values, base, dim, ndim = build.arguments().values()
    values, base = draft.get(values), draft.get(base)
    shape = value(base).shape
    mask = build.reshape(
        draft.flat_mask(), [*shape[dim : dim + ndim], *[1] * len(shape[dim + ndim :])]
    )
    result = build.call(aten.where.self, mask, build.reshape(values, shape), base)
    result = build.laid_out(result, value(node).stride())
    if dim == 0 and not draft.dims(node):
        draft.exits.append(Exit(node, values, result, base=base, ndim=ndim))
    else:
        draft.other_exits += 1
    return result


def _coordinates(draft: Draft, node: fx.Node) -> fx.Node:
    build, columns = draft.build, []
    position = build.numbers(draft.length, draft.selection)
    *_, shape, _ = build.arguments().values()
    for size in reversed(shape[1:]):
        columns.append(build.call(aten.remainder.Scalar, position, size))
        position = build.call(aten.div.Tensor_mode, position, size, rounding_mode="trunc")
    if not shape:
        raise draft.refuse("its mask has no dimensions")
    columns = [build.call(aten.unsqueeze.default, c, 1) for c in (position, *reversed(columns))]
    return build.call(aten.cat.default, columns, 1)


def _filled(draft: Draft, node: fx.Node) -> fx.Node:
    given, fake = draft.build.arguments(), value(node)
    number, shape = given.get("fill_value", given.get("s")), draft.get(list(fake.shape))
    if not draft.region.has(value(number)):
        return draft.build.full(shape, number, fake.dtype, node)
    filler = draft.build.cast(draft.number(value(number).node.expr), fake.dtype)
    if value(filler).device != fake.device:  # torch makes a CPU scalar of a count, to compute with
        shape = [] if not shape else None
    if shape is None:
        raise draft.refuse("it fills a tensor on another device with the count")
    return draft.build.call(
        aten.clone.default, draft.build.call(aten.expand.default, filler, shape)
    )


def _pointwise(draft: Draft, node: fx.Node) -> fx.Node:
    build, fake = draft.build, value(node)
    op: Any = node.target
    if any(draft.region.has(value(argument)) for argument in node.kwargs.values()):
        raise draft.refuse("it takes the count as a keyword")
    counted = any(draft.region.has(value(argument)) for argument in node.args)
    arguments: list[Any] = []
    for argument in node.args:
        if draft.region.has(value(argument)):
            argument = draft.number(value(argument).node.expr)
        elif isinstance(value(argument), torch.Tensor):
            plain, argument = not draft.dims(argument), draft.get(argument)
            if plain and value(argument).device == fake.device:
                rank, dtype = value(argument).dim(), value(argument).dtype
                # With dimensions, a 0-d operand would take part in type promotion.
                if (
                    draft.shielded
                    and not rank
                    and dtype.is_floating_point
                    and fake.is_floating_point()
                ):
                    argument = build.cast(argument, fake.dtype)
                argument = draft.entered(argument, node) if fake.is_floating_point() else argument
            if counted and value(argument).dtype in (torch.float16, torch.bfloat16):
                argument = build.cast(argument, torch.float32)  # a count may not fit in half
        arguments.append(argument)
    divides = name_of(node) in _DIVISIONS and not fake.is_floating_point()
    if divides and not isinstance(arguments[1], fx.Node) and arguments[1] == 0:
        raise draft.refuse("it divides by zero, unless nothing is selected")
    if divides and isinstance(value(arguments[1]), torch.Tensor):
        arguments[1] = draft.padded(build.cast(arguments[1], fake.dtype), 1, node)
    if counted:
        overloads = (
            ("Tensor_mode",) if "rounding_mode" in node.kwargs else ("Tensor", "Tensor_Tensor")
        )
        op = next(
            (getattr(op.overloadpacket, o) for o in overloads if hasattr(op.overloadpacket, o)),
            None,
        )
        if op is None:
            raise draft.refuse(f"{name_of(node)} needs the count as a number")
        arguments = [
            build.full([], a, torch.float64 if isinstance(a, float) else torch.int64, node)
            if isinstance(a, (int, float))
            else a
            for a in arguments
        ]
    return build.cast(build.call(op, *arguments, **node.kwargs), fake.dtype)


def _reshape(draft: Draft, node: fx.Node) -> fx.Node:
    """Each element stays with its row if as many elements follow a row before and after."""
    source, symbol = node.all_input_nodes[0], draft.region.symbol
    before, after = ([expression(size) for size in value(n).shape] for n in (source, node))
    if len(draft.dims(source)) != len(draft.dims(node)) or 0 in after:
        raise draft.refuse("it reshapes one count into another")
    for old, new in zip(draft.dims(source), draft.dims(node), strict=True):
        following = draft.inner.get(before[old], symbol) * math.prod(before[old + 1 :])
        inner = following / math.prod(after[new + 1 :])
        whole = inner.is_integer and (after[new] / symbol / inner).is_integer
        if not whole or inner.has(symbol) or draft.inner.setdefault(after[new], inner) != inner:
            raise draft.refuse("its reshape mixes the selected rows")
    return draft.build.reshape(draft.get(source), draft.get(list(value(node).shape)))


def _product(draft: Draft, node: fx.Node) -> Any:
    """Padding is zero on both sides of a sum over rows: zero times NaN would not be."""
    name = name_of(node)
    if name.startswith("convolution"):
        summed = name == "convolution_backward"
        rows = node.args[: 1 + summed]
        if any(
            draft.dims(n) != [0] * (n in rows)
            for n in node.all_input_nodes
            if isinstance(value(n), torch.Tensor)
        ):
            raise draft.refuse("it convolves along the selected rows")
    else:
        left = node.args[1 if name in ("addmm", "baddbmm") else 0]
        batched = name in ("matmul", "linear")  # whose backward autograd has yet to write
        summed = batched or value(left).dim() - 1 in draft.dims(left)
    arguments = [draft.cleaned(a) if summed or draft.shielded else draft.get(a) for a in node.args]
    result = draft.build.call(node.target, *arguments, **node.kwargs)
    draft.other_exits += 1
    return draft.entered(result, node) if draft.shielded else result


def _reduction(draft: Draft, node: fx.Node) -> Any:
    build, name, source = draft.build, name_of(node), node.all_input_nodes[0]
    given = build.arguments()
    dims = _acted_on(given, value(source).dim())
    keepdim = bool(given.get("keepdim")) or node.target is ops.LARGEST
    if not set(dims).intersection(draft.dims(source)):
        return _same_call(draft, node)
    several = isinstance(value(node), (tuple, list))
    placed = several and name != "var_mean" and any(u.args[1] == 1 and u.users for u in node.users)
    if REDUCTIONS[name] in ("amax", "amin") and node.target is not ops.LARGEST:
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
    source, reduction = node.all_input_nodes[0], REDUCTIONS[name_of(node)]
    dtype, size = value(source).dtype, expression(value(source).shape[dims[0]])
    if len(dims) > 1 or size != draft.region.symbol or dtype == torch.bool:
        raise draft.refuse(
            f"the indices of {name_of(node)} depend on the order of the selected rows"
        )
    values = draft.cleaned(source, identity(reduction, dtype), dims)
    both = build.call(
        aten.max.dim if reduction == "amax" else aten.min.dim, values, dims[0], keepdim
    )
    extreme, place = (build.call(operator.getitem, both, i) for i in (0, 1))
    # Padding wins only where every selected value is the identity, and then the first is wanted.
    rank = build.call(
        aten.clamp_min.default, build.call(aten.index.Tensor, indexing.ranks(draft), [place]), 0
    )
    return rank if name_of(node).startswith("arg") else (extreme, rank)


def _reduced(draft: Draft, values: fx.Node, dims: list[int], keepdim: bool) -> fx.Node:
    """The origin's kind of reduction, of `values` without their padding."""
    build, node = draft.build, draft.build.origin
    source, reduction = node.all_input_nodes[0], REDUCTIONS[name_of(node)]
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
