"""Mends the dtypes that torch 2.11 traces: it gives counts and inverses the dtype of the input."""

from __future__ import annotations

import contextlib
import functools
from collections.abc import Callable
from typing import Any
from unittest import mock

import torch
from torch._subclasses.fake_impls import op_implementations_dict

aten = torch.ops.aten


def _as(fake: torch.Tensor, dtype: torch.dtype) -> torch.Tensor:
    return fake if fake.dtype == dtype else fake.new_empty(fake.shape, dtype=dtype)


def _unique(stock: Callable[..., Any], *args: Any, **kwargs: Any) -> Any:
    values, *numbers = stock(*args, **kwargs)
    return values, *(_as(each, torch.int64) for each in numbers)


def _bincount(stock: Any, mode: Any, op: Any, bins: Any, weights: Any = None, *rest: Any) -> Any:
    summed = torch.float32 if getattr(weights, "dtype", None) == torch.float32 else torch.float64
    return _as(stock(mode, op, bins, weights, *rest), torch.int64 if weights is None else summed)


_MENDS: dict[Any, Callable[..., Any]] = {
    aten._unique2.default: _unique,
    aten.unique_dim.default: _unique,
    aten.unique_consecutive.default: _unique,
    aten.bincount.default: _bincount,
}


def right_dtypes() -> contextlib.AbstractContextManager[Any]:
    mended = {op: functools.partial(f, op_implementations_dict[op]) for op, f in _MENDS.items()}
    return mock.patch.dict(op_implementations_dict, mended)
