"""Writes a comprehension as a loop, so that it can be flattened like one."""

import ast
from collections.abc import Collection
from typing import Any

from nzpass.capture.loops.analysis import blocks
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


def as_loops(function: ast.FunctionDef, lines: Collection[int] | None = None) -> set[int]:
    """Rewrites those that start on `lines`, or else all. Gives the lines of their conditions."""
    conditions = set[int]()
    for block in blocks(function):
        block[:] = [each for statement in block for each in _one_by_one(statement)]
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
                made, name = _loop(node)
                conditions.update(test.lineno for test in node.generators[0].ifs)
                holder.__setitem__(field, name) if isinstance(holder, list) else setattr(
                    holder, field, name
                )
                block[block.index(statement) : block.index(statement)] = made
    return conditions


def _loop(node: Any) -> tuple[list[ast.stmt], ast.expr]:
    (generator,), name = node.generators, fresh_name()
    own = dataflow.writes(generator.target)
    for each in (
        n for part in (generator.target, node.elt, *generator.ifs) for n in ast.walk(part)
    ):
        if isinstance(each, ast.Name) and each.id in own:
            each.id = f"{name}_{each.id}"
    start, loop, result = statements(f"{name} = []\nfor _ in 0: {name}.append(0)\n{name}", node)
    loop.target, loop.iter, loop.end_lineno = generator.target, generator.iter, node.end_lineno
    loop.body[0].value.args = [node.elt]
    for test in reversed(generator.ifs):
        loop.body = [ast.copy_location(ast.If(test, loop.body, []), test)]
    return [start, loop], result.value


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
