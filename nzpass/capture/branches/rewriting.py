"""Rewrites an `if` on the data as a call of `choices.choose`, for a graph that may not break.

    if len(kept) > 3:              def then(kept): kept = kept[:3]; return (kept,)
        kept = kept[:3]            def otherwise(kept): return (kept,)
                                   [kept] = choose(len(kept) > 3, then, otherwise, (kept,), ...)

Where an arm returns or continues, the statements that it skips move into the other arm.
"""

import ast
import copy
import types
from collections.abc import Collection, Mapping
from typing import Any

from nzpass.capture.loops.containers import called, path
from nzpass.capture.syntax import dataflow
from nzpass.capture.syntax.dataflow import Names
from nzpass.capture.syntax.source import (
    PREFIX,
    Source,
    Unavailable,
    fresh_name,
    statements,
)

_CHOOSE, _RESULT, _ITEM = f"{PREFIX}choose", f"{PREFIX}result", f"{PREFIX}item"
_UPDATED, _REMEDIES = f"{PREFIX}updated", f"{PREFIX}remedies"
_FLAT = ", in_rounds=True"
_IMPORT = f"from nzpass.capture.branches.cond import choose as {_CHOOSE}, updated as {_UPDATED}"


def is_at(node: ast.AST, lines: Collection[int]) -> bool:
    if not isinstance(node, (ast.If, ast.IfExp)):
        return False
    # Python files a jump under its test, or under the whole statement or expression.
    return any(
        line == node.lineno or node.test.lineno <= line <= (node.test.end_lineno or 0)
        for line in lines
    )


def _settings(node: ast.AST, lines: Mapping[int, str]) -> str:
    """The last arguments of an `if`'s call."""
    return max(text for line, text in lines.items() if is_at(node, [line]))


def with_choices(
    source: Source, lines: Collection[int], remedies: tuple[str, ...], flat: Collection[int] = ()
) -> types.CodeType:
    """The function's code, with each `if` on one of `lines` rewritten.

    Those on the lines `flat` are in the body of a flattened loop.
    """
    lines = {line: f"{_REMEDIES}{_FLAT * (line in flat)}" for line in (*lines, *flat)}
    for function in reversed(
        [n for n in ast.walk(source.function) if isinstance(n, ast.FunctionDef)]
    ):
        _Rewriter(function, lines, "own_sizes" in remedies).run()
    sure = Names(source.variables) - dataflow.unstable(source.function)
    _Expressions(lines, sure if "own_sizes" in remedies else dataflow.NONE).visit(source.function)
    source.function.body[:0] = statements(f"{_IMPORT}\n{_REMEDIES} = {remedies}", source.function)
    return source.named(source.compiled(source.function))


def _require_no_walrus(*parts: ast.AST) -> None:
    if any(isinstance(node, ast.NamedExpr) for node in dataflow.own_nodes(*parts)):
        raise Unavailable("it has a `:=` that is not always evaluated")


def _unchained(test: ast.expr) -> ast.expr:
    """Python branches between the two comparisons of `0 < n < 5`."""
    if not (isinstance(test, ast.Compare) and len(test.ops) == 2):
        return test
    middle, last = test.comparators
    if not all(isinstance(end, ast.Constant) or path(end) for end in (test.left, last)):
        return test
    call = statements(f"(lambda {_ITEM}: (0 < {_ITEM}) & ({_ITEM} < 0))(0)", test)[0].value
    first, second = call.func.body.left, call.func.body.right
    first.left, first.ops, second.ops, second.comparators = (
        test.left,
        test.ops[:1],
        test.ops[1:],
        [last],
    )
    call.args = [middle]
    return call


def _nested(test: ast.expr, arms: list[Any], make: Any) -> Any:
    """`make(test, a, b)` is called for each operand of the `and`, `or` and `not` in a test."""
    if isinstance(test, ast.UnaryOp) and isinstance(test.op, ast.Not):
        return _nested(test.operand, arms[::-1], make)
    if not isinstance(test, ast.BoolOp):
        return make(_unchained(test), *arms)
    _require_no_walrus(*test.values[1:])
    first, *others = test.values
    rest = others[0] if len(others) == 1 else ast.copy_location(ast.BoolOp(test.op, others), test)
    inner = _nested(rest, copy.deepcopy(arms), make)
    return _nested(
        first, [inner, arms[1]] if isinstance(test.op, ast.And) else [arms[0], inner], make
    )


class _Expressions(ast.NodeTransformer):
    """The arms take those of `given` that they read as parameters."""

    def __init__(self, lines: Mapping[int, str], given: Names) -> None:
        self.lines, self.given = lines, given

    def visit_IfExp(self, node: ast.IfExp) -> ast.AST:
        def make(test: ast.expr, *arms: ast.expr) -> ast.expr:
            names = "".join(f"{name}, " for name in sorted(dataflow.reads(*arms) & self.given))
            text = f"{_CHOOSE}(0, lambda {names}: 0, lambda {names}: 0, ({names}), 0, {settings})"
            call = statements(text, node)[0].value
            call.args[0], (call.args[1].body, call.args[2].body) = test, arms
            return call

        self.generic_visit(node)
        if not is_at(node, self.lines):
            return node
        _require_no_walrus(node.body, node.orelse)
        settings = _settings(node, self.lines)
        return _nested(node.test, [node.body, node.orelse], make)


class _Rewriter:
    def __init__(
        self, function: ast.FunctionDef, lines: Mapping[int, str], gives_all: bool
    ) -> None:
        self.function, self.lines, self.gives_all = function, lines, gives_all
        self.parameters = dataflow.parameters(function)
        declared = (
            n
            for n in dataflow.own_nodes(*function.body)
            if isinstance(n, (ast.Global, ast.Nonlocal))
        )
        self.shared = dataflow.captured(function).union(*(each.names for each in declared))
        returned = (
            n.value for n in dataflow.own_nodes(*function.body) if isinstance(n, ast.Return)
        )
        self.returns = any(value and ast.unparse(value) != "None" for value in returned)
        self.deleted = dataflow.deleted(*function.body)
        self.variables = self.parameters | dataflow.writes(*function.body)

    def _chooses(self, node: ast.AST) -> bool:
        return any(isinstance(n, ast.If) and is_at(n, self.lines) for n in dataflow.own_nodes(node))

    def _exits(self, node: ast.AST) -> bool:
        """Whether it has a branch to rewrite that leaves it."""
        if isinstance(node, ast.If) and is_at(node, self.lines):
            return dataflow.jumps_out(node)
        return not isinstance(node, dataflow.LOOPS) and any(
            self._exits(s) for b in dataflow.blocks_of(node) for s in b
        )

    def run(self) -> None:
        if any(map(self._chooses, self.function.body)):
            end = statements("return None", self.function.body[-1])
            self.function.body = self._without_exits([*self.function.body, *end], ast.Return)
            self.after = dataflow.Liveness(self.function.body).after
            self.function.body = self._block(self.function.body)

    def _without_exits(self, body: list[ast.stmt], ending: type) -> list[ast.stmt]:
        """`body` is that of the function or of a loop, which `ending` leaves."""
        for place, node in enumerate(body):
            if self._exits(node):
                result = statements(
                    f"return {_RESULT}" * (ending is ast.Return and self.returns), node
                )
                return [*body[:place], *self._structured(body[place:], ending), *result]
            self._visit(node)
        return body

    def _visit(self, node: ast.stmt) -> None:
        for block in dataflow.blocks_of(node):
            if isinstance(node, dataflow.LOOPS) and block is node.body:
                block[:] = self._without_exits(block, ast.Continue)
            else:
                for each in block:
                    self._visit(each)

    def _structured(self, body: list[Any], ending: type) -> list[ast.stmt]:
        """`body` with no jump out of it. A return assigns the result."""
        for place, node in enumerate(body):
            if isinstance(node, ast.Return) and ending is ast.Return and self.returns:
                (assignment,) = statements(f"{_RESULT} = None", node)
                assignment.value = node.value or assignment.value
                return [*body[:place], assignment]
            if isinstance(node, ending):
                return body[:place]
            if isinstance(node, ast.If) and dataflow.jumps_out(node):
                rest = body[place + 1 :]
                node.body, node.orelse = (
                    self._structured([*arm, *copy.deepcopy(rest)], ending)
                    or statements("pass", node)
                    for arm in (node.body, node.orelse)
                )
                return body[: place + 1]
            if dataflow.jumps_out(node):
                raise Unavailable("it would have to leave a loop or a `with` or `try` statement")
            self._visit(node)
        return body

    def _block(self, body: list[ast.stmt]) -> list[ast.stmt]:
        result: list[ast.stmt] = []
        for node in body:
            if isinstance(node, ast.If) and is_at(node, self.lines):
                result += self._choice(node)
            else:
                for block in dataflow.blocks_of(node):
                    block[:] = self._block(block)
                result.append(node)
        return result

    def _choice(self, node: ast.If) -> list[ast.stmt]:
        if dataflow.jumps_out(node):
            raise Unavailable("it would have to leave a loop from its `else`")
        arms, last = [node.body, node.orelse], _common_append(node)
        live = self.after[node] | {_ITEM} if last else self.after[node]
        assigned, every = dataflow.writes(*node.body, *node.orelse), list(dataflow.own_nodes(node))
        if assigned & self.shared:
            raise Unavailable(
                f"an arm assigns {min(assigned & self.shared)}, which a closure shares"
            )
        results = sorted(assigned & live)
        (returning,) = statements(f"return ({''.join(f'{name}, ' for name in results)})", node)
        needed = dataflow.NONE.union(*(dataflow.Liveness([*arm, returning]).before for arm in arms))
        written = sorted(dataflow.mutated(*node.body, *node.orelse) & needed & self.variables)
        given = [
            *written,
            *sorted(
                (
                    needed & (self.variables - self.shared if self.gives_all else assigned)
                ).difference(written)
            ),
        ]
        if lost := self.deleted & {*given, *assigned}:
            raise Unavailable(f"an arm uses {min(lost)}, which the function deletes")
        names, settings = "".join(f"{name}, " for name in given), _settings(node, self.lines)

        def make(test: ast.expr, *bodies: list[ast.stmt]) -> list[ast.stmt]:
            first, second = (fresh_name() for _ in bodies)
            text = f"def {first}({names}): pass\ndef {second}({names}): pass\n"
            text += f"return {_CHOOSE}(0, {first}, {second}, ({names}), {len(written)}, {settings})"
            *functions, call = made = statements(text, node)
            functions[0].body, functions[1].body, call.value.args[0] = *bodies, test
            return made

        # An arm gets its own variables, so the names in a test of an inner choice are those.
        *functions, call = _nested(
            node.test, [[*self._block(arm), returning] for arm in arms], make
        )
        # After `x += y`, a tensor is still the one that has been written to. It has no `@=`.
        in_place = {
            n.target
            for n in every
            if isinstance(n, ast.AugAssign) and type(n.op) is not ast.MatMult
        }
        rebound = dataflow.writes(
            *(n for n in every if isinstance(n, ast.Name) and n not in in_place)
        )
        updated = sorted(set(results).intersection(written) - rebound)
        targets = ", ".join(f"{PREFIX}new_{name}" if name in updated else name for name in results)
        lines = [f"[{targets}] = 0", *(f"{n} = {_UPDATED}({n}, {PREFIX}new_{n})" for n in updated)]
        assignments = statements("\n".join(lines), node)
        assignments[0].value = call.value
        return [*functions, *assignments, *last]


def _common_append(node: ast.If) -> list[ast.stmt]:
    """If both arms end by appending to one list, they assign the item, and this appends it."""
    ends: list[Any] = [arm[-1] for arm in (node.body, node.orelse) if arm]
    calls: list[Any] = [
        end.value for end in ends if isinstance(end, ast.Expr) and called(end.value) == "append"
    ]
    if len(calls) < 2 or len({ast.unparse(call.func) for call in calls}) > 1:
        return []
    if dataflow.reads(calls[0].func) & dataflow.writes(node) or any(
        len(call.args) != 1 for call in calls
    ):
        return []
    for arm, call in zip((node.body, node.orelse), calls, strict=True):
        arm[-1:] = statements(f"{_ITEM} = 0", call)
        arm[-1].value = call.args[0]  # type: ignore[attr-defined]
    return statements(f"{ast.unparse(calls[0].func)}({_ITEM})", node)
