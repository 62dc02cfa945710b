"""An operation on DTensors: what it needs of its inputs' layouts, and what each rank does."""

from __future__ import annotations

from collections.abc import Callable
from dataclasses import dataclass
from typing import Any

from torch import Tensor

from nzpass._torch.dtensors import is_dtensor, require_support
from nzpass._torch.graphs import tree_map_only
from nzpass.distributed import shards
from nzpass.distributed.shards import layout_of
from nzpass.errors import LayoutError
from nzpass.layout import Layout


@dataclass
class Operand:
    tensor: Any
    needed: Layout  # the nearest layout that the operation's rule accepts
    only_tested: bool = False  # whether all that matters is which elements are zero


@dataclass
class Operation:
    """One call on DTensors.

    `rule` takes the operands' layouts, and `local` the operands in the needed layouts. For a
    selection of the operand "input" by the operand "mask", `masked` has the dimensions selected.
    """

    name: str
    operands: dict[str, Operand]
    rule: Callable[..., Any]
    local: Callable[..., Any]
    masked: range | None = None
    static: bool = True  # whether it depends on the shards' extents

    def __post_init__(self) -> None:
        tensors = {name: operand.tensor for name, operand in self.operands.items()}
        (first_name, first), *others = tensors.items()
        for name, tensor in others:
            if tensor.device_mesh != first.device_mesh:
                raise LayoutError(
                    f"{self.name} needs its inputs on one mesh, but its {first_name} and {name} "
                    "are on different meshes.",
                    fix=f"Compute the {name} from the {first_name}, or put it on the same mesh.",
                )

    def check(self) -> Any:
        """The result's layout, if the rule accepts the operands as they are."""
        return self.rule(*(layout_of(operand.tensor) for operand in self.operands.values()))

    def run(self) -> Any:
        ready = (shards.redistribute(o.tensor, o.needed.dims) for o in self.operands.values())
        return self.local(*ready)


def checked_layout(op: str, name: str, tensor: Any) -> Layout:
    if not is_dtensor(tensor):
        raise LayoutError(
            f"{op} needs the layout of its {name}, which is a plain tensor beside a DTensor.",
            fix=f"Make the {name} a DTensor on the same mesh, as distribute_tensor does.",
        )
    require_support(tensor)
    return layout_of(tensor)


def whole_operand(op: str, name: str, tensor: Any, only_tested: bool = False) -> Operand:
    return Operand(tensor, checked_layout(op, name, tensor).replicated(), only_tested)


def replicated_result(like: Any, result: Any) -> Any:
    def wrap(local: Tensor) -> Any:
        return shards.wrap(local, like, layout_of(like).with_dims([()] * local.dim()), ())

    return tree_map_only(Tensor, wrap, result)
