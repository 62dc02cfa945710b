"""Recognises the calls on DTensors that nzpass takes over, and gives what stands for them."""

import operator
from collections.abc import Callable, Sequence
from typing import Any

import torch
from torch import Tensor, fx

from nzpass._torch.dtensors import is_dtensor
from nzpass._torch.fakes import is_fake, storage_of, tree_leaves, tree_map_only
from nzpass._torch.nodes import is_aten, replaced_builtin, spelling
from nzpass.distributed.description import Operation, replicated_result
from nzpass.distributed.moves import plain
from nzpass.sites import registry


def name_of(node: fx.Node) -> str | None:
    """Which of the spellings for DTensors a node of Dynamo's graph calls, with any arguments."""
    name = next((n for n, function in SHARDED.items() if function is node.target), spelling(node))
    return name if name in SHARDED else None


def may_be_view(node: fx.Node) -> bool:
    return any(op.is_view and name_of(node) in op.on_shards for op in registry.OPS)


def describe(name: str, args: Sequence[Any], kwargs: dict[str, Any]) -> Operation | None:
    """The operation that a call is, if it is one on DTensors that nzpass takes over."""
    if "out" in kwargs or not any(map(is_dtensor, tree_leaves((args, kwargs)))):
        return None
    if name in registry.SUBSCRIPTS and not isinstance(args[0], Tensor):
        return None
    for op in (op for op in registry.OPS if name in op.on_shards):
        spelled = name in op.spellings and name not in registry.SUBSCRIPTS
        if (not spelled or op.applies(name, args, kwargs)) and (
            found := op.on_shards[name](*args, **kwargs)
        ):
            return found
    return None


def _standing_for(name: str) -> Callable[..., Any]:
    def run(*args: Any, **kwargs: Any) -> Any:
        operation = describe(name, args, kwargs)
        if operation:
            result = operation.run()
            return None if name == "setitem" else result
        # Once its input is gathered a slice is DTensor's own, and so is a real integer index.
        return getattr(operator if name in registry.SUBSCRIPTS else torch, name)(*args, **kwargs)

    run.__name__ = run.__qualname__ = f"sharded_{name}"
    return run


# What stands in a graph for each call. Each redistributes for itself whatever no pass has.
SHARDED = {name: _standing_for(name) for op in registry.OPS for name in op.on_shards}


_MODULES = (
    *("torch", "_operator", "torch.functional", "torch.nn.functional", "torch._tensor"),
    *("torch._C._nn", "torch._C._linalg", "torch._C._special", __name__),
)
# These methods reach the tensor itself, and not only its values.
_NOT_OPS = ("requires_grad_", "retain_grad", "register_hook", "backward", "tolist", "item")


def is_op(node: fx.Node) -> bool:
    """Whether a node of Dynamo's graph does to plain tensors what it does to DTensors."""
    if node.op == "call_method":
        return hasattr(Tensor, str(node.target)) and node.target not in _NOT_OPS
    if node.target is getattr:
        return node.args[1] in ("T", "mT")
    own = is_aten(node.target) or bool(replaced_builtin(node.target))
    return node.op == "call_function" and (own or node.target.__module__ in _MODULES)


def on_replicas(function: Callable[..., Any], name: str) -> Any:
    """`function`, run on the whole of each DTensor. Its results are replicated.

    After a call on fake tensors, its attribute `aliases` says whether one is a view of an input.
    """

    def run(*args: Any, **kwargs: Any) -> Any:
        like = next(filter(is_dtensor, tree_leaves((args, kwargs))), None)
        if like is None:
            return function(*args, **kwargs)
        args, kwargs = tree_map_only(type(like), plain, (args, kwargs))
        result = function(*args, **kwargs)
        given, found = (
            {storage_of(t) for t in tree_leaves(part) if is_fake(t)}
            for part in ((args, kwargs), result)
        )
        vars(run)["aliases"] = not given.isdisjoint(found)
        return replicated_result(like, result)

    vars(run)["aliases"] = False
    run.__name__ = run.__qualname__ = f"sharded_{name}"
    return run
