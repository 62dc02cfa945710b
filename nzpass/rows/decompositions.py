"""Spells reductions over a ragged dimension as sums, products and extremes, and dropout as rand.

Each function stands for an ATen op while one call is traced, and only where the op works over
a dimension whose size is a count. There `scalar_tensor(count)` is the count of all ranks, and
`arange(count)` gives each row its place among theirs.
"""

import functools
import math
from collections.abc import Callable
from typing import Any

import torch
from torch import Tensor

from nzpass._torch.nodes import named_arguments
from nzpass._torch.symbols import is_data_dependent, is_sized
from nzpass.distributed.reductions import matches, widened
from nzpass.graph import any_count
from nzpass.ops.formulas import identity

aten = torch.ops.aten
_NONE, _MEAN = 0, 1  # of a loss's `reduction`


def _mean(x: Tensor, dims: list[int], keepdim: bool, dtype: Any = None, **_: Any) -> Tensor:
    dtype = dtype or x.dtype
    sizes = [x.shape[d] for d in dims]
    counts = [torch.scalar_tensor(n, dtype=torch.int64, device=x.device) for n in sizes]
    return (x.sum(dims, keepdim, dtype=widened(dtype)) / math.prod(counts)).to(dtype)


def _moments(function: Callable[..., Any]) -> Callable[..., Any]:
    def moments(x: Tensor, dims: list[int], keepdim: bool, correction: Any, **_: Any) -> Any:
        if x.is_complex():
            return NotImplemented
        return function(x, dims, keepdim=keepdim, correction=correction)

    return moments


def _norm(x: Tensor, dims: list[int], keepdim: bool, ord: Any, dtype: Any, **_: Any) -> Any:
    if ord < 1:
        return NotImplemented
    sizes = x.to(dtype or x.dtype).abs()
    if ord == math.inf:
        return sizes.amax(dims, keepdim)
    total = sizes.to(widened(sizes.dtype)).pow(ord).sum(dims, keepdim)
    zero = total == 0  # where eager's gradient is zero
    return total.masked_fill(zero, 1).pow(1 / ord).masked_fill(zero, 0).to(sizes.dtype)


def _log_softmax(x: Tensor, dims: list[int], keepdim: bool, half_to_float: bool, **_: Any) -> Any:
    wide = x.to(widened(x.dtype))
    result = wide - any_count.logsumexp(wide, dims, keepdim=True)
    return result if half_to_float else result.to(x.dtype)


def _softmax(x: Tensor, dims: list[int], keepdim: bool, half_to_float: bool, **_: Any) -> Any:
    result = _log_softmax(x, dims, keepdim, True).exp()
    return result if half_to_float else result.to(x.dtype)


def _first_extreme(reduce: Any, x: Tensor, dims: list[int], keepdim: bool, **_: Any) -> Any:
    """The value and its place. As in eager, the first of equal ones gets the gradient."""
    rank = x.dim()
    x, dim = (x, dims[0]) if len(dims) == 1 else (x.flatten(), 0)
    places = torch.arange(x.shape[dim], device=x.device)[(..., *[None] * (x.dim() - dim - 1))]
    equal = matches(x.detach(), reduce(x.detach(), dim, True))
    first = torch.where(equal, places, identity("amin", torch.int64)).amin(dim, True)
    others = identity(reduce.__name__, x.dtype)
    results = reduce(torch.where(places == first, x, others), dim, True), first
    if keepdim:
        return tuple(each[(None,) * (rank - x.dim())] for each in results)
    return tuple(each.squeeze(dim) for each in results)


def _truth(x: Tensor, found: Tensor) -> Tensor:
    return found.to(torch.uint8) if x.dtype == torch.uint8 else found


# Each takes the input, the dimensions, keepdim, and the op's other arguments by name.
_REDUCTIONS: dict[Any, Callable[..., Any]] = {
    aten.mean: _mean,
    aten.var: _moments(any_count.var),
    aten.std: _moments(any_count.std),
    aten.var_mean: _moments(any_count.var_mean),
    aten.std_mean: _moments(any_count.std_mean),
    aten.linalg_vector_norm: _norm,
    aten._log_softmax: _log_softmax,
    aten._softmax: _softmax,
    aten.logsumexp: lambda x, d, k, **_: any_count.logsumexp(x * 1.0, d, k),
    aten.nansum: lambda x, d, k, dtype, **_: x.masked_fill(x.isnan(), 0).sum(d, k, dtype=dtype),
    aten.count_nonzero: lambda x, d, k, **_: (x != 0).sum(d),
    aten.any: lambda x, d, k, **_: _truth(x, (x != 0).sum(d, k) > 0),
    aten.all: lambda x, d, k, **_: _truth(x, (x == 0).sum(d, k) == 0),
    aten.aminmax: lambda x, d, k, **_: (x.amin(d, k), x.amax(d, k)),
    aten.max.default: lambda x, d, k, **_: x.amax(d),
    aten.min.default: lambda x, d, k, **_: x.amin(d),
    aten.max.dim: functools.partial(_first_extreme, torch.amax),
    aten.min.dim: functools.partial(_first_extreme, torch.amin),
    aten.argmax: lambda x, d, k, **_: _first_extreme(torch.amax, x, d, k)[1],
    aten.argmin: lambda x, d, k, **_: _first_extreme(torch.amin, x, d, k)[1],
}


def _over_a_count(op: Any, reduction: Callable[..., Any], *args: Any, **kwargs: Any) -> Any:
    given = named_arguments(op, args, kwargs)
    x, dim = given.pop("self"), given.pop("dim", None)
    dims = [d % max(x.dim(), 1) for d in any_count.reduced_dims(x, dim)]
    if dim == [] or not (x.dim() and any(is_data_dependent(x.shape[d]) for d in dims)):
        return NotImplemented
    return reduction(x, dims, given.pop("keepdim", False), **given)


def _loss(op: Any, *args: Any, **kwargs: Any) -> Any:
    given = named_arguments(op, args, kwargs)
    if given["reduction"] == _NONE:
        return NotImplemented
    losses = op(*(given | {"reduction": _NONE}).values())
    return losses.mean() if given["reduction"] == _MEAN else losses.sum()


def _nll_loss(op: Any, x: Tensor, target: Tensor, weight: Any, reduction: int, ignored: int) -> Any:
    if reduction == _NONE:
        return NotImplemented
    losses, unused = op(x, target, weight, _NONE, ignored)
    total, counted = losses.sum(dtype=widened(x.dtype)), target != ignored
    if reduction == _MEAN:
        weights = counted if weight is None else weight[target.long() * counted] * counted
        total = total / weights.sum(dtype=widened(weights.dtype))
    return total.to(x.dtype), unused


def _dropout(x: Tensor, p: float, train: bool | None) -> Any:
    if train is False or not is_sized(x):
        return NotImplemented
    kept = torch.rand_like(x, dtype=torch.float32) >= p
    return x * kept * (1 / (1 - p) if p < 1 else 0), kept


def _bernoulli_(x: Tensor, p: float = 0.5, *, generator: Any = None) -> Any:
    if generator or not is_sized(x):
        return NotImplemented
    return x.copy_(torch.rand_like(x, dtype=torch.float32) < p)


_LOSSES = (
    *(aten.mse_loss, aten.smooth_l1_loss, aten.huber_loss, aten.soft_margin_loss),
    *(aten.binary_cross_entropy, aten.binary_cross_entropy_with_logits),
)


def _overloads(op: Any) -> list[Any]:
    """The overloads of an op that reach the tracer, and write to no argument."""
    found = [getattr(op, name) for name in op.overloads()] if hasattr(op, "overloads") else [op]
    usual = "default", "dim", "dims", "dim_IntList", "correction"
    return [each for each in found if each._overloadname in usual and not each._can_decompose()]


TABLE: dict[Any, Callable[..., Any]] = {
    **{
        overload: functools.partial(_over_a_count, overload, reduction)
        for op, reduction in _REDUCTIONS.items()
        for overload in _overloads(op)
    },
    aten.native_dropout.default: _dropout,
    aten.bernoulli_.float: _bernoulli_,
    **{op.default: functools.partial(_loss, op.default) for op in _LOSSES},
    **{
        op.default: functools.partial(_nll_loss, op.default)
        for op in (aten.nll_loss_forward, aten.nll_loss2d_forward)
    },
}
