"""Splits a function into a *driver*, which Python runs, and *parts*, which Dynamo compiles.

    for c in labels.unique():            part: t0 = labels.unique()
        kept = x[labels == c]            for c in t0:
        if not len(kept):                    part: kept = x[labels == c]
            continue                         if not len(kept): continue
        means.append(kept.mean())            part: t1 = kept.mean()
                                             means.append(t1)

Dynamo cannot resume inside a loop, but it compiles each function that Python calls. Everything runs
in its old order, so any split gives the same result. A part keeps the loops and branches that are
not known to need Python. If Dynamo fails at one of those loops, that part is split in turn.
"""

import ast
import builtins
import copy
import inspect
from collections.abc import Iterator, Mapping, Sequence
from typing import Any

from nzpass.capture.loops import indices
from nzpass.capture.loops.containers import Containers, called, path
from nzpass.capture.syntax import dataflow
from nzpass.capture.syntax.dataflow import COMPREHENSIONS, LOOPS, Block
from nzpass.capture.syntax.source import PREFIX, fresh_name

_JUMPS = (ast.Return, ast.Break, ast.Continue, ast.Raise)
_DEFINITIONS = (
    ast.FunctionDef,
    ast.AsyncFunctionDef,
    ast.ClassDef,
    ast.Import,
    ast.ImportFrom,
    ast.Delete,
)
# Dynamo would compile anew for each of their results, or arguments.
_OF_PYTHON = ("tolist", "item", "print")
_LAZY = (ast.BoolOp, ast.IfExp)
_ITERATORS = {
    "range",
    "enumerate",
    "zip",
    "reversed",
    "sorted",
    "list",
    "iter",
    "items",
    "split",
    "unbind",
    "chunk",
}


class Part(Block):
    """Statements to compile together."""


class Rounds(Block):
    """Statements that call parts repeatedly. `plain` does the same with none."""

    plain: list[ast.stmt]


class Deferred(ast.expr):
    """An expression to compile, where Python decides whether and how often it is evaluated."""

    _fields = ("value", "arguments")
    value: ast.expr
    parameters: list[str]
    arguments: list[ast.expr]

    @classmethod
    def of(cls, value: ast.expr, **given: ast.expr) -> "Deferred":
        node = ast.copy_location(cls(), value)
        node.value, node.parameters, node.arguments = value, list(given), list(given.values())
        return node


def spans(node: ast.AST, line: int) -> bool:
    return node.lineno <= line <= node.end_lineno  # type: ignore[attr-defined]


def loops_at(function: ast.FunctionDef, line: int) -> list[ast.AST]:
    """The loops around a line, and the comprehensions of its statement."""
    found: list[ast.AST] = []
    for node in dataflow.own_nodes(*function.body):
        if isinstance(node, ast.stmt) and spans(node, line):
            found += [node] * isinstance(node, LOOPS)
            if not any(spans(each, line) for block in dataflow.blocks_of(node) for each in block):
                header = (c for c in ast.iter_child_nodes(node) if isinstance(c, ast.expr))
                found += [n for n in dataflow.own_nodes(*header) if isinstance(n, COMPREHENSIONS)]
    return found


def calls_at(function: ast.FunctionDef, line: int) -> list[ast.AST]:
    return [n for n in dataflow.own_nodes(*function.body) if called(n) and spans(n, line)]


def loops_after(root: ast.AST, line: int) -> list[Any]:
    repeating: Any = (
        n for n in dataflow.own_nodes(root) if isinstance(n, (*LOOPS, *COMPREHENSIONS))
    )
    return [node for node in repeating if node.lineno > line]


def _is_trivial(*nodes: ast.AST) -> bool:
    """Whether it has no site, and nothing to fuse."""
    every = list(dataflow.own_nodes(*nodes))
    arithmetic = sum(isinstance(n, (ast.BinOp, ast.AugAssign, ast.Compare)) for n in every)
    working = (ast.Call, ast.Subscript, *LOOPS, *COMPREHENSIONS)
    return arithmetic < 2 and not any(isinstance(n, working) and not _is_measure(n) for n in every)


def _is_measure(node: ast.AST) -> bool:
    """Whether a node reads what Python has at hand, such as len(x)."""
    if isinstance(node, ast.Subscript):
        return getattr(node.value, "attr", "") == "shape"
    return called(node) in ("len", "numel", "size", "dim", "isinstance")


def _operands(node: ast.AST) -> Iterator[tuple[Any, Any]]:
    """Where each subexpression of `node` is kept, in the order in which Python evaluates them."""
    if isinstance(node, ast.Dict):
        fields: Any = [
            (side, n) for n in range(len(node.keys)) for side in (node.keys, node.values)
        ]
    else:
        fields = [
            place
            for name, value in ast.iter_fields(node)
            for place in (
                [(value, n) for n in range(len(value))]
                if isinstance(value, list)
                else [(vars(node), name)]
            )
        ]
    for holder, key in fields:
        child: Any = holder.get(key) if isinstance(holder, dict) else holder[key]
        is_method = key == "func" and isinstance(child, ast.Attribute)
        has_slice = isinstance(child, ast.Tuple) and key == "slice"
        wraps = isinstance(child, (ast.keyword, ast.Starred, ast.Slice, ast.FormattedValue))
        if is_method or has_slice or wraps or (key == "format_spec" and child):
            yield from _operands(child)
        elif isinstance(child, ast.expr):
            yield holder, key


def _unpacks_before_a_call(node: ast.AST) -> bool:
    """Whether a node reads a value before a call, as `[*stack, stack.pop()]` does."""
    children = list(ast.iter_child_nodes(node))
    spreads = isinstance(node, ast.Dict) and None in node.keys
    for place, child in enumerate(children):
        spreads |= (
            isinstance(child, (ast.Starred, ast.FormattedValue))
            or getattr(child, "arg", "") is None
        )
        if spreads and any(
            isinstance(n, ast.Call) for n in dataflow.own_nodes(*children[place + 1 :])
        ):
            return True
    return False


class Outliner:
    """`line` is where the graph broke, and `values` has the function's variables at its start.

    Those that are `shared` are declared global or nonlocal. With `at_calls`, Python makes the calls
    on that line. Each of `whole` has a loop that may be flattened, and so ends a part, unsplit.
    """

    def __init__(
        self,
        function: ast.FunctionDef,
        line: int,
        values: Mapping[str, Any],
        shared: dataflow.Names,
        at_calls: bool,
        whole: Sequence[list[ast.stmt]],
    ) -> None:
        self._last = function.body[-1]
        self._whole = {statement: span for span in whole for statement in span}
        self.line, self.loops = line, loops_at(function, line)
        self._calls = calls_at(function, line) if at_calls else []
        self.containers = Containers(function, values, self.loops)
        self._targets = self._sources = (
            dataflow.NONE
        )  # of the for loops around the current statement
        self._captured, self._values = dataflow.captured(function), values
        self._variables = dataflow.parameters(function) | dataflow.writes(*function.body)
        self._unstable = dataflow.unstable(function) | shared
        self._done: list[ast.stmt] = []
        self._pending: list[ast.stmt] = []  # the start of the next part

    def block(self, body: list[ast.stmt]) -> list[ast.stmt]:
        outer, (self._done, self._pending) = (self._done, self._pending), ([], [])
        for statement in body:
            self._statement(statement)
        self._flush()
        result, (self._done, self._pending) = self._done, outer
        return result

    def _flush(self) -> None:
        if not _is_trivial(*self._pending):
            numbers = indices.with_numbers(self._pending, self._targets, self._sources)
            self.containers.varying |= dataflow.writes(*numbers)
            self._pending = [*numbers, Part.of(self._pending, self._pending[0])]
        self._done += self._pending
        self._pending = []

    def _in_python(self, statement: ast.stmt) -> None:
        self._flush()
        self._done.append(statement)

    def _is_python(self, node: ast.AST) -> bool:
        """Whether Python has to evaluate this node itself, whatever its operands are."""
        if node in (*self.loops, *self._calls) or called(node) in _OF_PYTHON:
            return True
        if isinstance(node, ast.JoinedStr):
            return True
        if (
            isinstance(node, ast.Call)
            and path(node.func) == "float"
            and not _is_trivial(*node.args)
        ):
            return True
        if isinstance(node, ast.Attribute) and not isinstance(node.ctx, ast.Load):
            return True  # Dynamo compiles anew for each value of a module's counter
        indexed = isinstance(node, ast.Subscript) and self.containers.is_container(node.value)
        if indexed and dataflow.reads(node.slice) & self.containers.varying:  # type: ignore[attr-defined]
            return True
        if isinstance(node, COMPREHENSIONS):
            return any(
                path(n) in self.containers.growing
                for each in node.generators
                for n in ast.walk(each.iter)
            )
        if isinstance(node, (ast.expr, ast.Assign, ast.AugAssign)):
            return any(
                path(holder[key]) in self.containers.growing for holder, key in _operands(node)
            )
        return False

    def _has_python(self, node: ast.AST) -> bool:
        return any(
            self._is_python(n) or path(n) in self.containers.growing
            for n in dataflow.own_nodes(node)
        )

    def _is_lifted(self, node: ast.stmt) -> bool:
        """Whether the driver runs a statement that has blocks."""
        breaks_before_a_loop = spans(node, self.line) and loops_after(node, self.line)
        unusual = any(isinstance(n, _DEFINITIONS) for n in dataflow.own_nodes(node))
        return (
            bool(breaks_before_a_loop)
            or unusual
            or dataflow.jumps_out(node)
            or self._has_python(node)
        )

    def _statement(self, node: Any) -> None:
        span = self._whole.get(node, [node])
        precedes = node is span[0] and loops_after(span[-1], self.line)
        if node is span[0] and node in self._whole and span[-1] is self._last:
            self._flush()  # or the part might be all of the function again
        elif precedes and any(spans(s, self.line) for s in self._pending):
            self._flush()  # Dynamo would reach that loop in a frame that has no source
        if node in self._whole:
            self._pending.append(node)
            if node is span[-1]:
                self._flush()
        elif not dataflow.blocks_of(node):
            self._simple(node)
        elif not self._is_lifted(node):
            self._pending.append(node)
        elif isinstance(node, LOOPS):
            self._loop(node)
        else:
            if isinstance(node, ast.If):
                node.test = self._test(node.test)
            for block in dataflow.blocks_of(node):
                block[:] = self.block(block)
            self._in_python(node)

    def _loop(self, node: ast.For | ast.While) -> None:
        outer, targets, sources = (self._targets, self._sources), dataflow.NONE, dataflow.NONE
        if isinstance(node, ast.For):
            counts = called(node.iter) in ("range", "tolist")
            targets, sources = (
                dataflow.NONE if counts else dataflow.writes(node.target),
                dataflow.reads(node.iter),
            )
            node.iter = self._iterable(node.iter)
        self._flush()
        plain = copy.deepcopy(node)
        if isinstance(node, ast.While):
            node.test = self._deferred(node.test, is_test=True)
        self.containers.varying |= dataflow.changing(node)
        self._targets, self._sources = (
            (self._targets | targets) - self._captured,
            self._sources | sources | targets,
        )
        node.body, (self._targets, self._sources) = self.block(node.body), outer
        node.orelse = self.block(node.orelse)
        self._rounds(node, plain)

    def _rounds(self, statement: ast.stmt, plain: ast.stmt) -> None:
        rounds = Rounds.of([statement], statement)
        rounds.plain = [plain]
        self._in_python(rounds)

    def _simple(self, node: Any) -> None:
        targets = getattr(node, "targets", [node.target] if hasattr(node, "target") else [])
        if isinstance(node, ast.Return) and node.value:
            node.value = self._computed(node.value)
            self._in_python(node)
        elif isinstance(node, (*_JUMPS, *_DEFINITIONS)):
            self._in_python(node)
        elif not self._has_python(node):
            self._pending.append(node)
        elif isinstance(node, ast.Assert):
            node.test = self._test(node.test)
            self._in_python(node)
        elif any(map(self._has_python, targets)) or self._updates_unstable(node):
            if isinstance(node, ast.Assign):
                node.value = self._computed(node.value)
                self._store(node)
            else:  # the target is read before the value
                node.value = self._deferred(node.value)
                self._in_python(node)
        elif isinstance(node, ast.AugAssign) and not isinstance(node.target, ast.Name):
            self._pending.append(node)
        else:
            node.value = self._value(node.value)
            if path(node.value) in self.containers.growing:
                self.containers.growing.update(filter(None, map(path, targets)))
                self._in_python(node)
            elif not (isinstance(node, ast.Expr) and path(node.value)):
                self._pending.append(node)

    def _updates_unstable(self, node: ast.stmt) -> bool:
        target = node.target if isinstance(node, ast.AugAssign) else None
        return isinstance(target, ast.Name) and not self._is_fixed(target.id)

    def _store(self, node: ast.Assign) -> None:
        """Outlines a write such as `outputs[i][mask] = v`, of which Python does the lookup."""
        target = node.targets[0]
        if len(node.targets) > 1 or not isinstance(target, ast.Subscript):
            return self._in_python(node)
        is_python = self._is_python(target)
        self._evaluate_operands(target, every=is_python)
        return self._in_python(node) if is_python else self._pending.append(node)

    def _temporary(self, value: ast.expr) -> tuple[ast.stmt, ast.Name]:
        name = fresh_name()
        target, result = (
            ast.copy_location(ast.Name(name, c), value) for c in (ast.Store(), ast.Load())
        )
        return ast.copy_location(ast.Assign([target], value), value), result

    def _computed(self, node: ast.expr) -> ast.expr:
        """A name or a constant for a value, which is computed now."""
        node = self._value(node)
        if isinstance(node, ast.Constant) or (
            isinstance(node, ast.Name) and self._is_fixed(node.id)
        ):
            return node
        assignment, name = self._temporary(node)
        if isinstance(node, ast.Name) or (path(node) and self.containers.is_container(node)):
            self.containers.note_alias(name.id, node)
            self._in_python(assignment)
        else:
            self._pending.append(assignment)
        return name

    def _is_fixed(self, name: str) -> bool:
        """Whether it is sure to have a value, which no expression can change."""
        if name in self._variables or name.startswith(PREFIX):
            return name not in self._unstable
        value = self._values.get(name, vars(builtins).get(name))
        return name not in self._unstable and (callable(value) or inspect.ismodule(value))

    def _evaluate_operands(self, node: ast.AST, every: bool) -> None:
        """Computes operands in order: up to the last with work for Python, or `every` one."""
        places = list(_operands(node))
        with_python = [n for n, (holder, key) in enumerate(places) if self._has_python(holder[key])]
        last = len(places) if every else max(with_python, default=-1)
        for number, (holder, key) in enumerate(places[: last + 1]):
            holder[key] = (self._computed if number < last else self._value)(holder[key])

    def _value(self, node: ast.expr) -> ast.expr:
        """What remains of an expression once Python has done its share."""
        if path(node) or not self._has_python(node):
            return node
        is_container, plain = self.containers.is_container(node), copy.deepcopy(node)
        consumes = isinstance(node, ast.Call) and any(
            isinstance(a, ast.GeneratorExp) and self._is_python(a) for a in node.args
        )
        chained = isinstance(node, ast.Compare) and len(node.ops) > 1
        if (
            consumes
            or chained
            or _unpacks_before_a_call(node)
            or isinstance(node, (*_LAZY, *COMPREHENSIONS, ast.NamedExpr))
        ):
            repeats = consumes or isinstance(node, COMPREHENSIONS[:3])
            assignment, name = self._temporary(self._deferred(node))
            alternative = ast.copy_location(ast.Assign(assignment.targets, plain), node)  # type: ignore[attr-defined]
            self._rounds(assignment, alternative) if repeats else self._in_python(assignment)
        else:
            self._evaluate_operands(node, every=(is_python := self._is_python(node)))
            if not (is_python or self._is_python(node)):
                return node
            self._evaluate_operands(node, every=True)
            assignment, name = self._temporary(node)
            self._in_python(assignment)
        if is_container or isinstance(node, ast.Tuple):
            self.containers.growing.add(name.id)
        elif dataflow.reads(plain) & self.containers.varying:
            self.containers.varying |= {name.id}
        return name

    def _test(self, node: ast.expr) -> ast.expr:
        """A condition for the driver. All but its first operand may never be evaluated."""
        if isinstance(node, ast.BoolOp):
            first, *rest = node.values
            node.values = [
                self._test(first),
                *(self._deferred(each, is_test=True) for each in rest),
            ]
        elif isinstance(node, ast.UnaryOp) and isinstance(node.op, ast.Not):
            node.operand = self._test(node.operand)
        elif not _is_trivial(node):
            return self._computed(node)
        return node

    def _iterable(self, node: ast.expr) -> ast.expr:
        if called(node) not in _ITERATORS:
            return self._computed(node)
        for holder, key in _operands(node):
            holder[key] = self._iterable(holder[key])
        assignment, name = self._temporary(node)
        self._in_python(assignment)
        self.containers.growing.add(name.id)
        return name

    def _deferred(self, node: Any, is_test: bool = False) -> Any:
        """An expression for the driver, which calls a part for each operand that it can."""
        if _is_trivial(node) or isinstance(node, ast.Lambda):
            return node
        is_test &= isinstance(node, ast.BoolOp) or isinstance(getattr(node, "op", None), ast.Not)
        assigns = any(isinstance(n, ast.NamedExpr) for n in dataflow.own_nodes(node))
        driven = is_test or assigns or called(node) in _ITERATORS
        if not (driven or self._has_python(node)):
            return Deferred.of(node)
        driven |= isinstance(node, (*_LAZY, ast.Compare, *COMPREHENSIONS)) or self._is_python(node)
        if not driven and (part := self._after_lookup(node)):
            return part
        if isinstance(node, COMPREHENSIONS):
            self.containers.varying |= dataflow.changing(node)
            for each in node.generators:
                each.iter = self._deferred(each.iter)
                each.ifs = [self._deferred(test, is_test=True) for test in each.ifs]
        for holder, key in _operands(node):
            holder[key] = self._deferred(holder[key], is_test)
        return node

    def _first_for_python(self, node: ast.AST) -> tuple[Any, Any] | None:
        """Where the operand is that is evaluated first, if that is one for Python."""
        for holder, key in _operands(node):
            child = holder[key]
            if self._is_python(child):
                return holder, key
            if not (path(child) or isinstance(child, ast.Constant)):
                return (
                    None
                    if isinstance(child, dataflow.SCOPES + COMPREHENSIONS)
                    else self._first_for_python(child)
                )
        return None

    def _after_lookup(self, node: ast.expr) -> ast.expr | None:
        """For `experts[e](x[m])`, a part that is given `experts[e]`."""
        if not (place := self._first_for_python(node)):
            return None
        (holder, key), name = place, fresh_name()
        if any(isinstance(n, (ast.Call, ast.NamedExpr)) for n in dataflow.own_nodes(holder[key])):
            return None  # it may change a variable that comes before it
        first, holder[key] = holder[key], ast.copy_location(ast.Name(name, ast.Load()), node)
        if self._has_python(node) or _is_trivial(node) or self.containers.is_container(first):
            holder[key] = first
            return None
        return Deferred.of(node, **{name: self._deferred(first)})
