"""Writes a comprehension as a loop that appends, and other work on lists in one spelling."""

import ast
from collections.abc import Collection
from typing import Any

from nzpass.capture.loops.analysis import assigned, blocks
from nzpass.capture.loops.containers import called, path
from nzpass.capture.syntax import dataflow
from nzpass.capture.syntax.source import fresh_name, statements


def _first(holder: Any, field: Any) -> tuple[Any, Any] | None:
    """Where the comprehension is that an expression evaluates before it calls anything."""
    node = holder[field] if isinstance(holder, list) else getattr(holder, field)
    if isinstance(node, ast.ListComp):
        return holder, field
    if (
        called(node) == "sum"
        and path(node.func) == "sum"
        and node.args
        and isinstance(node.args[0], ast.GeneratorExp)
    ):
        return (
            (node.args, 0)
            if all(isinstance(each, ast.Constant) for each in node.args[1:])
            else None
        )
    places: list[tuple[Any, Any]] = []
    if isinstance(node, ast.Call):
        places = [(node, "func"), *((node.args, n) for n in range(len(node.args)))]
    elif isinstance(node, ast.BinOp):
        places = [(node, "left"), (node, "right")]
    elif isinstance(node, (ast.Attribute, ast.Subscript, ast.UnaryOp)):
        places = [(node, "operand" if isinstance(node, ast.UnaryOp) else "value")]
    elif isinstance(node, ast.Tuple):
        places = [(node.elts, n) for n in range(len(node.elts))]
    for holder, field in places:
        child = holder[field] if isinstance(holder, list) else getattr(holder, field)
        if not (path(child) or isinstance(child, ast.Constant)):
            return _first(holder, field)
    return None


def as_loops(function: ast.FunctionDef, lines: Collection[int] | None = None) -> None:
    """Rewrites those that start on `lines`, or else all."""
    _spell_lists(function)
    for block in blocks(function):
        for statement in list(block):
            named = isinstance(statement, ast.AugAssign) and isinstance(statement.target, ast.Name)
            plain = named or isinstance(
                statement, (ast.Assign, ast.AnnAssign, ast.Return, ast.Expr)
            )
            if not (plain and (place := _first(statement, "value"))):
                continue
            holder, field = place
            node = holder[field] if isinstance(holder, list) else getattr(holder, field)
            scopes = any(isinstance(n, (ast.Lambda, ast.NamedExpr)) for n in ast.walk(node))
            if len(node.generators) == 1 and not scopes and (lines is None or node.lineno in lines):
                own = assigned(statement) if holder is statement else ""
                caught = any(
                    isinstance(each, (ast.Try, ast.Global, ast.Nonlocal))
                    for each in ast.walk(function)
                )
                own = (
                    ""
                    if caught or own in dataflow.reads(node) | dataflow.captured(function)
                    else own
                )
                made, name = _loop(node, own)
                holder.__setitem__(field, name) if isinstance(holder, list) else setattr(
                    holder, field, name
                )
                block[block.index(statement) : block.index(statement) + bool(own)] = made


def _loop(node: Any, target: str) -> tuple[list[ast.stmt], ast.expr]:
    (generator,), name = node.generators, fresh_name()
    own = dataflow.writes(generator.target)
    for each in (
        n for part in (generator.target, node.elt, *generator.ifs) for n in ast.walk(part)
    ):
        if isinstance(each, ast.Name) and each.id in own:
            each.id = f"{name}_{each.id}"
    name = target or name
    start, loop, result = statements(f"{name} = []\nfor _ in 0: {name}.append(0)\n{name}", node)
    loop.target, loop.iter, loop.end_lineno = generator.target, generator.iter, node.end_lineno
    loop.body[0].value.args = [node.elt]
    for test in reversed(generator.ifs):
        loop.body = [ast.copy_location(ast.If(test, loop.body, []), test)]
    return [start, loop], result.value


def _spell_lists(function: ast.FunctionDef) -> None:
    """For a variable that only ever has a list, `+= [x]` is an append, and its truth its length."""
    for block in blocks(function):
        block[:] = [each for statement in block for each in _one_by_one(statement)]
    nodes: Any = [node for block in blocks(function) for node in block]
    new = [node for node in nodes if assigned(node) and ast.unparse(node.value) == "[]"]
    grown = [
        n
        for n in nodes
        if isinstance(n, ast.AugAssign)
        and isinstance(n.op, ast.Add)
        and isinstance(n.value, ast.List)
    ]
    known = {node.target for node in grown} | {n for each in new for n in ast.walk(each)}
    stores = (n for n in ast.walk(function) if isinstance(n, ast.Name) and n not in known)
    shared = (n.names for n in ast.walk(function) if isinstance(n, (ast.Global, ast.Nonlocal)))
    others = dataflow.writes(*stores).union(dataflow.parameters(function), *shared)
    lists = set(map(assigned, new)) - others
    for block in blocks(function):
        for place, node in enumerate(block):
            name = path(node.target) if node in grown else None  # type: ignore[attr-defined]
            if name in lists and len(items := node.value.elts) == 1:  # type: ignore[attr-defined]
                if not isinstance(items[0], ast.Starred):
                    (block[place],) = statements(f"{name}.append(0)", node)
                    block[place].value.args = items  # type: ignore[attr-defined]
            elif isinstance(node, ast.If) and ast.unparse(node.test).removeprefix("not ") in lists:
                *negation, name = ast.unparse(node.test).split()
                node.test = statements(f"{''.join(negation)} len({name})".strip(), node.test)[
                    0
                ].value


def _one_by_one(node: Any) -> list[ast.stmt]:
    """`a, b = [], []` as two statements."""
    sides = (*node.targets, node.value) if isinstance(node, ast.Assign) else ()
    if len(sides) != 2 or not all(isinstance(side, ast.Tuple) for side in sides):
        return [node]
    names, values = (side.elts for side in sides)  # type: ignore[attr-defined]
    plain = len(names) == len(values) and all(isinstance(name, ast.Name) for name in names)
    plain &= not any(isinstance(each, ast.Starred) for each in values)
    if not (plain and "[]" in map(ast.unparse, values)) or dataflow.reads(
        *values
    ) & dataflow.writes(node):
        return [node]
    return [ast.copy_location(ast.Assign([n], v), node) for n, v in zip(names, values, strict=True)]
