"""Recognises the calls on DTensors that nzpass takes over, and gives what stands for them."""

from __future__ import annotations

import operator
from collections.abc import Callable, Sequence
from typing import Any

import torch
from torch import Tensor, fx

from nzpass._torch.dtensors import is_dtensor
from nzpass._torch.graphs import tree_leaves
from nzpass.distributed import replicated
from nzpass.distributed.description import Operation
from nzpass.distributed.functions import argwhere, isin, masked_select, nonzero, where
from nzpass.distributed.indexing import getitem, index_select, narrow, setitem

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
        *replicated.ALL,
    )
}


def name_of(node: fx.Node) -> str | None:
    """Which of the described calls a node of Dynamo's graph makes, whatever its arguments."""
    if node.op == "call_method":
        name = str(node.target).removeprefix("__").removesuffix("__")
        return name if name in DESCRIBERS else None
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
_NAMES = [
    *((getattr(operator if "item" in name else torch, name, None), name) for name in DESCRIBERS),
    *((function, name) for name, function in SHARDED.items()),
]
