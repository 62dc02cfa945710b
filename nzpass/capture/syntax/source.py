"""Finds the syntax tree of a code object, and compiles changed trees in its place."""

from __future__ import annotations
import __future__

import ast
import copy
import dis
import functools
import inspect
import itertools
import linecache
import sys
import types
from collections.abc import Iterator
from dataclasses import dataclass
from typing import Any

from nzpass._torch.bytecode import CodeMap, codes_in
from nzpass.capture.syntax import dataflow

PREFIX = "_nzpass_"  # of every name that is generated

_NAME = f"{PREFIX}function"
_SUSPENDS = inspect.CO_GENERATOR | inspect.CO_COROUTINE | inspect.CO_ASYNC_GENERATOR
_INSPECTS = {"locals", "vars", "eval", "exec", "dir"}
# A call's form depends on whether the module imports the name, which a part of it does not show.
_INCIDENTAL = ("PUSH_NULL", "PRECALL", "EXTENDED_ARG", "NOP")

_numbers = itertools.count()
_generated = CodeMap()  # the source of each function that has no text


class Unavailable(Exception):
    """Says why a function cannot be rewritten."""


@dataclass
class Source:
    code: types.CodeType
    function: ast.FunctionDef
    owner: str  # the class around it, which mangles its private names

    @property
    def variables(self) -> set[str]:
        """From Python 3.12, the code also lists those of comprehensions, which are their own."""
        bound = dataflow.parameters(self.function) | dataflow.writes(*self.function.body)
        return {*bound.intersection(_listed(self.code)), *self.code.co_freevars}

    def compiled(self, function: ast.FunctionDef) -> types.CodeType:
        """The code of `function`, with this one's free variables and file."""
        function = copy.copy(function)
        function.name, function.decorator_list = _NAME, []
        (scope,) = statements(
            f"def {PREFIX}scope({', '.join(self.code.co_freevars)}): pass", function
        )
        scope.body = [function]
        if self.owner:
            (owner,) = statements(f"class {self.owner}: pass", function)
            owner.body, scope = [scope], owner
        module = ast.fix_missing_locations(ast.Module([scope], []))
        flags = self.code.co_flags & __future__.annotations.compiler_flag
        whole = compile(module, self.code.co_filename, "exec", flags, dont_inherit=True)
        return next(code for code in codes_in(whole) if code.co_name == _NAME)

    def named(self, code: types.CodeType) -> types.CodeType:
        """`code` under this function's name, for tracebacks."""
        names = {n: getattr(self.code, n) for n in ("co_name", "co_qualname") if hasattr(code, n)}
        return code.replace(**names)

    def register(self, code: types.CodeType, function: ast.FunctionDef | ast.Lambda) -> None:
        _generated[code] = Source(code, as_definition(function), self.owner)


def register_copy(code: types.CodeType, copy: types.CodeType) -> None:
    if code in _generated:
        _generated[copy] = _generated[code]


def _listed(code: types.CodeType) -> tuple[str, ...]:
    return code.co_varnames + code.co_cellvars + code.co_freevars


def fresh_name() -> str:
    return f"{PREFIX}{next(_numbers)}"


def statements(text: str, place: ast.AST) -> list[Any]:
    """Generated statements, on the line of `place`."""
    body = ast.parse(text).body
    for statement in body:
        for node in ast.walk(statement):
            node.lineno = node.end_lineno = place.lineno  # type: ignore[attr-defined]
            node.col_offset = node.end_col_offset = 0  # type: ignore[attr-defined]
    return body


def source_of(code: types.CodeType) -> Source:
    """A tree of its own, which is known to compile to `code`."""
    if code.co_flags & _SUSPENDS:
        raise Unavailable("it is a generator")
    loads = (each for part in codes_in(code) for each in dis.get_instructions(part))
    if names := {
        each.argval
        for each in loads
        if (each.opname == "LOAD_GLOBAL" and each.argval in _INSPECTS)
        or each.argval in ("_getframe", "currentframe")
    }:
        raise Unavailable(f"it looks at its own frame, with {min(names)}")
    if code in _generated:
        known = _generated[code]
        return Source(code, copy.deepcopy(known.function), known.owner)
    for node, owner in functions_of(code.co_filename):
        first = min(n.lineno for n in (node, *getattr(node, "decorator_list", ())))
        if (first, getattr(node, "name", "<lambda>")) == (code.co_firstlineno, code.co_name):
            source = Source(code, as_definition(copy.deepcopy(node)), owner)
            if _instructions(source.compiled(source.function)) == _instructions(code):
                if any(name.startswith(f"_{owner.lstrip('_')}__") for name in _listed(code)):
                    raise Unavailable("it has a variable with a private name")
                return _with_explicit_super(source)
    raise Unavailable("its source is not available, or has changed")


def as_definition(node: ast.FunctionDef | ast.Lambda) -> ast.FunctionDef:
    (function,) = statements("def function(): pass", node)
    body = node.body
    function.body = body if isinstance(body, list) else [ast.copy_location(ast.Return(body), body)]
    function.args = copy.copy(node.args)
    function.args.defaults, function.args.kw_defaults = [], [None] * len(node.args.kwonlyargs)
    return function


def functions_of(file: str) -> list[tuple[ast.FunctionDef | ast.Lambda, str]]:
    """The functions in a file, each with the name of the class that it is in."""
    return _functions("".join(linecache.getlines(file)))


@functools.lru_cache(maxsize=8)
def _functions(text: str) -> list[tuple[ast.FunctionDef | ast.Lambda, str]]:
    def walk(node: ast.AST, owner: str) -> Iterator[Any]:
        if isinstance(node, (ast.FunctionDef, ast.Lambda)):
            yield node, owner
        for child in ast.iter_child_nodes(node):
            yield from walk(child, node.name if isinstance(node, ast.ClassDef) else owner)

    try:
        return list(walk(ast.parse(text), ""))
    except SyntaxError:  # the file has changed, or is a notebook's cell with magics
        return []


def _instructions(code: types.CodeType) -> list[Any]:
    every = list(dis.get_instructions(code))
    # Python 3.10 loads a nested function's qualified name, which holds those around it.
    names = {a.offset for a, b in itertools.pairwise(every) if b.opname == "MAKE_FUNCTION"}
    names = names if sys.version_info < (3, 11) else set()
    kept = [each for each in every if each.opname not in _INCIDENTAL and each.offset not in names]

    def argument(each: dis.Instruction) -> Any:
        if each.opcode in (*dis.hasjrel, *dis.hasjabs):
            return sum(other.offset < each.argval for other in kept)
        return _instructions(each.argval) if inspect.iscode(each.argval) else repr(each.argval)

    return [(each.opname.replace("METHOD", "ATTR"), argument(each)) for each in kept]


def _with_explicit_super(source: Source) -> Source:
    """A bare super() takes the first argument of whichever function it has been moved to."""
    pending: list[ast.AST] = list(source.function.body)
    while pending and "__class__" in source.code.co_freevars:
        node = pending.pop()
        if isinstance(node, ast.Call) and ast.unparse(node) == "super()":
            node.args = statements(f"__class__, {source.code.co_varnames[0]}", node)[0].value.elts
        elif not isinstance(node, (ast.FunctionDef, ast.ClassDef, ast.Lambda)):
            pending += ast.iter_child_nodes(node)
    return source
