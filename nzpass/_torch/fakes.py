"""Runs calls on fake tensors, which have sizes and no data."""

from __future__ import annotations

import contextlib
import functools
import logging
import warnings
from collections.abc import Callable, Iterator
from typing import Any
from unittest import mock

import torch
from torch._subclasses.fake_impls import op_implementations_dict
from torch._subclasses.fake_tensor import FakeTensorMode
from torch.fx.experimental.symbolic_shapes import ShapeEnv
from torch.utils._python_dispatch import TorchDispatchMode, _disable_current_modes
from torch.utils._pytree import tree_leaves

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
    """Torch 2.11 gives counts and inverses the dtype of the input."""
    mended = {op: functools.partial(f, op_implementations_dict[op]) for op, f in _MENDS.items()}
    return mock.patch.dict(op_implementations_dict, mended)


class Effects(TorchDispatchMode):
    """Notes the tensors that operations write to, and whether one draws random numbers."""

    def __init__(self) -> None:
        super().__init__()
        self.written: list[torch.Tensor] = []
        self.random = False

    def __torch_dispatch__(self, func: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        self.random |= torch.Tag.nondeterministic_seeded in func.tags
        names = [argument.name for argument in func._schema.arguments]
        given = dict(zip(names, args, strict=False)) | (kwargs or {})
        schema = torch._C._SchemaInfo(func._schema)  # type: ignore[attr-defined]
        # Unlike the schema itself, this knows that batch norm updates its statistics in training.
        schema.add_argument_values({n: v for n, v in given.items() if isinstance(v, bool)})
        for name in filter(schema.is_mutable, given):
            self.written += [t for t in tree_leaves(given[name]) if isinstance(t, torch.Tensor)]
        return func(*args, **(kwargs or {}))


def quietly() -> contextlib.AbstractContextManager[Any]:
    """Torch logs a traceback for each fake call that fails, even if its caller recovers."""
    return mock.patch.object(logging.getLogger(FakeTensorMode.__module__), "disabled", True)


@contextlib.contextmanager
def scratch() -> Iterator[None]:
    """Makes tensors fake, apart from the trace."""
    mode = FakeTensorMode(shape_env=ShapeEnv(), allow_non_fake_inputs=True)
    with _disable_current_modes(), mode, warnings.catch_warnings():
        warnings.simplefilter("ignore")
        yield
