"""Replaces attributes of torch for the length of a compile. `patches` has the table."""

from __future__ import annotations

import contextlib
import dataclasses
import functools
import sys
from collections.abc import Callable, Collection, Iterator, Sequence
from dataclasses import dataclass
from typing import Any

from torch._dynamo.convert_frame import compile_lock

from nzpass._torch import NEWEST, VERSION

TABLE: list[Patch] = []


@dataclass
class Patch:
    """`replacement` takes torch's own attribute, and any arguments that the patch is given.

    If it `wraps` a function, it is called in that one's place, with the call's arguments after
    those. Otherwise it returns the new attribute. Its docstring describes the fault.
    """

    targets: Sequence[tuple[Any, str]]  # an owner that is a name is a module, if that is loaded
    replacement: Callable[..., Any]
    versions: Collection[int] | None  # of torch 2 that have the fault, unless all do
    wraps: bool

    def __call__(self, *given: Any) -> Patch:
        replacement = self.replacement
        return dataclasses.replace(
            self, replacement=lambda s, *a, **k: replacement(s, *given, *a, **k)
        )

    def is_needed(self) -> bool:
        return self.versions is None or min(VERSION, NEWEST)[1] in self.versions

    def changes(self) -> Iterator[tuple[Any, str, Any]]:
        for owner, name in self.targets if self.is_needed() else ():
            if owner := sys.modules.get(owner) if isinstance(owner, str) else owner:
                stock = getattr(owner, name)
                yield owner, name, self._wrapper(stock) if self.wraps else self.replacement(stock)

    def _wrapper(self, stock: Any) -> Callable[..., Any]:
        return functools.wraps(stock)(lambda *a, **k: self.replacement(stock, *a, **k))


def patch(
    *targets: tuple[Any, str], versions: Collection[int] | None = None, wraps: bool = True
) -> Callable[[Callable[..., Any]], Patch]:
    """Makes a function a row of the table."""

    def enter(replacement: Callable[..., Any]) -> Patch:
        TABLE.append(Patch(targets, replacement, versions, wraps))
        return TABLE[-1]

    return enter


@contextlib.contextmanager
def applied(*patches: Patch) -> Iterator[None]:
    """Applies patches under the lock that every compile holds, and undoes them, the last first."""
    with compile_lock, contextlib.ExitStack() as undo:
        for each in patches:
            for owner, name, new in each.changes():
                undo.callback(setattr, owner, name, getattr(owner, name))
                setattr(owner, name, new)
        yield
