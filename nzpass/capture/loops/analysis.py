"""What the text of a loop says: whether its rounds are apart, and what they leave behind."""

import ast
from collections.abc import Iterator
from typing import Any

from nzpass.capture.loops.containers import called, path
from nzpass.capture.syntax import dataflow
from nzpass.capture.syntax.dataflow import Names, own_nodes
from nzpass.capture.syntax.source import fresh_name, statements
from nzpass.sites import registry

_FUNCTIONS, _METHODS = ("range", "enumerate", "zip"), ("tolist", "split", "unbind")
SITES = {*registry.SPELLINGS, *(op.name for op in registry.OPS if op.foreign)}
_SIGNS = {*SITES, "tolist", "item", "any", "all"}
_EMPTY = "[]", "list()"
_CONSUMERS = "stack", "vstack", "cat", "concat", "sum", "len", "tensor"
_FORBIDDEN = {
    **{ast.Return: "returns", ast.Try: "has a handler", ast.While: "has a `while` loop"},
    **dict.fromkeys((ast.Delete, ast.Global, ast.Nonlocal, ast.ClassDef), "changes a scope"),
    ast.NamedExpr: "has a `:=`",
}


class Obstacle(Exception):
    """Says why a loop cannot be flattened, and at which line."""

    def __init__(self, node: Any, reason: str) -> None:
        self.line, self.reason = node.lineno, reason


def may_select(loop: ast.AST) -> bool:
    """Whether a loop that has not been traced looks as if it had a site."""
    counters = dataflow.writes(
        *(
            n.target
            for n in ast.walk(loop)
            if isinstance(n, (ast.For, ast.comprehension)) and called(n.iter) == "range"
        )
    )
    for node in ast.walk(loop):
        keys = getattr(node.slice, "elts", [node.slice]) if isinstance(node, ast.Subscript) else ()
        if called(node) in _SIGNS or any(
            dataflow.reads(k) - counters for k in keys if not isinstance(k, ast.Slice)
        ):
            return True
    return False


def blocks(function: ast.FunctionDef) -> list[list[ast.stmt]]:
    inner = (
        b
        for node in own_nodes(*function.body)
        if isinstance(node, ast.stmt)
        for b in dataflow.blocks_of(node)
    )
    return [function.body, *inner]


def loops_of(function: ast.FunctionDef) -> list[ast.For]:
    return [node for node in own_nodes(*function.body) if isinstance(node, ast.For)]


def _uses(name: str, *roots: ast.AST) -> list[ast.Name]:
    found = (node for root in roots for node in ast.walk(root))
    return [node for node in found if isinstance(node, ast.Name) and node.id == name]


def assigned(node: ast.AST) -> str:
    """The one variable that a statement assigns."""
    targets = (
        node.targets
        if isinstance(node, ast.Assign)
        else [node.target]
        if isinstance(node, ast.AnnAssign) and node.value
        else []
    )
    return targets[0].id if len(targets) == 1 and isinstance(targets[0], ast.Name) else ""


def is_lazy(node: Any) -> bool:
    """Whether it is a call whose items need not be made."""
    names = _METHODS if isinstance(getattr(node, "func", None), ast.Attribute) else _FUNCTIONS
    return called(node) in names


def _operands(iterable: Any) -> Iterator[Any]:
    """An iterable's expression, and the arguments of its lazy calls."""
    yield iterable
    for argument in iterable.args if is_lazy(iterable) else ():
        yield from _operands(argument)


def appended(node: Any) -> Any:
    """The variable of a statement that only appends to a list."""
    call: Any = node.value if isinstance(node, ast.Expr) else None
    owner = getattr(call.func, "value", None) if called(call) == "append" else None
    plain = isinstance(owner, ast.Name) and len(call.args) == 1 and not call.keywords
    return owner if plain and not isinstance(call.args[0], ast.Starred) else None


def terms_of(node: Any) -> tuple[str, list[tuple[ast.operator, ast.expr]]]:
    """The variable and the terms of `total += a`, or of `total = total + a - b`."""
    signs = ast.Add, ast.Sub
    if (
        isinstance(node, ast.AugAssign)
        and isinstance(node.op, signs)
        and isinstance(node.target, ast.Name)
    ):
        return node.target.id, [(node.op, node.value)]
    terms: list[tuple[ast.operator, ast.expr]] = []
    name, rest = assigned(node), getattr(node, "value", None)
    while isinstance(rest, ast.BinOp) and isinstance(rest.op, signs):
        terms, rest = [(rest.op, rest.right), *terms], rest.left
    return (name, terms) if terms and getattr(rest, "id", None) == name else ("", [])


class Loop:
    """What the text says of a loop. `span` has its statement, after those that feed it.

    In a `part` of an outlined function, the whole function's text has been checked already.
    """

    def __init__(self, function: ast.FunctionDef, node: ast.For, part: bool = False) -> None:
        self.function, self.node, self.inside = function, node, list(own_nodes(*node.body))
        self.block = next(block for block in blocks(function) if node in block)
        declared = (
            n for n in own_nodes(*function.body) if isinstance(n, (ast.Global, ast.Nonlocal))
        )
        self.outer = dataflow.NONE.union(*(each.names for each in declared))
        self.written, self.definitions = dataflow.writes(node), self._definitions()
        self.span = self.block[
            min(map(self.block.index, [node, *self.definitions])) : self.block.index(node) + 1
        ]
        self.sums = Names(name for name in self.written if self._is_a_sum(name))
        self.lists = sorted({n.id for n in map(appended, self.inside) if n} - self.written)
        live = dataflow.Liveness(function.body, self.outer).after[node]
        self.kept = sorted(self.written & live - self.sums)
        if not part:
            self._require_separate_rounds()
        self.unfinished = [name for name in self.lists if not self._is_consumed(name)]

    def _definitions(self) -> list[Any]:
        """The statements, such as `sizes = counts.tolist()`, whose values only the loop takes."""
        found, operands = [], list(_operands(self.node.iter))
        for statement in reversed(self.block[: self.block.index(self.node)]):
            if not isinstance(statement, (ast.Assign, ast.AnnAssign, ast.AugAssign, ast.Expr)):
                break
            if (
                (name := assigned(statement))
                and name not in self.outer
                and is_lazy(statement.value)
            ):  # type: ignore[attr-defined]
                others = [use for use in _uses(name, self.function) if use not in operands]
                takers = sum(getattr(each, "id", "") == name for each in operands)
                is_iterator = called(statement.value) in ("zip", "enumerate")  # type: ignore[attr-defined, arg-type]
                if len(others) == 1 and takers and not (is_iterator and takers > 1):
                    found.append(statement)
                    operands += _operands(statement.value)  # type: ignore[attr-defined]
        return found

    def _is_a_sum(self, name: str) -> bool:
        updates = [node for node in self.inside if terms_of(node)[0] == name]
        if len({isinstance(node, ast.AugAssign) for node in updates}) > 1:
            return False
        return sum(1 if isinstance(n, ast.AugAssign) else 2 for n in updates) == len(
            _uses(name, self.node.target, *self.node.body)
        )

    def _require_separate_rounds(self) -> None:
        node, body = self.node, self.node.body
        for each in self.inside:
            if type(each) in _FORBIDDEN:
                raise Obstacle(each, f"it {_FORBIDDEN[type(each)]}")
        if (
            leaving := [each for each in body if dataflow.jumps_out(each, (ast.Break,))]
            or node.orelse
        ):
            raise Obstacle(leaving[0], "it may stop early, or has an `else`")
        if not all(
            isinstance(n, (ast.Name, ast.Tuple, ast.List, ast.Store)) for n in ast.walk(node.target)
        ):
            raise Obstacle(node, "its target is not made of variables")
        carried = dataflow.Liveness(body).before & (
            self.written - dataflow.writes(node.target) - self.sums
        )
        for name in sorted(carried):
            raise Obstacle(_uses(name, *body)[0], f"it carries `{name}` from round to round")
        closures = (
            n
            for n in own_nodes(*self.function.body)
            if isinstance(n, (*dataflow.SCOPES, ast.GeneratorExp)) and n not in self.inside
        )
        for name in sorted(
            self.written.union(self.lists) & (dataflow.reads(*closures) | self.outer)
        ):
            raise Obstacle(_uses(name, node)[0], f"another function can see `{name}`")
        for name in self.lists:
            self._require_private(name)
        simple = (ast.Assign, ast.AugAssign, ast.AnnAssign)
        for each in (
            n
            for n in self.inside
            if isinstance(n, ast.stmt) and not isinstance(n, (*simple, ast.If))
        ):
            if names := dataflow.writes(each).intersection(self.kept):
                raise Obstacle(each, f"`{min(names)}` is read after the loop")

    def _start(self, name: str) -> Any:
        """The one statement that assigns a variable, if it gives it an empty list."""
        stores = [use for use in _uses(name, self.function) if not isinstance(use.ctx, ast.Load)]
        found: Any = [n for n in own_nodes(*self.function.body) if assigned(n) == name]
        fresh = len(stores) == len(found) == 1 and ast.unparse(found[0].value) in _EMPTY
        return found[0] if fresh and name not in dataflow.parameters(self.function) else None

    def _require_private(self, name: str) -> None:
        """Requires that no round can read a list, under any name."""
        nodes = own_nodes(*self.function.body)  # of which the operators are shared
        order: Any = {
            n: place for place, n in enumerate(nodes) if isinstance(n, (ast.expr, ast.stmt))
        }
        around = [
            n
            for n in own_nodes(*self.function.body)
            if isinstance(n, dataflow.LOOPS) and self.node in own_nodes(n)
        ]
        starts: Any = [n for n in order if assigned(n) == name and order[n] < order[self.node]]
        around = [n for n in around if not starts or order[n] > order[starts[-1]]]
        home = starts and next(block for block in blocks(self.function) if starts[-1] in block)
        if not (home and ast.unparse(starts[-1].value) in _EMPTY and self.node in own_nodes(*home)):  # type: ignore[attr-defined]
            raise Obstacle(
                _uses(name, self.node)[0], f"`{name}` is not a new list of this function"
            )
        first, last = (
            max(order.get(n, 0) for n in own_nodes(starts[-1])),
            max(order.get(n, 0) for n in own_nodes(around[0])),
        )
        appends = set(map(appended, order))
        for use in _uses(name, self.function):
            if first < order.get(use, last) <= last and use not in appends:
                raise Obstacle(use, f"it may read `{name}` while that grows")

    def consumers(self, name: str) -> list[Any]:
        nodes: Any = own_nodes(*self.function.body)
        calls = (n for n in nodes if called(n) in _CONSUMERS and n.args)
        plain = (
            n
            for n in calls
            if path(n.func) and (isinstance(n.func, ast.Name) or path(n.func.value) == "torch")
        )
        return [call for call in plain if getattr(call.args[0], "id", "") == name]

    def _is_consumed(self, name: str) -> bool:
        """Whether no list is needed, since only functions such as `stack` take it."""
        start, later = (
            self._start(name),
            list(own_nodes(*self.block[self.block.index(self.node) + 1 :])),
        )
        taken = [call for call in self.consumers(name) if call in later]
        accounted = 1 + len(_uses(name, self.node)) + len(taken)
        return (
            start in self.block
            and name not in self.outer
            and accounted == len(_uses(name, self.function))
        )

    @property
    def iterables(self) -> Names:
        """The variables that it goes through or counts with, if its function never assigns them."""
        names = (each.id for each in _operands(self.node.iter) if isinstance(each, ast.Name))
        return Names(names) - dataflow.writes(*self.function.body)

    @property
    def ends_its_function(self) -> bool:
        """Whether nothing follows it, but to return variables. Python can then fill its lists."""
        rest: Any = self.block[self.block.index(self.node) + 1 :]
        kinds = ast.Return, ast.Name, ast.Constant, ast.Tuple, ast.Load
        returns = len(rest) < 2 and all(isinstance(n, kinds) for n in own_nodes(*rest))
        return self.block is self.function.body and returns

    def separated(self) -> list[ast.stmt]:
        """The span, less the work before its first `tolist()`, which becomes a statement."""
        first: Any = self.span[0]
        if (
            first is not self.node
            and called(first.value) == "tolist"
            and not path(first.value.func)
        ):
            before, read = statements(f"{(name := fresh_name())} = 0\n{name}", first)
            before.value, first.value.func.value = first.value.func.value, read.value
            self.block.insert(self.block.index(first), before)
        return self.span
