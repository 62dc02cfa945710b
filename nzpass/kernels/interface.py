"""What a back end provides. A folder beside this file that defines `BACK_END` is one."""

from collections.abc import Callable, Mapping
from dataclasses import dataclass
from typing import Any, NamedTuple, Protocol

import torch

from nzpass.report import Location


class Lowering(Protocol):
    """A module with a table from primitive to a function that builds it in Inductor's IR.

    Every table has the primitives of the portable one, whose functions show the signatures. Their
    callers in `nzpass.lowering` have dealt with tensors that are known to be empty. The function of
    any other primitive takes that op's arguments, and a pass emits it only if the table has it.
    """

    TABLE: Mapping[Any, Callable[..., Any]]


class Costs(NamedTuple):
    """The nanoseconds from which the pass remove_counts estimates a program's time."""

    byte: float  # to read or write one
    cheap: float  # for one element: arithmetic or a comparison
    costly: float  # exp, log and their kin
    indirect: float  # an element that is read or written by itself
    multiply_add: float  # in a matrix product
    select: float  # one of Inductor's masked elements
    gather: float  # to find and fetch one selected row
    pack: float  # for one element of a vector compress
    call: float  # a kernel's call and its allocation
    scan: float  # the calls of a scan
    read: float  # the read of a count, with any wait for the device
    graph: float  # the call of a compiled function


class Tuning(Protocol):
    """The measured numbers that the passes read. None turns a rewrite off."""

    COSTS: Costs
    LONG_ROW_BYTES: int | None  # from which fuse_long_rows leaves rows to Inductor
    PACKED_MASKS_FROM: int | None  # the length from which fuse_predicates writes a mask itself
    SINGLE_PASS_FROM: int | None  # the length from which fuse_single_pass fuses a scan


@dataclass(frozen=True)
class BackEnd:
    """`require` raises, with the user's line, unless the kernels can run on a device.

    With `lookups`, its scans also gather from a vector of bools.
    If it is `asynchronous`, counts that are ready together are read together.
    """

    lowering: Lowering
    tuning: Tuning
    is_default: Callable[[torch.device], bool] = lambda device: False
    require: Callable[[torch.device, Location], None] = lambda device, where: None
    lookups: bool = False
    asynchronous: bool = False
    # Whether its single pass suits a scan's fake operands, and the number of the one that it packs.
    packs: Callable[[list[torch.Tensor], int], bool] = lambda operands, source: True

    def lowers(self, primitive: Any) -> bool:
        return primitive in self.lowering.TABLE
