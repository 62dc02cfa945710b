"""Finds the `try` statements that would catch an error in the data.

A compiled graph raises outside them, so what may raise there has to run in eager.
"""

import ast
import functools
import linecache
from collections.abc import Iterable

from nzpass.report import Location

_CAUGHT = {
    *("RuntimeError", "IndexError", "LookupError", "ZeroDivisionError", "ArithmeticError"),
    *("AssertionError", "ValueError", "Exception", "BaseException"),
}
_FUNCTIONS = (ast.FunctionDef, ast.AsyncFunctionDef)


def catches(stack: Iterable[Location]) -> bool:
    return any(
        where.line in _guarded_lines("".join(linecache.getlines(where.file))) for where in stack
    )


@functools.lru_cache(maxsize=64)
def _guarded_lines(source: str) -> set[int]:
    try:
        tree = ast.parse(source)
    except SyntaxError:  # the file has changed, or is a notebook's cell with magics
        return set()
    lines: set[int] = set()
    for node in ast.walk(tree):  # outer statements come first
        if isinstance(node, ast.Try) and any(map(_is_wide_enough, node.handlers)):
            lines.update(_lines(node.body))
        elif isinstance(node, _FUNCTIONS):
            lines.difference_update(_lines(node.body))
    return lines


def _lines(body: list[ast.stmt]) -> range:
    return range(body[0].lineno, (body[-1].end_lineno or 0) + 1)


def _is_wide_enough(handler: ast.ExceptHandler) -> bool:
    return handler.type is None or any(
        getattr(name, "id", None) in _CAUGHT for name in ast.walk(handler.type)
    )
