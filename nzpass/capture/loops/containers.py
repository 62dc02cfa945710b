"""Guesses which of a function's variables hold Python's containers.

Dynamo compiles anew for each length of a list, and for each index into one, so Python should handle
those that change from round to round. A wrong guess costs time, and changes no result.
"""

import ast
import inspect
from collections.abc import Collection, Mapping, MutableSequence, MutableSet, Sequence
from typing import Any

from torch import nn

from nzpass.capture.syntax import dataflow

_TYPES = (
    MutableSequence,
    tuple,
    Mapping,
    MutableSet,
    nn.ModuleList,
    nn.ModuleDict,
    nn.Sequential,
    nn.ParameterList,
    nn.ParameterDict,
)
_DISPLAYS = (ast.List, ast.Dict, ast.Set, *dataflow.COMPREHENSIONS)
_MAKERS = {
    *("list", "dict", "set", "tuple", "sorted", "defaultdict", "OrderedDict", "Counter", "deque"),
    *("zip", "map", "enumerate", "reversed", "tolist", "unbind", "split", "chunk"),
}
_EMPTY = ("[]", "{}", "set()", "list()", "dict()")
_GROWERS = {"append", "extend", "insert", "appendleft", "setdefault"}


def path(node: ast.AST) -> str | None:
    """The text of a variable, or of a chain of its attributes."""
    if isinstance(node, ast.Attribute):
        return (owner := path(node.value)) and f"{owner}.{node.attr}"
    return node.id if isinstance(node, ast.Name) else None


def called(node: ast.AST) -> str:
    """The last name of what a call calls."""
    function = node.func if isinstance(node, ast.Call) else None
    return getattr(function, "id", getattr(function, "attr", ""))


class Containers:
    """`values` has the variables at the function's start, and Python runs the `loops`."""

    def __init__(
        self, function: ast.FunctionDef, values: Mapping[str, Any], loops: Collection[ast.AST]
    ) -> None:
        self._values, self._made = values, set[str]()
        self.varying = dataflow.changing(*loops)  # the variables that change from round to round
        self.growing = set[str]()  # the containers whose length depends on the number of rounds
        assignments = [n for n in dataflow.own_nodes(*function.body) if isinstance(n, ast.Assign)]
        for target, value in (pair for node in assignments for pair in _pairs(node)):
            if (name := path(target)) and self.is_container(value):
                self._made.add(name)
                # One that starts empty is there to be filled, perhaps by another function.
                if value in loops or called(value) == "tolist" or ast.unparse(value) in _EMPTY:
                    self.growing.add(name)
        for node in dataflow.own_nodes(*loops):
            self.growing.update(filter(None, map(path, self._changed(node, node in loops))))
        for target, value in (pair for node in assignments for pair in _pairs(node)):
            if self.is_container(value) and self.growing & set(map(path, ast.walk(value))):
                self.growing.update(filter(None, [path(target)]))

    def _changed(self, node: ast.AST, is_loop: bool) -> Sequence[ast.AST]:
        """The containers that a node in a loop changes, or from which a loop takes its length."""
        if isinstance(node, ast.Call) and isinstance(node.func, ast.Attribute):
            owner = node.func.value
            owner = owner.value if isinstance(owner, ast.Subscript) else owner
            return [owner] * (
                called(node) in _GROWERS
                or (called(node) in ("add", "update", "pop") and self.is_container(owner))
            )
        found: list[ast.AST] = []
        if isinstance(node, ast.Subscript) and not isinstance(node.ctx, ast.Load):
            found = [node.value]
        elif isinstance(node, ast.AugAssign):
            found = [node.target]
        elif is_loop and not isinstance(node, ast.While):
            iterables = (each.iter for each in getattr(node, "generators", [node]))
            found = [part for each in iterables for part in ast.walk(each) if path(part)]
        return [each for each in found if self.is_container(each)]

    def note_alias(self, name: str, source: ast.expr) -> None:
        self._made.update([name] * self.is_container(source))
        self.growing.update([name] * (path(source) in self.growing))
        self.varying |= {name} if path(source) in self.varying else dataflow.NONE

    def is_container(self, node: ast.AST) -> bool:
        if isinstance(node, ast.BinOp):
            return self.is_container(node.left) or self.is_container(node.right)
        if isinstance(node, ast.Subscript):
            return isinstance(node.slice, ast.Slice) and self.is_container(node.value)
        if isinstance(node, ast.Call) and called(node) in ("values", "keys", "items", "copy"):
            return self.is_container(getattr(node.func, "value", node.func))
        if (name := path(node)) is None:
            return isinstance(node, _DISPLAYS) or called(node) in _MAKERS
        return name in self._made or name in self.growing or isinstance(self._value(name), _TYPES)

    def _value(self, name: str) -> Any:
        """The value of a path at the function's start, found without running any property."""
        first, *attributes = name.split(".")
        value = self._values.get(first)
        for attribute in attributes:
            children = dict(value.named_children()) if isinstance(value, nn.Module) else {}
            value = inspect.getattr_static(value, attribute, children.get(attribute))
        return value


def _pairs(node: ast.Assign) -> list[tuple[ast.expr, ast.expr]]:
    target, value = node.targets[0], node.value
    if isinstance(target, ast.Tuple) and isinstance(value, ast.Tuple):
        return list(zip(target.elts, value.elts, strict=False))
    return [(target, value)]
