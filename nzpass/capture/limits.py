"""What bounds the time that one frame takes to compile."""

import math
import threading
import time
from collections import Counter
from collections.abc import Hashable
from typing import Any

import sympy
from torch import SymInt, fx

from nzpass._torch import bytecode, dynamo
from nzpass._torch.effects import is_higher_order
from nzpass._torch.fakes import tree_leaves
from nzpass._torch.symbols import expression, symbols_of
from nzpass.capture.loops.flattening import ROUNDS as ROUNDS_MODULE
from nzpass.capture.syntax.source import Unavailable, source_of

ROUNDS = "this loop has too many rounds to unroll"
ELEMENTS = "this list is too long to keep in a graph"
_OF_A_SITE, _OF_ANY_CALL = 4, 16  # the rounds that are unrolled
_WITHOUT_SOURCE = 8  # times as many, if the loop's body could not be compiled by itself
# The terms of a size's formula, past which sympy takes minutes over the code that follows.
_TERMS, _TERMS_WITH_FLOATS = 96, 8

_SECONDS, _SECONDS_A_CALL, _LONGEST_CALL = 60.0, 0.1, 10.0

_rounds = bytecode.CodeMap()  # how often each frame's sites ran, when it was last compiled
# Whether a function has had no graph of its own, and broke in a callee, as a decorator does. It is
# not compiled twice: each trace would go through all of that callee, and leave many guards.
forwarders = bytecode.CodeMap()


def forget_frames() -> None:
    _rounds.clear()
    forwarders.clear()


class Unrolling:
    """Counts how often each call has been traced. If `varies`, no loop with a site is unrolled."""

    def __init__(self, varies: bool) -> None:
        self.varies = varies
        self._graph: fx.Graph | None = None
        self._calls, self._sites = Counter[Hashable](), set[Hashable]()

    def _count(self, call: dynamo.Call) -> Hashable:
        if self._graph is not (graph := dynamo.root_graph()):
            self._graph, self._calls, self._sites = graph, Counter(), set()
        # Dynamo traces some instructions as several calls.
        self._calls[place := (dynamo.position(), call.node.target)] += 1
        return place

    def is_long(self, call: dynamo.Call) -> bool:
        """Whether a site's loop has just got too long to unroll, unless there is no other way."""
        place = self._count(call)
        return self._calls[place] == _OF_A_SITE + 1

    def note(self, call: dynamo.Call, on_data: bool) -> None:
        """Breaks the graph at a call that is one too many. A site or a read is `on_data`."""
        place = self._count(call)
        self._sites.update([place] * on_data)
        most = (1 if self.varies else _OF_A_SITE) if on_data else _OF_ANY_CALL
        if self._calls[place] <= most:
            return
        if not (looping := dynamo.looping_codes()):
            if on_data and self._calls[place] > _OF_ANY_CALL:
                dynamo.break_graph(ELEMENTS)
        elif _has_source(looping[0]) or self._calls[place] > _OF_A_SITE * _WITHOUT_SOURCE:
            dynamo.break_graph(ROUNDS)

    def has_changed(self) -> bool:
        """Whether this frame has been compiled before, for other numbers of rounds."""
        code, now = dynamo.current_codes()[-1], {p: self._calls[p] for p in self._sites}
        before, _rounds[code] = _rounds.get(code, {}), now
        return not self.varies and any(before.get(place, n) != n > 1 for place, n in now.items())


def _has_source(looping: Any) -> bool:
    """Whether a loop's function has source. Before Python 3.12, a comprehension is a function."""
    codes = dynamo.current_codes()
    outwards = codes[codes.index(looping) :]
    code = next((c for c in outwards if not c.co_name.endswith(("comp>", "expr>"))), looping)
    try:
        rewritten = any(
            name.endswith(ROUNDS_MODULE) for name in (*code.co_varnames, *code.co_cellvars)
        )
        return rewritten or (bytecode.resumed(code) is code and bool(source_of(code)))
    except Unavailable:
        return False


def require_short_sizes(call: dynamo.Call, result: Any) -> None:
    """After a graph break, each size is a plain symbol again."""
    leaves = tree_leaves(result)
    sizes = (n for leaf in leaves for n in getattr(leaf, "shape", ()) if isinstance(n, SymInt))
    for size in sizes:
        terms = list(sympy.preorder_traversal(expression(size)))
        rounded = not symbols_of(size) and any(term.is_integer is not True for term in terms)
        if len(terms) > (_TERMS_WITH_FLOATS if rounded else _TERMS):
            dynamo.break_graph(
                f"{call.name} gives a size whose formula is too long to reason about"
            )


class OutOfTime(BaseException):
    """Ends a compile. It is no Exception, since torch and sympy catch those and go on."""


class Budget:
    """The processor time that this thread may spend on a frame. The default grows with it."""

    def __init__(self, seconds: float | None) -> None:
        self._start, self._thread = time.thread_time(), threading.get_ident()
        self.seconds = _SECONDS if seconds is None else seconds
        self._grows, self._call_ends = seconds is None, math.inf

    def start_call(self, call: dynamo.Call) -> None:
        if self._grows:
            self.seconds = max(
                self.seconds, _SECONDS + _SECONDS_A_CALL * len(call.node.graph.nodes)
            )
            if not is_higher_order(call.node.target):
                self._call_ends = time.thread_time() + _LONGEST_CALL

    def end_call(self) -> None:
        self._call_ends = math.inf

    def lift(self) -> None:
        self.seconds, self._grows, self._call_ends = math.inf, False, math.inf

    def check(self) -> None:
        if threading.get_ident() != self._thread:
            return
        if (now := time.thread_time()) > min(self._start + self.seconds, self._call_ends):
            whole = now > self._start + self.seconds
            what = (
                f"it took more than {self.seconds:.3g}"
                if whole
                else f"one of its calls took more than {_LONGEST_CALL:.0f}"
            )
            self.lift()
            raise OutOfTime(f"{what} seconds to compile")
