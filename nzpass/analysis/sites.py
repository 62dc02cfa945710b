"""Recognises the data-dependent operations, and says why one cannot be lowered."""

from __future__ import annotations

from collections.abc import Sequence
from typing import Any

import torch
from torch import fx
from torch.fx.experimental.symbolic_shapes import guard_or_false

from nzpass._torch.graphs import (
    OpOverload,
    bound_symbols,
    in_backward,
    is_data_dependent,
    source_function,
)
from nzpass.analysis.sizes import Size, broadcast_shape, broadcasts_to, same_shape, same_size, value

aten = torch.ops.aten

NONZERO = (aten.nonzero.default, aten.argwhere.default)
NONZERO_TUPLE = (aten.nonzero_numpy.default, aten.where.default)
MASKED_SELECT = aten.masked_select.default
INDEX = aten.index.Tensor
INDEX_PUT = aten.index_put.default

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
    """Whether `node` counts or searches its input to learn a size."""
    if not isinstance(node.target, OpOverload) or node.target.namespace != "aten":
        return False
    if node.target in (*NONZERO, *NONZERO_TUPLE, MASKED_SELECT):
        return True
    if node.target is INDEX:
        return any(map(is_mask, indices_of(node)))
    if node.target in (INDEX_PUT, aten.index_put_.default):
        # Inductor turns the assignment of one value under a mask into a `where`.
        one_value = same_size(value(node.args[2]).numel(), 1)
        return any(map(is_mask, indices_of(node))) and not one_value
    if node.target.overloadpacket in (aten.masked_scatter, aten.masked_scatter_):
        return True
    return torch.Tag.dynamic_output_shape in node.target.tags and bool(bound_symbols(node))


def op_name(node: fx.Node) -> str:
    """The operation's name, as the user spelled it where that is known."""
    spelled = source_function(node)
    if spelled in ("masked_select", "argwhere", "where", "unique"):
        return spelled
    assert isinstance(node.target, OpOverload)
    return "nonzero" if node.target is NONZERO_TUPLE[0] else node.target.overloadpacket.__name__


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
    """Why the site `node` cannot be spelled as a selection, if it cannot."""
    if node.target in (*NONZERO, *NONZERO_TUPLE):
        return tensor_obstacle([value(node.args[0])])
    if node.target is MASKED_SELECT:
        source, mask = map(value, node.args)
        if mask.dtype != torch.bool:
            return f"its mask is {mask.dtype}, not bool"
        if broadcast_shape(source.shape, mask.shape) is None:
            return "its mask does not provably broadcast with its source"
        return tensor_obstacle([source, mask])
    if node.target in (INDEX, INDEX_PUT):
        masks = [value(index) for index in indices_of(node) if is_mask(index)]
        return tensor_obstacle([value(node.args[0]), *masks]) or _subscript_obstacle(node)
    return "nzpass has no kernel for this operation"


def _subscript_obstacle(node: fx.Node) -> str | None:
    source = value(node.args[0])
    indices = [index for index in indices_of(node) if index is not None]
    masks = set(filter(is_mask, indices))
    if any(value(mask).dim() == 0 for mask in masks):
        return "its mask has no dimensions"
    if node.target is INDEX_PUT:
        if len(indices) > 1:
            # A backward repeats the subscript of a read, whose sizes are known to fit.
            fitting = in_backward(node) and len(masks) == 1
            return None if fitting else "it writes through a mask mixed with other indices"
        dim, mask = indices_of(node).index(indices[0]), value(indices[0])
        if not same_shape(mask.shape, source.shape[dim : dim + mask.dim()]):
            return "its mask may not have the shape of the dimensions that it indexes"
    elif len(indices) > 1:
        count = count_of(node)
        lengths = [value(i).shape[-1] for i in indices if not is_mask(i) and value(i).dim()]
        counted = is_data_dependent(count) or same_size(value(min(masks)).numel(), 0)
        fitting = all(same_size(length, 1) or same_size(length, count) for length in lengths)
        if len(masks) > 1 or not counted or not fitting:
            return "its mask's count has to broadcast with another index"
    return None
