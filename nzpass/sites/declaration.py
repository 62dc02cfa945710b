"""What a file in this folder declares of its op, and what it is given to do so."""

import contextlib
from collections.abc import Callable, Mapping, Sequence
from typing import Any, ClassVar, NamedTuple, NoReturn, Protocol

import torch
from torch import Tensor, fx

from nzpass._torch.dynamo import Call
from nzpass._torch.nodes import OpOverload
from nzpass.distributed.description import Operation
from nzpass.graph.builder import Builder
from nzpass.graph.limits import tensor_obstacle
from nzpass.graph.sizes import Size, broadcast_shape
from nzpass.report import Action

OPS: list["Op"] = []


class Arguments(dict[str, Any]):
    """The fake arguments of a call of an ATen op, by their names in its schema."""

    node: fx.Node  # of an op that is not in `Op.kept_whole`

    def tensors(self) -> list[Tensor]:
        return [argument for argument in self.values() if isinstance(argument, Tensor)]


class Spelling(Builder):
    """Inserts the nodes that take the place of a site, which is its `origin`."""

    orders = False  # whether the primitives of `ops.orders` may be used
    counts: Sequence[Size] = ()  # those that earlier sites found for the mask that `selects` gave


class Spelled(NamedTuple):
    first: fx.Node  # the primitive that the site is filed under: its scan, if it has one
    result: fx.Node | Sequence[fx.Node]
    how: str
    action: Action = "lowered"


class Tracing(Protocol):
    """Dynamo's trace, as an op sees it."""

    whole: bool  # whether the user forbids every fallback
    fullgraph: bool
    sync_free: bool

    def site(self, *sized_by: Tensor) -> contextlib.AbstractContextManager[None]:
        """Surrounds the tracing of a site, whose size depends on the data of these tensors."""

    def leave_to_eager(self, reason: str, hint: str = "") -> NoReturn:
        """Breaks the graph at the site."""

    def speculate(self, condition: Any) -> None:
        """Has the graph assert what eager does not require. A call that fails it runs in eager."""

    def require_no_gradient(self) -> None:
        """Leaves the site to eager if it needs a derivative, for which torch has no formula."""

    def counted(self, result: Any, mask: Tensor, length: Any) -> Any:
        """Returns `result`, whose new size is the count of `mask`, broadcast to `length`."""


class Op:
    """An operation that users write. Each subclass is in the registry, under its file's name.

    Its docstring is its row in the table of docs/operations.md.
    """

    name: str

    # In Python: the functions of torch and the methods, with "getitem" for a subscript.
    spellings: Sequence[str] = ()
    sized = True  # whether the size of its result depends on the data
    checks_data = False  # whether it may raise for the data, with a message that quotes the line
    writes = False  # whether it takes a target, a subscript, and values that broadcast
    is_view = False  # whether its result shares its input's memory
    substitutes: Sequence[Callable[..., Any]] = ()  # what `trace` may put in the graph for it
    # For each spelling, what says how a call of it runs on DTensors.
    on_shards: ClassVar[Mapping[str, Callable[..., Operation | None]]] = {}

    # In ATen: its overloads, and those of them that Inductor must not decompose.
    overloads: Sequence[OpOverload] = ()
    kept_whole: Sequence[OpOverload] = ()
    foreign: Sequence[str] = ()  # the full names of overloads of a library that may be missing
    # A companion is a site only beside another, and where it has a kernel: see spell_companions.
    is_companion = False

    def __init_subclass__(cls) -> None:
        cls.name = cls.__module__.rpartition(".")[2]
        assert not any({*op.spellings} & {*cls.spellings} for op in OPS), "a spelling has one op"
        OPS.append(cls())

    def applies(self, spelling: str, args: Sequence[Any], kwargs: Mapping[str, Any]) -> bool:
        """Whether a Python call of one of its spellings is a site."""
        return True

    def trace(self, tracing: Tracing, call: Call) -> Any:
        """The fake result of such a call."""
        with tracing.site(*call.tensors * self.sized):
            return call.run()

    def is_site(self, given: Arguments) -> bool:
        """Whether a call of one of its overloads is a site."""
        return True

    def obstacle(self, given: Arguments) -> str | None:
        """Why a site falls back. Where eager refuses the arguments, ATen is left to raise."""
        return tensor_obstacle(given.tensors())

    def selects(self, node: fx.Node) -> tuple[fx.Node, Size | None] | None:
        """The mask that a site counts, and the size that stands for the count, if it has one."""
        return None

    def spell(self, build: Spelling) -> Spelled | str:
        """Writes a site with the primitives, or else adds nothing and says why it cannot."""
        return "nzpass has no kernel for this operation"


def real_obstacle(given: Arguments) -> str | None:
    """The obstacle of an op that has kernels for real numbers alone."""
    numbers = any(isinstance(argument, complex) for argument in given.values())
    if numbers or any(tensor.is_complex() for tensor in given.tensors()):
        return "there is no kernel for complex numbers"
    return tensor_obstacle(given.tensors())


def masked_obstacle(given: Arguments) -> str | None:
    """The obstacle of an op whose argument `mask` broadcasts with its first."""
    if given["mask"].dtype != torch.bool:
        return f"its mask is {given['mask'].dtype}, not bool"
    if broadcast_shape(given.tensors()[0].shape, given["mask"].shape) is None:
        return "its mask does not provably broadcast with its source"
    return tensor_obstacle(given.tensors())
