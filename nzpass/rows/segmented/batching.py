"""The ops that keep the rows of a group apart, and so only get one more dimension."""

from __future__ import annotations

import math
from typing import TYPE_CHECKING, Any

import torch
from torch import Tensor, fx

from nzpass._torch.fakes import fake_call, tree_leaves
from nzpass._torch.nodes import label
from nzpass._torch.symbols import NUMBERS
from nzpass.graph.sizes import value
from nzpass.graph.values import is_view
from nzpass.ops.predicate import COMPARISONS
from nzpass.rows import flows, table
from nzpass.rows.segmented import products
from nzpass.rows.segmented.values import KeyMask, Rounds
from nzpass.rows.table import Kind

if TYPE_CHECKING:
    from nzpass.rows.segmented.layout import Segmented

# These have an overload that takes a tensor for a number.
_WITH_NUMBERS = {*COMPARISONS, "add", "sub", "rsub", "mul", "div", "floor_divide", "pow"}
_WITH_NUMBERS |= {"remainder", "fmod", "clamp", "clamp_min", "clamp_max", "where"}


def elementwise(layout: Segmented, op: Any, fakes: list[Tensor]) -> Any:
    """A 0-d tensor or a number has dimensions here, and so has to be given eager's dtype."""
    node, segments, name = layout.node, layout.domain(), label(layout.node).removesuffix("_")
    given = {n: a for n, a in layout.arguments().items() if n not in ("condition", "mask", "dtype")}
    leaves = [
        v for v in map(value, given.values()) if isinstance(v, (Tensor, *NUMBERS, int, float))
    ]
    samples = {torch.SymInt: 0, torch.SymFloat: 0.0, torch.SymBool: False}
    common = fakes[0].dtype
    if name in COMPARISONS:
        common = fake_call(torch.result_type, *(samples.get(type(v), v) for v in leaves))

    if name in ("mul", "div") and common in (torch.float16, torch.bfloat16):
        common = torch.float32  # eager does not round such a factor
    if any(layout.varies(value(each)) for each in tree_leaves(node.kwargs)):
        raise layout.refuse(f"{name} needs the round's number as a number")

    def operand(old: fx.Node) -> Any:
        found = layout.tensor(old)
        if not isinstance(found, Rounds):
            return found
        data = layout.lifted(found, segments, fakes[0].dim())
        promotes = found.data.dim() == 1 and len(leaves) > 1 and old in given.values()
        logical = name.startswith(("logical", "is")) or name == "_to_copy"
        return data.to(common) if promotes and not logical else data

    args: Any = fx.map_arg(node.args, operand)
    kwargs = {k: v for k, v in fx.map_arg(node.kwargs, operand).items() if k != "memory_format"}
    if name in ("masked_fill", "copy", "fill", "zero"):
        filler = 0 if name == "zero" else args[2] if name == "masked_fill" else args[1]
        filler = (
            filler.to(common) if isinstance(filler, Tensor) else layout.full([], filler, common)
        )
        data = torch.where(args[1], filler, args[0]) if name == "masked_fill" else filler
    elif any(layout.varies(value(each)) for each in node.all_input_nodes):
        if name not in _WITH_NUMBERS:
            raise layout.refuse(f"{name} needs the round's number as a number")
        args = [
            layout.full([], a, common) if isinstance(a, (*NUMBERS, int, float)) else a for a in args
        ]
        data = op.overloadpacket(*args, **kwargs)
    else:
        data = op(*args, **kwargs)
    found = [
        layout.wrapped(each.expand(layout.shape(fake, segments)), fake, segments)
        for each, fake in zip(tree_leaves(data), fakes, strict=True)
    ]
    return found if isinstance(data, (tuple, list)) else found[0]


def batched(layout: Segmented) -> Any:
    """The op itself, with its dimensions counted from the last."""
    node, name, segments = layout.node, table.operation(layout.node), layout.domain()
    if table.kind_of(node) is Kind.PRODUCT:
        return products.product(layout, node)
    if any(layout.varies(value(each)) for each in node.all_input_nodes):
        return layout.along()
    if name == "squeeze":
        return layout.reshape()
    old, fakes = table.operands_of(node), table.results_of(node)
    first = layout.get(old[0])
    if name in ("alias", "detach") and isinstance(first, KeyMask):
        return first
    found = (
        [first] if is_view(node) and isinstance(first, Rounds) else list(map(layout.tensor, old))
    )
    alone = name in ("native_layer_norm", "_fused_rms_norm", "isin")
    if name == "as_strided" or (alone and any(isinstance(each, Rounds) for each in found[1:])):
        raise layout.refuse(f"nzpass has no rule for {name} in all rounds at once")
    new: Any = [
        each if alone and n else layout.lifted(each, segments) for n, each in enumerate(found)
    ]
    data = _on_data(layout, new, layout.flow)
    results = [
        layout.wrapped(*pair, segments) for pair in zip(tree_leaves(data), fakes, strict=True)
    ]
    return results if isinstance(value(node), (tuple, list)) else results[0]


def _on_data(layout: Segmented, new: list[Tensor], flow: flows.Flow) -> Any:
    node, name, given = layout.node, table.operation(layout.node), layout.arguments()
    old, fakes = list(map(value, table.operands_of(node))), table.results_of(node)
    rank = max(each.dim() for each in (*old, *fakes))
    if name in ("permute", "t", "transpose"):
        return new[0].permute(0, *(1 + axis for axis in flow.results[0]))  # type: ignore[operator]
    args, kwargs = layout.with_operands(new, layout.get)
    named = dict(zip(given, args, strict=False)) | kwargs
    key, op = next((key for key in ("dim", "dims") if key in given), None), node.target
    if table.kind_of(node) is Kind.REDUCTION and not flow.roles and old[0].dim():
        raise layout.refuse(f"{name} reduces no dimension")
    if (
        table.kind_of(node) is Kind.REDUCTION
        and len(flow.roles) == old[0].dim()
        and name != "_largest"
    ):
        flat = new[0].reshape(new[0].shape[0], math.prod(new[0].shape[1:]))
        others = {k: v for k, v in named.items() if k not in ("self", "dim", "keepdim")}
        whole = {"max": "amax", "min": "amin"}.get(name, name) if key is None else name
        found = getattr(torch, whole.replace("linalg_vector_norm", "linalg"))
        found = (found.vector_norm if "linalg" in whole else found)(flat, dim=1, **others)
        pairs = zip(tree_leaves(found), fakes, strict=False)
        return [each.reshape(layout.shape(fake, None)) for each, fake in pairs]
    if key:
        if not rank or given[key] in (None, [], ()):
            raise layout.refuse(f"nzpass has no rule for {name} of all dimensions")
        named[key] = fx.node.map_aggregate(given[key], lambda dim: int(dim) % rank - rank)  # type: ignore[arg-type]
    elif name == "repeat":
        named["self"] = new[0][(slice(None), *[None] * (rank - old[0].dim()))]
        named["repeats"] = [1, *named["repeats"]]
    positional = [a.name for a in op._schema.arguments if not a.kwarg_only]  # type: ignore[union-attr]
    named = given | named
    args = [named.pop(each) for each in positional]
    return op(*args, **named)  # type: ignore[operator]
