"""The branches and the loops that one compile has rewritten."""

import ast
import itertools
import re
import types

import torch
from torch import fx

from nzpass._torch import failures, frames
from nzpass._torch.bytecode import CodeMap, codes_in, positional
from nzpass._torch.nodes import all_nodes
from nzpass._torch.symbols import bound_symbols, symbols_of
from nzpass.capture import blockers
from nzpass.capture.branches import cond
from nzpass.capture.branches.rewriting import is_at, with_choices
from nzpass.capture.loops.candidates import Candidates
from nzpass.capture.restrictions import Restrictions, Retry
from nzpass.capture.syntax.source import Unavailable, functions_of, source_of
from nzpass.errors import Error, UnsupportedError
from nzpass.report import Location


class Rewrites:
    """The branches of one program that have been found to depend on the data."""

    def __init__(self, loops: Candidates) -> None:
        self.loops, self._lines = loops, dict[str, set[int]]()
        self._codes, self._remedies = CodeMap(), tuple[str, ...]()
        self._generated = set[types.CodeType]()  # by equality, as Dynamo caches their constants

    def __call__(self, code: types.CodeType) -> types.CodeType:
        """What to trace for a function. One that is defined inside another is part of that."""
        if (
            (self._lines or self.loops.wanted)
            and code not in self._codes
            and code not in self._generated
        ):
            own = {line for part in codes_in(code) for *_, line in part.co_lines() if line}
            lines = self._lines.get(code.co_filename, set()) & own, *self.loops.lines_in(code, own)
            self._codes[code] = self._rewritten(code, *lines) if any(lines) else None
        return self._codes.get(code) or code

    def forget_codes(self) -> None:
        self._codes = CodeMap()

    def _rewritten(
        self, code: types.CodeType, lines: set[int], loops: set[int], flat: set[int]
    ) -> types.CodeType:
        try:
            source = source_of(code)
            if loops:
                self.loops.flatten(source, loops)
            new = with_choices(source, lines, self._remedies, flat)
        except Unavailable as obstacle:
            where = Location(code.co_filename, max(flat or loops or lines))
            if flat or loops:
                self.loops.refuse(None, where, str(obstacle))
                raise Retry(Restrictions()) from None
            raise _refusal(where, str(obstacle)) from None
        # The function that is being compiled gets all its parameters by position.
        new = new if new.co_argcount == code.co_argcount else positional(new)
        self._generated.update(codes_in(new))
        return new

    def add(self, error: BaseException) -> bool:
        """Says whether a trace has failed at a branch that is not rewritten yet."""
        found = (each for cause in failures.causes(error) for each in frames.break_of(cause))
        return any(blockers.is_branch(each) and self._add(each.stack[-1]) for each in found)

    def _add(self, where: Location) -> bool:
        lines = self._lines.setdefault(where.file, set())
        found = (n for function, _ in functions_of(where.file) for n in ast.walk(function))
        if where.line in lines or not any(is_at(node, [where.line]) for node in found):
            return False
        lines.add(where.line)
        self._codes = CodeMap()
        return True

    def now_measures(self, module: fx.GraphModule) -> bool:
        """Says whether the program has to be traced again, to measure the results of its arms."""
        conds = (n for n in all_nodes(module) if n.target is torch.ops.higher_order.cond)
        differ = any(
            getattr(result, "requires_grad", False)
            and symbols_of(result).intersection(bound_symbols(node))
            for node in conds
            for result in node.meta["example_value"]
        )
        return differ and self.turn_on("measured")

    def turn_on(self, remedy: str) -> bool:
        """Has `choices.choose` use a remedy. Says whether it did not yet."""
        new, self._codes = remedy not in self._remedies, CodeMap()
        self._remedies += (remedy,) * new
        return new

    @property
    def places(self) -> list[Location]:
        return [
            Location(file, line) for file, lines in self._lines.items() for line in sorted(lines)
        ]

    def explain(self, error: BaseException) -> None:
        """Raises a refusal with the user's line, if `error` is torch.cond's."""
        *_, cause = causes = list(failures.causes(error))
        if own := next((each for each in causes if isinstance(each, Error)), None):
            raise own from None
        stacks = (found.stack for each in causes for found in frames.break_of(each))
        pairs = (pair for stack in stacks for pair in itertools.pairwise(stack))
        places = [
            where for where, inner in pairs if inner.file == cond.__file__ and where in self.places
        ]
        branches = (
            found for each in causes for found in frames.break_of(each) if blockers.is_branch(found)
        )
        if again := [found.stack[-1] for found in branches if found.stack[-1] in self.places]:
            raise _refusal(again[0], "its condition has a branch of its own") from error
        if places or (self.places and failures.is_in_cond(error)):
            lines = [line for line in str(cause).splitlines() if line.strip()]
            found = re.search(r"Explanation: (.*)", str(cause))
            reason = f"torch.cond refuses its arms ({found[1] if found else lines[0]})"
            raise _refusal((places or self.places)[-1], reason) from error


def _refusal(where: Location, reason: str) -> UnsupportedError:
    return UnsupportedError(
        f"This `if` depends on the data, and nzpass cannot keep it in the graph, since {reason}.",
        where,
        "Let its arms do nothing but compute tensors, each of one dtype and rank in both. Without "
        "fullgraph=True, the graph breaks there instead.",
    )
