"""Which loops one compile tries to flatten: those at which a trace as written has stopped."""

import ast
import copy
import functools
import types
from collections.abc import Collection
from typing import Any

from torch import fx

from nzpass import passes
from nzpass._torch import bytecode, dynamo, failures, frames
from nzpass._torch.nodes import is_ours, is_programs, location
from nzpass.capture import blockers, limits
from nzpass.capture.branches.rewriting import is_at
from nzpass.capture.loops import comprehensions, flattening, rounds
from nzpass.capture.loops.analysis import Loop, Obstacle, loops_of, may_select
from nzpass.capture.loops.outlining import spans
from nzpass.capture.loops.watching import BodyWatcher
from nzpass.capture.restrictions import Restrictions, Retry
from nzpass.capture.syntax.source import (
    Source,
    Unavailable,
    as_definition,
    functions_of,
    source_of,
    statements,
)
from nzpass.crashes import Signal
from nzpass.passes.context import Context
from nzpass.passes.flattening import Unflattened
from nzpass.report import Location
from nzpass.runtime.flattened import given_up

Refusal = tuple[Location, str]  # the line that prevents it, and the reason
_refused: dict[Location, Refusal] = {}  # so that the frames of its callers do not try it again


def forget_refusals() -> None:
    _refused.clear()
    given_up.clear()


@functools.lru_cache(maxsize=256)
def _analysed(function: Any) -> list[tuple[ast.For, Loop | Obstacle]]:
    """The loops of a function in a file, the inner ones first."""
    comprehensions.as_loops(own := as_definition(copy.deepcopy(function)))
    found: list[tuple[ast.For, Loop | Obstacle]] = []
    for node in reversed(loops_of(own)):
        try:
            found.append((node, Loop(own, node)))
        except Obstacle as obstacle:
            found.append((node, obstacle.with_traceback(None)))
    return found


def _around(where: Location) -> list[tuple[ast.For, Loop | Obstacle]]:
    functions = [each for each, _ in functions_of(where.file) if spans(each, where.line)]
    return [
        (node, loop)
        for function in reversed(functions)
        for node, loop in _analysed(function)
        if getattr(loop, "span", [node])[0].lineno <= where.line <= (node.end_lineno or 0)
    ]


def _filters(node: ast.AST, line: int) -> bool:
    return isinstance(node, ast.comprehension) and any(spans(test, line) for test in node.ifs)


def loops_in(function: ast.FunctionDef, lines: set[int]) -> list[ast.For]:
    """The loops that start on some lines, which may have been comprehensions."""
    comprehensions.as_loops(function, lines)
    return list({n.lineno: n for n in loops_of(function) if n.lineno in lines}.values())


class Candidates:
    """A loop is known by its first line. Unless it `remembers`, other compiles do not count."""

    def __init__(self, enabled: bool, remembers: bool = False, inlines_all: bool = False) -> None:
        self.inlines_all = inlines_all  # whether Dynamo inlines even the outermost function
        self.enabled, self.refused = enabled, _refused if remembers else {}
        self.wanted: list[Location] = []
        self.branches = set[Location]()  # the `if`s on the data in their bodies
        self.top: types.CodeType | None = None  # whose caller fills the lists that it leaves
        self.outermost: types.CodeType | None = None  # that, or a function that can become it
        self.lists: Collection[str] = ()  # its variables that hold Python's own sequences
        self.met: dict[Location, None] = {}  # the refused loops that stopped a trace

    def refuse(self, loop: Location | None, where: Location | None, reason: str) -> None:
        """Refuses a loop, or else all that are wanted."""
        for each in [loop] if loop in self.wanted else list(self.wanted):
            self.wanted.remove(each)  # type: ignore[arg-type]
            self.refused[each], self.met[each] = (where or each, reason), None  # type: ignore[index, assignment]

    def at(self, where: Location) -> tuple[Location, Loop] | None:
        """The innermost loop around a line that may yet be flattened, or that is wanted."""
        for node, loop in _around(where) if self.enabled else ():
            if isinstance(loop, Obstacle):
                self.refused[Location(where.file, node.lineno)] = (
                    Location(where.file, loop.line),
                    loop.reason,
                )
            if (start := Location(where.file, node.lineno)) not in self.refused:
                return start, loop  # type: ignore[return-value]
            self.met[start] = None
        return None

    def has_next(self) -> bool:
        """Whether there would be a new loop to try, if the trace stopped here."""
        return bool(self._next(dynamo.current_stack()))

    def want(self, found: frames.Break, on_data: bool = True) -> int | None:
        """Chooses a new loop for a trace that has stopped, and gives its depth in the stack."""
        selects = on_data or any(
            may_select(node) for w in found.stack if is_programs(w.file) for node, _ in _around(w)
        )
        if not (self.enabled and selects and (chosen := self._next(found.stack))):
            return None
        self.wanted.append(chosen[1])
        self.add_branch(found)
        return chosen[0]

    def counts_in(self, file: str) -> set[str]:
        """The variables that the wanted loops of a file go through, or count up to."""
        loops = (self.at(start) for start in self.wanted if start.file == file)
        return {name for found in loops if found for name in found[1].iterables}

    def _next(self, stack: list[Location]) -> tuple[int, Location] | None:
        found = [(is_programs(w.file) and self.at(w)) or None for w in stack if not is_ours(w.file)]
        for start, loop in filter(None, reversed(found)):
            if start in self.wanted:
                return None
            depth = found.index((start, loop))  # a comprehension may have a frame of its own
            if not depth and not loop.iterables.isdisjoint(self.lists):
                self.refused[start], self.met[start] = (start, rounds.NO_TENSOR), None
                continue
            if (
                not loop.unfinished
                if depth or self.inlines_all
                else self._suits(self.outermost, start)
            ):
                return depth, start
        return None

    @staticmethod
    def _suits(code: types.CodeType | None, start: Location) -> bool:
        try:
            function = source_of(code).function if code and bytecode.resumed(code) is code else None
        except Unavailable:
            return False
        found = (
            [Loop(function, node, True) for node in loops_in(function, {start.line})]
            if function
            else []
        )
        return any(loop.ends_its_function or not loop.unfinished for loop in found)

    def add_branch(self, found: frames.Break) -> bool:
        """Says whether a trace has stopped at an `if` on the data that is not rewritten yet."""
        where = found.stack[-1]
        nodes = (node for function, _ in functions_of(where.file) for node in ast.walk(function))
        is_new = where not in self.branches and blockers.is_branch(found)
        if is_new and any(
            is_at(node, [where.line]) or _filters(node, where.line) for node in nodes
        ):
            self.branches.add(where)
            return True
        return False

    def refuse_around(self, found: frames.Break) -> None:
        """Refuses the wanted loops in whose statements the graph breaks."""
        blocker = blockers.blocker(found)
        for start in self._wanted_in(found.stack):
            if any(where.file == start.file and where.line >= start.line for where in found.stack):
                self.refuse(start, Location(blocker.file, blocker.line), blocker.reason)

    def _wanted_in(self, stack: list[Location]) -> list[Location]:
        starts = (
            Location(where.file, node.lineno) for where in stack for node, _ in _around(where)
        )
        return [start for start in dict.fromkeys(starts) if start in self.wanted]

    def want_for(self, error: BaseException) -> bool:
        """Says whether there is a new loop to try, for a trace that may not break."""
        stops = (each for cause in failures.causes(error) for each in frames.break_of(cause))
        return any(self.want(each) is not None for each in stops)

    def recovers(self, error: BaseException, watcher: BodyWatcher) -> bool:
        """Says whether a trace has failed in a wanted loop, and will now get further."""
        *_, cause = causes = list(failures.causes(error))
        stops = [each for cause in causes for each in frames.break_of(cause)]
        stops.sort(key=lambda each: -len(each.stack))
        beside = any(w.file == rounds.__file__ for each in stops for w in each.stack)
        is_ours = watcher.is_inside or (beside and limits.ROUNDS not in str(error))
        if not (is_ours and self.wanted) or any(isinstance(each, Signal) for each in causes):
            return False
        if not any(map(self.add_branch, stops)):
            blocker = stops and blockers.blocker(stops[0])
            reason = dynamo.refusal_in(str(cause)) or (blocker.reason if blocker else str(cause))
            where = Location(blocker.file, blocker.line) if blocker else None
            near = self._wanted_in(stops[0].stack) if stops else []
            near += (
                [Location(watcher.body.file, watcher.body.line)]
                if watcher.is_inside and watcher.body
                else []
            )
            self.refuse(
                near[-1] if near else None,
                where,
                reason.strip().partition("\n")[0].removesuffix("."),
            )
        return True

    def run_pass(self, module: fx.GraphModule, context: Context) -> None:
        """Flattens the loops in a graph, or else raises to have it traced again."""
        try:
            passes.flatten_loops(module, context)
        except Unflattened as refusal:
            self.refuse(refusal.loop, location(refusal.cause.node), refusal.cause.reason)
            raise Retry(Restrictions()) from None

    def kept_whole(self, source: Source) -> list[list[ast.stmt]]:
        """For each loop that outlining should leave in a part of its own, its statements."""
        function, file, found = source.function, source.code.co_filename, list[list[ast.stmt]]()
        starts = {
            n.lineno
            for n in ast.walk(function)
            if isinstance(n, (ast.For, ast.ListComp, ast.GeneratorExp))
        }
        met, lines = (
            dict(self.met),
            {n for n in starts if (self.at(Location(file, n)) or [None])[0] == Location(file, n)},
        )
        self.met = met
        nodes = loops_in(function, lines)
        work = [each for each in function.body if not isinstance(each, (ast.Nonlocal, ast.Global))]
        for node in (n for n in nodes if not any(m is not n and spans(n, m.lineno) for m in nodes)):
            if (loop := Loop(function, node, True)).span != work:
                found.append(loop.separated())
        return found

    def lines_in(self, code: types.CodeType, own: set[int]) -> tuple[set[int], set[int]]:
        """Which of a function's `own` lines start a wanted loop, and which have an `if` of one."""
        every = self.wanted, self.branches if self.wanted else ()
        loops, branches = (
            {p.line for p in each if p.file == code.co_filename} & own for each in every
        )
        return set() if code.co_name in ("<listcomp>", "<genexpr>") else loops, branches

    def flatten(self, source: Source, lines: set[int]) -> None:
        """Rewrites the loops on some lines."""
        file = source.code.co_filename
        for function in [n for n in ast.walk(source.function) if isinstance(n, ast.FunctionDef)]:
            is_top = function is source.function and source.code is self.top
            for node in loops_in(function, lines):
                loop, whole = Loop(function, node, True), self.at(Location(file, node.lineno))
                if not loop.unfinished or (is_top and loop.ends_its_function):
                    flattening.flatten(loop, file, not whole or bool(whole[1].unfinished))
        source.function.body[:0] = statements(flattening.IMPORT, source.function)
