"""Inductor's table of decompositions, with some entries of our own in front."""

from __future__ import annotations

import functools
from collections.abc import Callable, Mapping
from typing import Any

from torch._inductor import config
from torch._inductor.decomposition import select_decomp_table

WHOLE = object()  # what an entry returns to keep its operation in the graph


def table(own: Mapping[Any, Callable[..., Any]], patches: dict[str, Any]) -> dict[Any, Any]:
    """An entry of `own` that returns NotImplemented leaves the call to Inductor's."""
    with config.patch(patches):
        stock = select_decomp_table()
    return {**stock, **{op: functools.partial(_either, own[op], stock.get(op)) for op in own}}


def _either(own: Callable[..., Any], stock: Any, /, *args: Any, **kwargs: Any) -> Any:
    result = own(*args, **kwargs)
    if result is NotImplemented and stock:
        return stock(*args, **kwargs)
    return NotImplemented if result is WHOLE else result
