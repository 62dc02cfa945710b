"""Which variables a piece of a function reads and writes, and which are read again later."""

import ast
import re
from collections.abc import Iterable, Iterator, Sequence
from typing import Any

Names = frozenset[str]
NONE = Names()

LOOPS = (ast.For, ast.While)
COMPREHENSIONS = (ast.ListComp, ast.SetComp, ast.DictComp, ast.GeneratorExp)
SCOPES = (ast.FunctionDef, ast.AsyncFunctionDef, ast.ClassDef, ast.Lambda)


class Block(ast.stmt):
    """Statements that have been set apart, and run as if they stood in its place."""

    _fields = ("body",)
    body: list[ast.stmt]

    @classmethod
    def of(cls, body: list[ast.stmt], place: ast.AST) -> Any:
        block = ast.copy_location(cls(), place)
        block.body = body
        return block


def own_nodes(*roots: ast.AST) -> Iterator[ast.AST]:
    """All the nodes, but for the bodies of nested functions and classes."""
    pending = list(reversed(roots))
    while pending:
        yield (node := pending.pop())
        if isinstance(node, SCOPES):
            given: Any = getattr(node, "args", None)
            defaults = [*given.defaults, *given.kw_defaults] if given else node.bases  # type: ignore[union-attr]
            pending += reversed([*getattr(node, "decorator_list", ()), *filter(None, defaults)])
        elif not isinstance(node, (ast.Name, ast.Constant)):
            pending += reversed(list(ast.iter_child_nodes(node)))


def blocks_of(statement: ast.AST) -> list[list[ast.stmt]]:
    if isinstance(statement, SCOPES):
        return []
    owners = [statement, *getattr(statement, "handlers", ()), *getattr(statement, "cases", ())]
    found = (
        getattr(owner, name, None) for owner in owners for name in ("body", "orelse", "finalbody")
    )
    return [block for block in found if block]


def reads(*roots: ast.AST) -> Names:
    """The variables that nodes or their nested scopes read, but for a comprehension's own."""
    found = set[str]()
    for node in roots:
        inner = reads(*ast.iter_child_nodes(node))
        if isinstance(node, COMPREHENSIONS):
            own = writes(*(each.target for each in node.generators))
            inner = inner - own | reads(node.generators[0].iter)
        elif isinstance(node, ast.Name) and not isinstance(node.ctx, ast.Store):
            inner = Names([node.id])
        elif isinstance(node, ast.AugAssign):
            inner |= writes(node.target)
        elif isinstance(node, ast.Nonlocal):
            inner = Names(node.names)
        found |= inner
    return Names(found)


def parameters(function: ast.FunctionDef | ast.Lambda) -> Names:
    given = function.args
    every = (*given.posonlyargs, *given.args, *given.kwonlyargs, given.vararg, given.kwarg)
    return Names(each.arg for each in every if each)


def writes(*roots: ast.AST) -> Names:
    """The variables that it may assign or delete, but for a comprehension's own."""
    nodes, found = list(own_nodes(*roots)), set[str]()
    loops = (node for node in nodes if isinstance(node, ast.comprehension))
    own = {part for loop in loops for part in ast.walk(loop.target)}
    for node in nodes:
        if isinstance(node, ast.Name) and not isinstance(node.ctx, ast.Load):
            found.update([node.id] * (node not in own))
        elif isinstance(node, ast.alias):
            found.add((node.asname or node.name).partition(".")[0])
        elif isinstance(name := getattr(node, "name", getattr(node, "rest", None)), str):
            found.add(name)  # of a definition, a handler or a pattern
    return Names(found)


def changing(*loops: ast.AST) -> Names:
    """The variables that differ from round to round, with those of comprehensions."""
    targets = (node.target for node in own_nodes(*loops) if isinstance(node, ast.comprehension))
    return writes(*loops) | writes(*targets)


def mutated(*roots: ast.AST) -> Names:
    """The variables whose tensors it may write to, as far as its text shows."""
    found = set[str]()
    for node in own_nodes(*roots):
        target: Any = node.target if isinstance(node, ast.AugAssign) else None
        if (isinstance(node, ast.Subscript) and isinstance(node.ctx, ast.Store)) or (
            isinstance(node, ast.Attribute) and re.fullmatch(r".*[^_]_", node.attr)
        ):
            target = node.value
        while isinstance(target, ast.Subscript):
            target = target.value
        found.update([target.id] if isinstance(target, ast.Name) else [])
    return Names(found)


def binds(statement: ast.stmt) -> Names:
    """The variables that are sure to have a new value after a statement."""
    if isinstance(statement, ast.If):
        return all_bound(statement.body) & all_bound(statement.orelse)
    targets = statement.targets if isinstance(statement, ast.Assign) else ()
    return writes(
        *(t for t in targets if not any(isinstance(n, ast.NamedExpr) for n in ast.walk(t)))
    )


def all_bound(block: Iterable[ast.stmt]) -> Names:
    return NONE.union(*map(binds, block))


def captured(function: ast.FunctionDef) -> Names:
    """The variables that a closure, which may be called at any time, can read or write."""
    inner = (n for n in own_nodes(*function.body) if isinstance(n, (*SCOPES, ast.GeneratorExp)))
    return reads(*inner)


def deleted(*roots: ast.AST) -> Names:
    """The variables that may lose their values."""
    nodes = list(own_nodes(*roots))
    caught = (node.name for node in nodes if isinstance(node, ast.ExceptHandler) and node.name)
    return writes(*(node for node in nodes if isinstance(node, ast.Delete))).union(caught)


def unstable(function: ast.FunctionDef) -> Names:
    """The variables that an expression may assign, and those that may be read with no value."""
    found = set(Liveness(function.body).before & writes(*function.body) - parameters(function))
    for node in ast.walk(function):
        if isinstance(node, (ast.Nonlocal, ast.Global)):
            found.update(node.names)
        elif isinstance(node, ast.NamedExpr):
            found.add(node.target.id)
    return deleted(*function.body).union(found)


def jumps_out(
    node: ast.AST, kinds: tuple[type, ...] = (ast.Return, ast.Break, ast.Continue)
) -> bool:
    """Whether it has a statement of one of these kinds that leaves it."""
    if isinstance(node, LOOPS):
        inside = tuple(kind for kind in kinds if kind is ast.Return)
        return any(jumps_out(s, inside) for s in node.body) or any(
            jumps_out(s, kinds) for s in node.orelse
        )
    return isinstance(node, kinds) or any(jumps_out(s, kinds) for b in blocks_of(node) for s in b)


class Liveness:
    """`after` has, for each statement, the variables whose values may be read after it."""

    def __init__(self, body: Sequence[ast.stmt], always: Names = NONE) -> None:
        self.after: dict[ast.stmt, Names] = {}
        self.before = self._block(body, always, (NONE, NONE), always)

    def _block(
        self, body: Sequence[ast.stmt], live: Names, jumps: tuple[Names, Names], always: Names
    ) -> Names:
        """`jumps` has what is live after a break and after a continue."""
        for statement in reversed(body):
            self.after[statement] = live = live | always
            live = self._statement(statement, live, jumps, always)
        return live | always

    def _statement(
        self, node: ast.stmt, live: Names, jumps: tuple[Names, Names], always: Names
    ) -> Names:
        if isinstance(node, Block):
            return self._block(node.body, live, jumps, always)
        if isinstance(node, ast.If):
            return reads(node.test).union(
                *(self._block(b, live, jumps, always) for b in (node.body, node.orelse))
            )
        if isinstance(node, LOOPS):
            each_round = node.target if isinstance(node, ast.For) else node.test
            set_anew = writes(node.target) if isinstance(node, ast.For) else NONE
            head = self._block(node.orelse, live, jumps, always) | reads(each_round)
            for _ in range(2):  # the second time, with what the next round reads
                head |= self._block(node.body, head, (live, head), always) - set_anew
            return head | reads(node.iter) if isinstance(node, ast.For) else head
        if isinstance(node, ast.With):  # it may swallow an exception from anywhere
            return reads(*node.items) | self._block(node.body, live, jumps, always | live)
        if blocks := blocks_of(node):
            always = always.union(live, *jumps, reads(node))
            return always.union(*(self._block(block, live, jumps, always) for block in blocks))
        if isinstance(node, (ast.Break, ast.Continue)):
            return jumps[isinstance(node, ast.Continue)]
        return reads(node) | (
            NONE if isinstance(node, (ast.Return, ast.Raise)) else live - binds(node)
        )
