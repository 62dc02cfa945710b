"""How much of a frame an attempt to compile it leaves to eager."""

from collections.abc import Callable, Mapping
from dataclasses import dataclass, field, replace
from typing import Any

from nzpass.crashes import Signal


@dataclass(frozen=True)
class Restrictions:
    """Calls are known by their stack traces, which stay the same from one attempt to the next."""

    # The calls that run in eager inside the graph, each with the reason.
    opaque: Mapping[str, str] = field(default_factory=dict)
    # Those that may not, since they give a view and the program writes to it or keeps it.
    views: frozenset[str] = frozenset()
    # The calls at which the graph breaks, each with the reason.
    breaks: Mapping[str, str] = field(default_factory=dict)
    # The calls of `max` and `min` whose result has to keep its type.
    typed: frozenset[str] = frozenset()
    # Whether its loops have had different numbers of rounds, and so are not unrolled.
    varying_rounds: bool = False
    # Whether the graph breaks where Dynamo would take a shortcut.
    no_shortcuts: bool = False
    # Functions of torch that branch on a count in Python, and so must not be inlined.
    whole: frozenset[Callable[..., Any]] = frozenset()
    # Given a reason here, no selection moves upstream.
    unmoved: str = ""
    # Whether each call on DTensors that has a count runs on the whole of them, as plain tensors.
    replicating: bool = False
    # Given a reason here, the graph ends at the first use of a selection.
    breaking: str = ""
    # Given a reason here, every site is left to eager, as under stock torch.compile.
    refusing: str = ""
    # Given a reason here, Dynamo's graph runs in eager.
    uncompiled: str = ""
    # Given a reason here, Python runs the frame.
    abandoned: str = ""

    def but(self, **changes: Any) -> "Restrictions":
        return replace(self, **changes)


class Retry(Signal):
    """The trace has assumed something that it cannot take back, and has to start again."""

    def __init__(self, restrictions: Restrictions) -> None:
        self.restrictions = restrictions
