"""An operation on DTensors: what it needs of its inputs' layouts, and what each rank does."""

import contextlib
import functools
from collections.abc import Callable, Collection
from dataclasses import dataclass
from typing import Any

import torch
from torch import Tensor

from nzpass._torch.dtensors import is_dtensor, is_regular, require_support
from nzpass._torch.fakes import tree_map_only
from nzpass.distributed import moves, shards
from nzpass.distributed.shards import layout_of
from nzpass.errors import LayoutError
from nzpass.layout import Layout, rules


@dataclass
class Operation:
    """One call on DTensors.

    `rule` takes the operands' layouts, and `local` the operands in layouts that it accepts. For a
    selection of the operand "input" by the operand "mask", `masked` has the dimensions selected.
    For a write of the third operand through the second, `assigned` has the dimensions written.
    `merged` takes Ranks and the call's arguments, with shards for tensors, and gives its result.
    """

    name: str
    operands: dict[str, Any]
    rule: Callable[..., Any]
    local: Callable[..., Any]
    tested: Collection[str] = ()  # the operands of which only the zeros matter
    masked: range | None = None
    assigned: range | None = None
    merged: Callable[..., Any] | None = None
    counts: bool = False  # whether it gives a row for each element of "input" that is not zero
    view: bool = False  # whether it gives a view of "input"

    def __post_init__(self) -> None:
        self.layouts = {role: _layout(self.name, role, t) for role, t in self.operands.items()}
        self.regular = all(map(is_regular, self.operands.values()))
        (first_role, first), *others = self.operands.items()
        for role, tensor in others:
            if tensor.device_mesh != first.device_mesh:
                raise LayoutError(
                    f"{self.name} needs its inputs on one mesh, but its {first_role} and {role} "
                    "are on different meshes.",
                    fix=f"Compute the {role} from the {first_role}, or put it on the same mesh.",
                )

    @functools.cached_property
    def needed(self) -> dict[str, Layout]:
        """Layouts that the rule accepts, with as much of each operand's sharding as it allows."""
        needed = {role: layout.replicated() for role, layout in self.layouts.items()}
        for role, layout in self.layouts.items() if self.regular else ():
            sharded = [d for d, axes in enumerate(layout.dims) if axes]
            gathered = set(sharded)
            for kept in (sharded, *([d] for d in sharded)):
                candidate = needed | {role: layout.replicated(gathered.difference(kept))}
                with contextlib.suppress(LayoutError):
                    self.rule(*candidate.values())
                    needed, gathered = candidate, gathered.difference(kept)
        return needed

    def run(self) -> Any:
        pairs = zip(self.operands.values(), self.needed.values(), strict=True)
        return self.local(*(moves.redistribute(tensor, layout.dims) for tensor, layout in pairs))


def _layout(op: str, name: str, tensor: Any) -> Layout:
    if not is_dtensor(tensor):
        raise LayoutError(
            f"{op} needs the layout of its {name}, which is a plain tensor beside a DTensor.",
            fix=f"Make the {name} a DTensor on the same mesh, as distribute_tensor does.",
        )
    require_support(tensor)
    return layout_of(tensor)


def replicated_result(like: Any, result: Any, written: Any = None) -> Any:
    """A local result as DTensors on the mesh of `like`; or `written`, once it is copied there."""

    def wrap(local: Tensor) -> Any:
        return shards.wrap(local, like, layout_of(like).with_dims([()] * local.dim()), ())

    result = tree_map_only(Tensor, wrap, result)
    if written is not None:
        moves.write_back(written, result)
    return result if written is None else written


def on_every_rank(
    name: str,
    rule: Callable[..., Any],
    run: Callable[..., Any],
    operands: dict[str, Any],
    written: Any = None,
    **traits: Any,
) -> Operation:
    """An operation whose rule wants replicated operands. `run` takes them as plain tensors."""

    def local(*inputs: Any) -> Any:
        return replicated_result(inputs[0], run(*(each.to_local() for each in inputs)), written)

    return Operation(name, operands, rule, local, **traits)


def replicated(name: str, *roles: str, **traits: Any) -> Callable[..., Operation]:
    """Describes `torch.<name>` by the layout rule of that name. `roles` name its arguments."""
    function = name.rstrip("_")

    def describe(*args: Any, **kwargs: Any) -> Operation:
        given = dict.fromkeys(roles) | dict(zip(roles, args, strict=False)) | kwargs
        operands = {role: each for role, each in given.items() if isinstance(each, Tensor)}

        def run(*plain: Tensor) -> Any:
            local = dict(zip(map(id, operands.values()), plain, strict=True))
            a, k = tree_map_only(Tensor, lambda tensor: local[id(tensor)], (args, kwargs))
            return getattr(torch, function)(*a, **k)

        written = args[0] if name != function else None
        return on_every_rank(function, getattr(rules, function), run, operands, written, **traits)

    return describe
