"""What each operation needs of its inputs' layouts, and what it then does on each rank."""

from __future__ import annotations

import functools
import operator
from collections.abc import Callable, Sequence
from dataclasses import dataclass
from typing import Any

import torch
from torch import Tensor, fx
from torch.utils._pytree import tree_leaves, tree_map_only

from nzpass import subscripts
from nzpass._torch.dtensors import is_dtensor, require_support
from nzpass._torch.graphs import is_data_dependent
from nzpass.analysis.sites import is_mask
from nzpass.analysis.sizes import same_shape
from nzpass.distributed import shards
from nzpass.distributed.shards import layout_of, shape_of
from nzpass.errors import LayoutError
from nzpass.layout import Layout, rules
from nzpass.ops.move import packed_shape
from nzpass.subscripts import parts_of


@dataclass
class Operand:
    tensor: Any
    needed: Layout  # the nearest layout that the operation's rule accepts
    only_tested: bool = False  # whether all that matters is which elements are zero


@dataclass
class Operation:
    """One call on DTensors.

    `rule` takes the operands' layouts, and `local` the operands in the needed layouts. For a
    selection of the operand "input" by the operand "mask", `masked` has the dimensions selected.
    """

    name: str
    operands: dict[str, Operand]
    rule: Callable[..., Any]
    local: Callable[..., Any]
    masked: range | None = None
    static: bool = True  # whether it depends on the shards' extents

    def __post_init__(self) -> None:
        tensors = {name: operand.tensor for name, operand in self.operands.items()}
        (first_name, first), *others = tensors.items()
        for name, tensor in others:
            if tensor.device_mesh != first.device_mesh:
                raise LayoutError(
                    f"{self.name} needs its inputs on one mesh, but its {first_name} and {name} "
                    "are on different meshes.",
                    fix=f"Compute the {name} from the {first_name}, or put it on the same mesh.",
                )

    def check(self) -> Any:
        """The result's layout, if the rule accepts the operands as they are."""
        return self.rule(*(layout_of(operand.tensor) for operand in self.operands.values()))

    def run(self) -> Any:
        ready = (shards.redistribute(o.tensor, o.needed.dims) for o in self.operands.values())
        return self.local(*ready)


def _layout(op: str, name: str, tensor: Any) -> Layout:
    if not is_dtensor(tensor):
        raise LayoutError(
            f"{op} needs the layout of its {name}, which is a plain tensor beside a DTensor.",
            fix=f"Make the {name} a DTensor on the same mesh, as distribute_tensor does.",
        )
    require_support(tensor)
    return layout_of(tensor)


def _whole(op: str, name: str, tensor: Any, only_tested: bool = False) -> Operand:
    return Operand(tensor, _layout(op, name, tensor).replicated(), only_tested)


def _replicated_result(like: Any, result: Any) -> Any:
    def wrap(local: Tensor) -> Any:
        return shards.wrap(local, like, layout_of(like).with_dims([()] * local.dim()), ())

    return tree_map_only(Tensor, wrap, result)


def _coordinates(name: str, rule: Callable[..., Any], input: Any, as_tuple: bool) -> Operation:
    def local(input: Any) -> Any:
        return _replicated_result(input, input.to_local().nonzero(as_tuple=as_tuple))

    return Operation(name, {"input": _whole(name, "input", input, True)}, rule, local)


def nonzero(input: Any, *, as_tuple: bool = False) -> Operation:
    return _coordinates(
        "nonzero", functools.partial(rules.nonzero, as_tuple=as_tuple), input, as_tuple
    )


def argwhere(input: Any) -> Operation:
    return _coordinates("argwhere", rules.argwhere, input, False)


def where(condition: Any, *values: Any, **named_values: Any) -> Operation | None:
    return None if values or named_values else _coordinates("where", rules.where, condition, True)


def masked_select(input: Any, mask: Any) -> Operation:
    name = "masked_select"
    operands = {"input": _whole(name, "input", input), "mask": _whole(name, "mask", mask, True)}
    if mask.dtype != torch.bool:
        raise RuntimeError("masked_select: expected BoolTensor for mask")
    shape = torch.broadcast_shapes(input.shape, mask.shape, (1,))

    def local(input: Any, mask: Any) -> Any:
        kept = input.to_local().expand(shape)[mask.to_local().expand(shape)]
        return _replicated_result(input, kept)

    masked = range(input.dim()) if same_shape(input.shape, shape) else None
    return Operation(name, operands, rules.masked_select, local, masked)


def isin(elements: Any, test_elements: Any, **flags: Any) -> Operation:
    if not isinstance(elements, Tensor):
        operands = {"test_elements": _whole("isin", "test_elements", test_elements)}

        def any_equal(tests: Any) -> Any:
            return _replicated_result(tests, torch.isin(elements, tests.to_local(), **flags))

        return Operation(
            "isin", operands, lambda t: rules.isin(t.with_dims([]), t), any_equal, None, False
        )

    operands = {"elements": Operand(elements, _layout("isin", "elements", elements).replicated(()))}
    if is_dtensor(test_elements):
        operands["test_elements"] = _whole("isin", "test_elements", test_elements)

    def local(elements: Any, tests: Any = test_elements) -> Any:
        found = torch.isin(
            elements.to_local(), tests.to_local() if is_dtensor(tests) else tests, **flags
        )
        return shards.wrap(found, elements, layout_of(elements), elements.shape)

    return Operation("isin", operands, functools.partial(rules.isin, **flags), local, None, False)


def _mask_alone(source: Any, key: Any) -> tuple[Any, int] | None:
    """The mask and its first dimension, if the rest of the subscript takes dimensions whole."""
    parts = parts_of(key)
    others = [
        i
        for i, p in enumerate(parts)
        if not (p is Ellipsis or (isinstance(p, slice) and p == slice(None)))
    ]
    if len(others) != 1:
        return None
    (place,) = others
    mask = parts[place]
    if getattr(mask, "dtype", None) != torch.bool or mask.dim() == 0:
        return None
    after_ellipsis = any(part is Ellipsis for part in parts[:place])
    dim = source.dim() - mask.dim() - (len(parts) - place - 1) if after_ellipsis else place
    if dim < 0 or mask.shape != source.shape[dim : dim + mask.dim()]:
        raise IndexError(
            f"The shape of the mask {list(mask.shape)} does not match the shape of the indexed "
            f"tensor {list(source.shape)} at index {max(dim, 0)}"
        )
    return mask, dim


def _all_replicated(
    name: str, source: Any, key: Any, values: Any, local: Callable[..., Any]
) -> Operation:
    """Any other subscript with a mask. `local` takes the input, and the local key and values."""
    operands = {"input": _whole(name, "input", source)}
    for place, part in enumerate(parts_of(key)):
        if isinstance(part, Tensor):
            role = f"{'mask' if is_mask(part) else 'index'} {place}"
            operands[role] = _whole(name, role, part, part.dtype == torch.bool)
    if isinstance(values, Tensor) and (values.dim() or is_dtensor(values)):
        operands["values"] = _whole(name, "values", values)

    def rule(*layouts: Layout) -> None:
        for role, layout in zip(operands, layouts, strict=True):
            rules.accept(name, role, layout, None)

    def run(input: Any, *others: Any) -> Any:
        locals_ = (tensor.to_local() for tensor in others)
        local_key = tuple(
            next(locals_) if isinstance(part, Tensor) else part for part in parts_of(key)
        )
        return local(input, local_key, next(locals_, values))

    return Operation(name, operands, rule, run)


def _is_selected(index: Any) -> bool:
    """Whether an index has a data-dependent size, which DTensor cannot gather with."""
    return isinstance(index, Tensor) and any(map(is_data_dependent, index.shape))


def index_select(input: Any, dim: int, index: Any) -> Operation | None:
    if not (_is_selected(index) and index.dim() == 1 and -input.dim() <= dim < input.dim()):
        return None
    return getitem(input, (*[slice(None)] * (dim % input.dim()), index))


def getitem(source: Any, key: Any) -> Operation | None:
    if all(isinstance(part, slice) or part is Ellipsis for part in parts_of(key)):
        return _slice(source, parts_of(key))
    if not any(is_mask(part) or _is_selected(part) for part in parts_of(key)):
        return None
    if not (alone := _mask_alone(source, key)):

        def from_whole(input: Any, key: Any, _: None) -> Any:
            return _replicated_result(input, subscripts.index(input.to_local(), key))

        return _all_replicated("index", source, key, None, from_whole)

    mask, dim = alone
    masked = range(dim, dim + mask.dim())
    needed = _layout("index", "input", source).replicated(masked)
    operands = {"input": Operand(source, needed), "mask": _whole("index", "mask", mask, True)}

    def local(input: Any, mask: Any) -> Any:
        kept = input.to_local()[(*[slice(None)] * dim, mask.to_local())]
        layout = rules.index(needed, layout_of(mask), dim)
        return shards.wrap(kept, input, layout, packed_shape(shape_of(input), dim, len(masked), 0))

    return Operation("index", operands, functools.partial(rules.index, dim=dim), local, masked)


def _slice(source: Any, parts: Sequence[Any]) -> Operation | None:
    """Slices themselves are DTensor's. This gathers the dimensions that they cut, and no others."""
    slices = [part for part in parts if part is not Ellipsis]
    place = next((i for i, part in enumerate(parts) if part is Ellipsis), len(slices))
    slices[place:place] = [slice(None)] * (source.dim() - len(slices))
    bounds = [bound for part in slices for bound in (part.start, part.stop, part.step)]
    usual = is_dtensor(source) and all(
        type(p).__name__ in ("Shard", "Replicate", "Partial") for p in source.placements
    )
    if len(slices) != source.dim() or any(isinstance(b, Tensor) for b in bounds) or not usual:
        return None
    layout = layout_of(source)
    if layout.partial or not layout.sharding_axes():
        return None

    def is_whole(part: slice, size: int) -> bool:
        limits = (part.start, part.stop, part.step, size)
        return not any(map(is_data_dependent, limits)) and range(size)[part] == range(size)

    sharded = [d for d, axes in enumerate(layout.dims) if axes]
    bounded = [d for d in sharded if slices[d] != slice(None)]
    cut = [d for d in bounded if not is_whole(slices[d], source.shape[d])]

    def rule(layout: Layout) -> Layout:
        ends = [0 if d in cut else 1 for d in range(source.dim())]
        return rules.slice(layout, [1] * len(ends), [0] * len(ends), ends).layout

    def local(input: Any) -> Any:
        key = tuple(
            slice(None) if d in sharded and d not in cut else s for d, s in enumerate(slices)
        )
        return input[key]

    return Operation(
        "slice",
        {"input": Operand(source, layout.replicated(cut))},
        rule,
        local,
        None,
        bool(bounded),
    )


def narrow(input: Any, dim: int, start: Any, length: Any) -> Operation | None:
    if not (
        isinstance(start, int) and isinstance(length, int) and -input.dim() <= dim < input.dim()
    ):
        return None
    size = shape_of(input)[dim]
    if is_data_dependent(size) or not 0 <= start <= start + length <= size:
        return None
    return _slice(input, (*[slice(None)] * (dim % input.dim()), slice(start, start + length)))


def setitem(target: Any, key: Any, values: Any) -> Operation | None:
    if not any(map(is_mask, parts_of(key))):
        return None
    layout = _layout("index_put", "input", target)
    one_value = not isinstance(values, Tensor) or values.dim() == 0
    alone = _mask_alone(target, key)
    if not (alone and one_value):

        def write_whole(input: Any, key: Any, values: Any) -> None:
            whole = input.to_local().clone()
            whole[key] = values
            written = _replicated_result(input, whole)
            target.copy_(written.redistribute(placements=target.placements))

        return _all_replicated("index_put", target, key, values, write_whole)

    mask, dim = alone
    needed = _layout("index_put", "mask", mask).replicated(())
    if needed.dims != layout.dims[dim : dim + mask.dim()]:
        needed = needed.replicated()
    operands = {
        "input": Operand(target, layout.replicated(())),
        "mask": Operand(mask, needed, True),
    }
    if is_dtensor(values):
        operands["values"] = _whole("index_put", "values", values)

    def rule(input: Layout, mask: Layout, value: Layout | None = None) -> Layout:
        if value:
            rules.accept("index_put", "value", value, None)
        return rules.index_put(input, mask, dim=dim)

    def fill(input: Any, mask: Any, value: Any = values) -> None:
        from torch.distributed.tensor import Partial

        if is_dtensor(value):  # each rank's gradient covers the places that it filled
            summed = [Partial() if p.is_shard() else p for p in input.placements]
            value = value.to_local(grad_placements=summed)
        covered = shards.local_mask(mask, input, dim, mask.dim())
        covered = covered[(..., *[None] * (input.dim() - dim - mask.dim()))]
        filled = input.to_local().masked_fill(covered, value)
        written = shards.wrap(filled, input, layout_of(input), shape_of(input))
        target.copy_(written.redistribute(placements=target.placements))

    return Operation("index_put", operands, rule, fill)


DESCRIBERS: dict[str, Callable[..., Operation | None]] = {
    describe.__name__: describe
    for describe in (
        nonzero,
        argwhere,
        where,
        masked_select,
        isin,
        index_select,
        getitem,
        narrow,
        setitem,
    )
}


def name_of(node: fx.Node) -> str | None:
    """Which of the described calls a node of Dynamo's graph makes, whatever its arguments."""
    if node.op == "call_method":
        return name if (name := str(node.target).strip("_")) in DESCRIBERS else None
    return next((name for function, name in _NAMES if function is node.target), None)


def describe(name: str, args: Sequence[Any], kwargs: dict[str, Any]) -> Operation | None:
    """The operation that a call is, if it is one on DTensors that nzpass takes over."""
    if "out" in kwargs or not any(map(is_dtensor, tree_leaves((args, kwargs)))):
        return None
    if name in ("getitem", "setitem") and not isinstance(args[0], Tensor):
        return None
    return DESCRIBERS[name](*args, **kwargs)


def _standing_for(name: str) -> Callable[..., Any]:
    def run(*args: Any, **kwargs: Any) -> Any:
        operation = describe(name, args, kwargs)
        if operation:
            return operation.run()
        # Once its input is gathered a slice is DTensor's own, and so is a real integer index.
        return getattr(operator if name == "getitem" else torch, name)(*args, **kwargs)

    run.__name__ = run.__qualname__ = f"sharded_{name}"
    return run


# What stands in a graph for each call. Each redistributes for itself whatever no pass has.
SHARDED = {name: _standing_for(name) for name in DESCRIBERS}
globals().update({function.__name__: function for function in SHARDED.values()})
_NAMES = [
    *((getattr(operator if name.endswith("item") else torch, name), name) for name in DESCRIBERS),
    *((function, name) for name, function in SHARDED.items()),
]
