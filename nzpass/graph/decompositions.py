"""Where AOTAutograd must not decompose an operation as it does for stock Inductor."""

import functools
from typing import Any

import torch
from torch import Tensor, fx
from torch.fx.experimental.symbolic_shapes import statically_known_true

from nzpass._torch import VERSION
from nzpass._torch.decompositions import WHOLE
from nzpass._torch.fakes import tree_leaves
from nzpass._torch.inductor import force_stride_order
from nzpass._torch.nodes import all_nodes, named_arguments, spelling
from nzpass._torch.symbols import is_data_dependent, is_sized

aten = torch.ops.aten

_MEAN = 1  # a loss's reduction, as ATen numbers it


def _slice_scatter(
    base: Tensor, values: Tensor, dim: int = 0, start: Any = None, end: Any = None, step: Any = 1
) -> Any:
    """Inductor has to know the signs of the bounds. This finds the places in the kernel."""
    if not any(map(is_data_dependent, (start, end, base.shape[dim]))):
        return NotImplemented
    signed = all(bound is None or statically_known_true(bound >= 0) for bound in (start, end))
    # Before torch 2.13, each trace of such a slice gives it another size, which then fits no other.
    if signed and (VERSION >= (2, 13) or not is_data_dependent(base.shape[dim])):
        return NotImplemented
    length, count = base.shape[dim], values.shape[dim]
    first = base.new_full((), 0 if start is None else start, dtype=torch.int64)
    first = torch.where(first < 0, first + length, first).clamp(min=0)
    distance = torch.arange(length, device=base.device) - first
    rank = distance // step if step != 1 else distance
    inside = (distance >= 0) & (rank < count)
    inside = inside & (distance % step == 0) if step != 1 else inside
    dim %= base.dim()
    inside = inside[(..., *[None] * (base.dim() - dim - 1))].expand(base.shape)
    written = aten._unsafe_masked_index(values.to(base.dtype), inside, [*[None] * dim, rank], 0)
    return torch.where(inside, written, base)


def _any(input: Tensor, dim: Any = None, keepdim: bool = False) -> Any:
    """Inductor gives bools for uint8, and takes no dimensions for all of them, as a sum does."""
    if input.dtype == torch.uint8:
        return (input != 0).any(dim, keepdim).to(torch.uint8)
    return input != 0 if dim in ([], ()) else NotImplemented


def _floor_divide(a: Any, b: Any, rounding_mode: str | None = "floor") -> Any:
    """Inductor floors the rounded quotient, so that 2.0 // 0.1 is 20. Eager's is 19."""
    tensors = [each for each in (a, b) if isinstance(each, Tensor)]
    dtype = torch.result_type(*(0.0 if isinstance(n, torch.SymFloat) else n for n in (a, b)))
    if rounding_mode != "floor" or not dtype.is_floating_point:
        return NotImplemented
    wide = torch.promote_types(dtype, torch.float32)
    a, b = (n if isinstance(n, Tensor) else tensors[0].new_full((), n, dtype=wide) for n in (a, b))
    a, b = a.to(dtype).to(wide), (b.to(dtype) if b.dim() else b).to(wide)  # as eager rounds them
    rest = torch.fmod(a, b)
    quotient = (a - rest) / b - ((rest != 0) & ((b < 0) ^ (rest < 0))).to(wide)
    floor = quotient.floor()
    floor = torch.where(quotient == 0, 0 * (a / b), floor + (quotient - floor > 0.5).to(wide))
    return torch.where(b == 0, a / b, floor).to(dtype)


def _divide(a: Any, b: Any, *, rounding_mode: str | None = None) -> Any:
    return _floor_divide(a, b, rounding_mode)


def _log1p(input: Tensor) -> Any:
    """ATen's takes up to 30 times as long as its log. The quotient undoes the rounding of 1 + x."""
    if not (input.is_cpu and input.is_floating_point() and is_sized(input)):
        return NotImplemented
    x = input.to(torch.promote_types(input.dtype, torch.float32))
    more = x + 1
    scaled = more.log() * (x / (more - 1))
    return torch.where((more == 1) | (more == torch.inf), x, scaled).to(input.dtype)


def _view_as_dtype(input: Tensor, dtype: torch.dtype) -> Any:
    """To Triton a bool has one bit, so it refuses Inductor's cast of its bits to a byte."""
    is_byte = input.dtype == torch.bool and dtype in (torch.uint8, torch.int8)
    return input.to(dtype) if is_byte and not input.is_cpu else NotImplemented


def _topk(input: Tensor, *args: Any, **kwargs: Any) -> Any:
    """For a GPU, torch 2.16 makes rounds of `argmax` of a short one, which no rewrite follows."""
    return WHOLE if is_sized(input) else NotImplemented


def _unique_rows(op: Any, *args: Any, **kwargs: Any) -> Any:
    """ATen's result has `dim` outermost in memory, and torch traces it as contiguous."""
    given = named_arguments(op, args, kwargs)
    source, dim = given.pop("self"), given["dim"]
    if dim is None or dim % max(source.dim(), 1) == 0:
        return NotImplemented
    rows, *others = op(source.movedim(dim, 0), **given | {"dim": 0})
    return rows.movedim(0, dim).contiguous(), *others


def _nll_loss_backward(
    grad: Tensor, x: Tensor, target: Tensor, weight: Any, reduction: int, ignored: int, total: Any
) -> Any:
    """Inductor numbers the classes anew for each row, in 64 bits, which takes longer than `exp`."""
    if not (x.is_cpu and x.dim() == 2 and isinstance(x.shape[1], int) and x.shape[1] < 2**31):
        return NotImplemented
    counted = target.long() != ignored
    labels = target.long().where(counted, 0)
    grad = grad / total if reduction == _MEAN else grad
    grad = (-grad if weight is None else -grad * weight[labels]).where(counted, 0)
    classes = torch.arange(x.shape[1], dtype=torch.int32, device=x.device)
    hits = force_stride_order(classes, [1]) == labels.int()[:, None]
    return torch.where(hits, grad[:, None], 0)


_UNIQUES = aten.unique_dim.default, aten.unique_consecutive.default
_OVERRIDES: dict[Any, Any] = {
    aten.slice_scatter.default: _slice_scatter,
    aten.view.dtype: _view_as_dtype,
    aten.any.default: _any,
    aten.any.dim: _any,
    aten.any.dims: _any,
    aten.log1p.default: _log1p,
    aten.nll_loss_backward.default: _nll_loss_backward,
    aten.floor_divide.default: _floor_divide,
    aten.div.Tensor_mode: _divide,
    aten.div.Scalar_mode: _divide,
    **({aten.topk.default: _topk} if VERSION >= (2, 16) else {}),
}


def overrides(module: fx.GraphModule) -> dict[Any, Any]:
    """The entries for Dynamo's graph. Torch 2.12 cannot call ATen for an op that has one."""
    uniques = (node for node in all_nodes(module) if "unique" in spelling(node))
    results = (t for node in uniques for t in tree_leaves(node.meta.get("example_value")))
    inner = any(map(is_data_dependent, (n for t in results for n in getattr(t, "shape", ())[1:])))
    return _OVERRIDES | {op: functools.partial(_unique_rows, op) for op in _UNIQUES if inner}
