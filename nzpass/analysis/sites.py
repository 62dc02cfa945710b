"""Recognises the data-dependent operations, and says why one cannot be lowered."""

from __future__ import annotations

import re
from collections.abc import Sequence
from typing import Any

import torch
from torch import fx
from torch.fx.experimental.symbolic_shapes import guard_or_false

from nzpass._torch.graphs import (
    OpOverload,
    bound_symbols,
    is_data_dependent,
    named_arguments,
    source_function,
)
from nzpass.analysis.sizes import Size, broadcast_shape, broadcasts_to, same_shape, same_size, value

aten = torch.ops.aten

NONZERO = (aten.nonzero.default, aten.argwhere.default)
NONZERO_TUPLE = (aten.nonzero_numpy.default, aten.where.default)
MASKED_SELECT = aten.masked_select.default
INDEX = aten.index.Tensor
INDEX_PUT = aten.index_put.default
MASKED_SCATTER = aten.masked_scatter.default
MASKED_SCATTER_BACKWARD = aten.masked_scatter_backward.default
NONZERO_STATIC = aten.nonzero_static.default
COUNT_NONZERO = (aten.count_nonzero.default, aten.count_nonzero.dim_IntList)
ISIN = (aten.isin.Tensor_Tensor, aten.isin.Tensor_Scalar, aten.isin.Scalar_Tensor)
UNIQUE = (aten._unique.default, aten._unique2.default, aten.unique_consecutive.default)
REPEAT_NUMBERS = aten.repeat_interleave.Tensor
REPEAT_ROWS = aten.repeat_interleave.self_Tensor
BINCOUNT = aten.bincount.default
# An exported graph may still hold the in-place forms.
PUTS = (INDEX_PUT, aten.index_put_.default)
SCATTERS = (MASKED_SCATTER, aten.masked_scatter_.default)

_ALWAYS_SITES = {
    *(*NONZERO, *NONZERO_TUPLE, MASKED_SELECT, *SCATTERS, MASKED_SCATTER_BACKWARD, NONZERO_STATIC),
    *(*ISIN, *UNIQUE, REPEAT_NUMBERS, REPEAT_ROWS, BINCOUNT),
}

REAL_DTYPES = (
    *(torch.bool, torch.uint8, torch.int8, torch.int16, torch.int32, torch.int64),
    *(torch.float16, torch.bfloat16, torch.float32, torch.float64),
)
DTYPES = (*REAL_DTYPES, torch.complex32, torch.complex64, torch.complex128)
MASK_DTYPES = (torch.bool, torch.uint8)


def is_mask(index: Any) -> bool:
    fake = value(index)
    return isinstance(fake, torch.Tensor) and fake.dtype in MASK_DTYPES


def indices_of(node: fx.Node) -> list[Any]:
    """The subscript of an index or index_put node: None for a dimension taken whole."""
    return list(node.args[1])  # type: ignore[arg-type]


def is_site(node: fx.Node) -> bool:
    """Whether `node` counts or searches its input, to learn a size or a place."""
    if not isinstance(node.target, OpOverload) or node.target.namespace != "aten":
        return False
    if node.target is INDEX or node.target in PUTS:
        return any(map(is_mask, indices_of(node)))
    sized = torch.Tag.dynamic_output_shape in node.target.tags and bool(bound_symbols(node))
    return sized or is_site_call(node.target, node.args, node.kwargs)


def is_site_call(op: OpOverload, args: Any, kwargs: Any) -> bool:
    if op in COUNT_NONZERO:  # along a dimension, it is an ordinary reduction
        return named_arguments(op, args, kwargs)["dim"] is None
    return op in _ALWAYS_SITES


def may_raise(node: fx.Node) -> bool:
    """Whether a call in Dynamo's graph may get a check whose message quotes its line."""
    checked = re.search(
        "setitem|index_put|masked_scatter|repeat_interleave|bincount", str(node.target)
    )
    return bool(checked or bound_symbols(node))


def op_name(node: fx.Node) -> str:
    """The operation's name, as the user spelled it where that is known."""
    spelled = source_function(node)
    if spelled in ("masked_select", "argwhere", "where", "unique", "unique_consecutive"):
        return spelled
    assert isinstance(node.target, OpOverload)
    name = node.target.overloadpacket.__name__
    return {"nonzero_numpy": "nonzero", "_unique": "unique", "_unique2": "unique"}.get(name, name)


def count_of(node: fx.Node) -> Size:
    """The number of selected elements, as it shows in the result of a reading site."""
    result = value(node)
    if node.target in NONZERO_TUPLE:
        return result[0].shape[0]
    if node.target is not INDEX:
        return result.shape[0]
    indices = indices_of(node)
    places = [place for place, index in enumerate(indices) if index is not None]
    rank = max(1 if is_mask(indices[p]) else value(indices[p]).dim() for p in places)
    # Index dimensions stay in place if they are adjacent, and otherwise come first.
    adjacent = places[-1] - places[0] == len(places) - 1
    return result.shape[(places[0] if adjacent else 0) + rank - 1]


def values_fit(index_put: fx.Node, shape: Sequence[Size]) -> bool:
    """Whether the values that `index_put` writes provably fill an indexed part of `shape`."""
    base, values = value(index_put.args[0]), value(index_put.args[2])
    alike = (values.dtype, values.device) == (base.dtype, base.device)
    return alike and broadcasts_to(values.shape, shape)


def tensor_obstacle(tensors: Sequence[torch.Tensor]) -> str | None:
    """Why the kernels cannot take these tensors together, if they cannot."""
    for tensor in tensors:
        if tensor.layout != torch.strided:
            return f"there is no kernel for the layout {tensor.layout}"
        if tensor.dtype not in DTYPES:
            return f"there is no kernel for {tensor.dtype}"
        if tensor.device != tensors[0].device:
            return f"its tensors are on different devices, {tensors[0].device} and {tensor.device}"
    if tensors[0].device.type == "meta":
        return "a meta tensor has no data to count"
    return device_limit(tensors)


def device_limit(tensors: Sequence[torch.Tensor]) -> str | None:
    """The limit of their device that these tensors are past, if any."""
    for tensor in tensors:
        if tensor.device.type != "mps":
            continue
        if tensor.dim() > 16:
            return "MPS allows at most 16 dimensions"
        if tensor.dtype in (torch.float64, torch.complex128):
            return "MPS has no float64"
        # This guards a dynamic size. A data-dependent one is at most that of an earlier site.
        if guard_or_false(tensor.numel() >= 2**31 - 1):
            return "MPS allows fewer than 2^31 - 1 elements"
    return None


def obstacle(node: fx.Node) -> str | None:
    """Why the site `node` cannot be spelled with the primitives, if it cannot."""
    if node.target is INDEX or node.target in PUTS:
        masks = [value(index) for index in indices_of(node) if is_mask(index)]
        return tensor_obstacle([value(node.args[0]), *masks]) or _subscript_obstacle(node)
    return call_obstacle(node.target, *fx.map_arg((node.args, node.kwargs), value))


def call_obstacle(op: Any, args: Any, kwargs: Any) -> str | None:
    """The same, from the fake arguments of a site without a subscript.

    Where eager would refuse the arguments, ATen's own kernel is left to raise its error.
    """
    if op not in _ALWAYS_SITES and op not in COUNT_NONZERO:
        name = op.overloadpacket.__name__
        return (
            _ALONG_DIM if name.startswith("unique") else "nzpass has no kernel for this operation"
        )
    given = named_arguments(op, args, kwargs)
    tensors = [argument for argument in given.values() if isinstance(argument, torch.Tensor)]
    if reason := tensor_obstacle(tensors):
        return reason
    if "mask" in given:
        if given["mask"].dtype != torch.bool:
            return f"its mask is {given['mask'].dtype}, not bool"
        if broadcast_shape(tensors[0].shape, given["mask"].shape) is None:
            return "its mask does not provably broadcast with its source"
    if op in ISIN or op in UNIQUE or op is BINCOUNT:
        complex_number = any(isinstance(argument, complex) for argument in given.values())
        if complex_number or any(tensor.is_complex() for tensor in tensors):
            return "there is no kernel for complex numbers"
    if op in ISIN and any(tensor.dtype == torch.bool for tensor in tensors):
        return "eager refuses bool"
    if op in UNIQUE and given.get("dim") is not None:
        return _ALONG_DIM
    if "repeats" in given:
        repeats = given["repeats"]
        if repeats.dtype not in (torch.int32, torch.int64) or repeats.dim() > 1:
            return "eager needs its repeats to be a vector of int32 or int64"
    if op is BINCOUNT:
        bins = tensors[0]
        if bins.is_floating_point() or bins.dtype == torch.bool or bins.dim() != 1:
            return "eager needs its input to be a vector of integers"
        if not same_shape(tensors[-1].shape, bins.shape) or guard_or_false(given["minlength"] < 0):
            return "its weights may not have its input's length, or its minlength is negative"
        if (
            len(tensors) > 1
            and bins.device.type != "cpu"
            and torch.are_deterministic_algorithms_enabled()
        ):
            return "its atomic sums would not be deterministic"
    return None


_ALONG_DIM = "nzpass has no kernel for unique rows along a dimension"


def aligned_values(write: fx.Node) -> list[Size] | None:
    """The shape of a masked write's values, with the rank of the indexed part; None if they
    provably or possibly do not broadcast to it, the count's dimension aside."""
    part = indexed_shape(write, None)
    shape = list(value(write.args[2]).shape)
    while len(shape) > len(part) and same_size(shape[0], 1):
        del shape[0]
    shape[:0] = [1] * (len(part) - len(shape))
    pairs = zip(shape, part, strict=False)
    fitting = all(b is None or same_size(a, 1) or same_size(a, b) for a, b in pairs)
    return shape if fitting and len(shape) == len(part) else None


def indexed_shape(node: fx.Node, count: Size) -> list[Size]:
    """The shape of the part that a subscript with one mask picks."""
    sizes, indices = list(value(node.args[0]).shape), indices_of(node)
    whole: list[Size] = []
    outer: list[Size] = []
    for index in indices:
        if index is None:
            whole += sizes[:1]
        elif not is_mask(index):
            outer = broadcast_shape(outer, value(index).shape[:-1]) or outer
        del sizes[: value(index).dim() if is_mask(index) else 1]
    places = [place for place, index in enumerate(indices) if index is not None]
    # Index dimensions stay in place if they are adjacent, and otherwise come first.
    first = places[0] if places[-1] - places[0] == len(places) - 1 else 0
    return [*whole[:first], *outer, count, *whole[first:], *sizes]


def index_lengths(node: fx.Node) -> list[Size]:
    """The lengths of a subscript's integer indices that its mask's count has to match."""
    integers = [value(i) for i in indices_of(node) if i is not None and not is_mask(i)]
    return [i.shape[-1] for i in integers if i.dim() and not same_size(i.shape[-1], 1)]


def _subscript_obstacle(node: fx.Node) -> str | None:
    source, indices = value(node.args[0]), indices_of(node)
    masks = set(filter(is_mask, indices))
    if any(value(mask).dim() == 0 for mask in masks):
        return "its mask has no dimensions"
    if len(masks) > 1:
        return "its mask's count has to broadcast with another index"
    (mask,) = masks
    if node.target in PUTS:
        dim, values = indices.index(mask), value(node.args[2])
        if not same_shape(value(mask).shape, source.shape[dim : dim + value(mask).dim()]):
            return "its mask may not have the shape of the dimensions that it indexes"
        if aligned_values(node) is None:
            return "its values may not fit the indexed places"
        if values.dtype != source.dtype or (values.device != source.device and values.dim()):
            return "its values have another dtype or device"
    elif sum(index is not None for index in indices) > 1:
        count = count_of(node)
        counted = is_data_dependent(count) or same_size(value(mask).numel(), 0)
        if not counted or not all(same_size(length, count) for length in index_lengths(node)):
            return "its mask's count has to broadcast with another index"
    return None
