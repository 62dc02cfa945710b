"""Rewrites a loop so that Dynamo traces its body once, for all rounds.

    means = []                           means = []
    for k in labels.unique():            def body(k):
        kept = x[labels == k]                kept = x[labels == k]
        if not len(kept): continue           if not len(kept): return
        means.append(kept.mean())            rounds.collect(0, kept.mean())
    return torch.stack(means)            means = rounds.run(labels.unique(), body, ...)[0]
                                         return rounds.consumed(torch.stack, means)

The text has to show that no variable passes from one round to the next, other than a list that is
appended to and a sum. The trace then shows the same of objects, and the pass of tensors.
"""

import ast
from collections.abc import Callable
from typing import Any

from nzpass.capture.loops.analysis import Loop, appended, assigned, is_lazy, terms_of
from nzpass.capture.syntax import dataflow
from nzpass.capture.syntax.dataflow import Names
from nzpass.capture.syntax.source import PREFIX, fresh_name, statements

ROUNDS = f"{PREFIX}rounds"
IMPORT = f"from nzpass.capture.loops import rounds as {ROUNDS}"


def flatten(loop: Loop, file: str, escape: bool) -> None:
    """Lists `escape` if the whole function does more with them than join or add their items."""
    node, slots, found, after = loop.node, [*loop.lists, *loop.kept], fresh_name(), list[str]()
    consumers = [
        call for name in loop.lists if name not in loop.unfinished for call in loop.consumers(name)
    ]
    after += [f"{name} = {ROUNDS}.last({found}[{slots.index(name)}])" for name in loop.kept]
    after += [
        f"{name} = {found}[{slots.index(name)}]"
        for name in loop.lists
        if name not in loop.unfinished
    ]

    terms = {name: list[str]() for name in sorted(loop.sums)}
    in_place = {terms_of(n)[0] for n in loop.inside if isinstance(n, ast.AugAssign)}

    def call_of(text: str, item: ast.expr, place: ast.AST) -> Any:
        (call,) = statements(f"{ROUNDS}.{text}", place)
        call.value.args[1] = item
        return call

    def collecting(name: str, item: ast.expr, place: ast.AST) -> Any:
        is_kept = name in (*loop.unfinished, *loop.kept)
        escapes = is_kept and (escape or name in loop.kept)
        return call_of(f"collect({slots.index(name)}, 0, {is_kept}, {escapes})", item, place)

    def rewritten(statement: Any) -> list[ast.stmt]:
        if (name := getattr(appended(statement), "id", "")) in loop.lists:
            return [collecting(name, statement.value.args[0], statement)]
        (name, own), made = terms_of(statement), []
        for sign, term in own if name in loop.sums else ():
            terms[name].append(f"({found}[{len(slots)}], {1 if isinstance(sign, ast.Add) else -1})")
            made.append(call_of(f"add({len(slots)}, 0)", term, statement))
            slots.append("")
        written = dataflow.NONE if dataflow.blocks_of(statement) else dataflow.writes(statement)
        values = {n: statements(n, statement)[0].value for n in loop.kept if n in written}
        return made or [statement, *(collecting(*each, statement) for each in values.items())]

    plain = ", ".join(sorted(dataflow.writes(node.target) - _wrap_lookups(loop)))
    text = f"def {found}_body({found}_item): pass\n_ = {found}_item\n"
    body, unpacking, check = statements(f"{text}{ROUNDS}.require_plain({plain})", node)
    unpacking.targets = [node.target]
    body.body = _mapped([unpacking, check, *_returning(node.body)], rewritten)
    for name, own in terms.items():
        after.append(f"{name} = {ROUNDS}.added({name}, [{', '.join(own)}], {name in in_place})")
    sums = "".join(f"{name}, " for name in sorted(loop.sums))
    where = f"{file!r}, {node.lineno}"
    run = f"{found} = {ROUNDS}.run(0, {found}_body, {where}, {len(slots)}, ({sums}))"
    made = statements("\n".join([run, *after]), node)
    made[0].value.args[0] = _lazily(node.iter)
    for definition in loop.definitions:
        definition.value = _lazily(definition.value)
    for call in consumers:
        call.func, call.args = (
            statements(f"{ROUNDS}.consumed", call)[0].value,
            [call.func, *call.args],
        )
    place = loop.block.index(node)
    if loop.unfinished:
        lists = ", ".join(f"({name}, {found}[{slots.index(name)}])" for name in loop.unfinished)
        result = ast.unparse(getattr(loop.block[-1], "value", None) or ast.Constant(None))
        loop.block[place + 1 :] = statements(
            f"return {ROUNDS}.Unfinished({result}, [{lists}])", node
        )
    loop.block[place : place + 1] = [body, *made]


def _wrap_lookups(loop: Loop) -> Names:
    """Has `experts[e]` give a member, where it is only called. Gives the names that are."""
    calls = [node for node in loop.inside if isinstance(node, ast.Call)]
    functions = [call.func for call in calls]
    loads = (
        n for n in ast.walk(loop.node) if isinstance(n, ast.Name) and isinstance(n.ctx, ast.Load)
    )
    only_called = loop.written.difference(loop.kept, (n.id for n in loads if n not in functions))
    holders = [(call, "func") for call in calls]
    holders += [(n, "value") for n in loop.inside if assigned(n) in only_called]  # type: ignore[misc]
    for holder, field in holders:
        old = getattr(holder, field)
        if isinstance(old, ast.Subscript) and getattr(old.slice, "id", "") in loop.written:
            setattr(holder, field, new := statements(f"{ROUNDS}.looked_up()", old)[0].value)
            new.args = [old.value, old.slice]
    return only_called


def _lazily(node: Any) -> Any:
    if not is_lazy(node):
        return node
    owner, name = (
        (node.func.value, node.func.attr)
        if isinstance(node.func, ast.Attribute)
        else (node.func, "")
    )
    call = statements(f"{ROUNDS}.lazily(0, {name!r})", node)[0].value
    call.args, call.keywords = [owner, call.args[1], *map(_lazily, node.args)], node.keywords
    return call


def _mapped(body: list[ast.stmt], rewritten: Callable[[Any], list[ast.stmt]]) -> list[ast.stmt]:
    for block in (block for statement in body for block in dataflow.blocks_of(statement)):
        block[:] = _mapped(block, rewritten)
    return [new for statement in body for new in rewritten(statement)]


def _returning(body: list[ast.stmt]) -> list[ast.stmt]:
    """A loop's body, with a `return` for each `continue` of its own."""
    for node in body:
        for block in (
            b
            for b in dataflow.blocks_of(node)
            if not (isinstance(node, dataflow.LOOPS) and b is node.body)
        ):
            block[:] = _returning(block)
    return [
        ast.copy_location(ast.Return(None), n) if isinstance(n, ast.Continue) else n for n in body
    ]
