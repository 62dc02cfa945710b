"""What a back end provides. A folder beside this file that defines `BACK_END` is one."""

from collections.abc import Callable, Sequence
from dataclasses import dataclass
from typing import NamedTuple, Protocol

import torch
from sympy import Expr

from nzpass._torch.ir import Value
from nzpass.kernels.operands import Shape
from nzpass.ops.predicate import Predicate
from nzpass.report import Location

Values = Sequence[Value]


class Lowering(Protocol):
    """The primitives in Inductor's IR. Each gives what the op of its name in `nzpass.ops` does.

    A `padded` move, and coordinates with a `fill`, are the static forms. Callers have dealt with
    tensors that are known to be empty.
    """

    def scan(self, tensors: Values, predicate: Predicate, shape: Shape) -> Value: ...
    def unpack(self, selection: Value, shape: Shape) -> Value: ...
    def coordinates(
        self, selection: Value, shape: Shape, count: Expr, fill: Expr | None
    ) -> Value: ...
    def compress(
        self, selection: Value, source: Value, dim: int, ndim: int, count: Expr, padded: bool
    ) -> Value: ...
    def expand(
        self,
        selection: Value,
        values: Value,
        base: Value,
        dim: int,
        ndim: int,
        padded: bool,
        in_place: bool,
    ) -> Value: ...
    def sort(self, values: Value, positions: bool) -> Value: ...
    def tally(self, counts: Value) -> Value: ...
    def repeat(
        self, summary: Value, counts: Value, source: Value | None, dim: int, total: Expr
    ) -> Value: ...
    def histogram(self, inputs: Values, dtype: torch.dtype, size: Expr) -> Value: ...
    def check(
        self, numbers: Value, place: Expr, least: Expr, most: Expr, parts: Sequence[str]
    ) -> None: ...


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
    SINGLE_PASS_FROM: int | None  # the length from which fuse_single_pass emits Triton's _select


@dataclass(frozen=True)
class BackEnd:
    """`require` raises, with the user's line, unless the kernels can run on a device.

    With `formulas`, its scans take lookups and it lowers the primitives that take a formula.
    With `orders`, it lowers the primitives of `ops.orders`.
    If it is `asynchronous`, counts that are ready together are read together.
    """

    lowering: Lowering
    tuning: Tuning
    is_default: Callable[[torch.device], bool] = lambda device: False
    require: Callable[[torch.device, Location], None] = lambda device, where: None
    formulas: bool = False
    asynchronous: bool = False
    orders: bool = False
