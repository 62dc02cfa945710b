"""Inductor's table of decompositions, with some entries of our own in front."""

from __future__ import annotations

import contextlib
import functools
from collections.abc import Callable, Iterator, Mapping
from contextvars import ContextVar
from typing import Any
from unittest import mock

from torch._inductor import compile_fx
from torch._inductor.decomposition import select_decomp_table

WHOLE = object()  # what an entry returns to keep its operation in the graph

_own: ContextVar[Mapping[Any, Callable[..., Any]]] = ContextVar("nzpass_decompositions")


@contextlib.contextmanager
def preferring(own: Mapping[Any, Callable[..., Any]]) -> Iterator[None]:
    """An entry of `own` that returns NotImplemented leaves the call to Inductor's.

    Given to `compile_fx` as an argument, a table would turn Inductor's caches off.
    """
    token = _own.set(own)
    try:
        with mock.patch.object(compile_fx, "select_decomp_table", _table):
            yield
    finally:
        _own.reset(token)


def _table() -> dict[Any, Any]:
    stock, own = select_decomp_table(), _own.get({})
    return {**stock, **{op: functools.partial(_either, own[op], stock.get(op)) for op in own}}


def _either(own: Callable[..., Any], stock: Any, /, *args: Any, **kwargs: Any) -> Any:
    result = own(*args, **kwargs)
    if result is NotImplemented and stock:
        return stock(*args, **kwargs)
    return NotImplemented if result is WHOLE else result
