"""A torch.compile backend for operations whose output size depends on the data."""

import importlib
from typing import TYPE_CHECKING

from nzpass import ops  # noqa: F401  (stored programs need the ops, on any torch)
from nzpass._torch import ENABLED
from nzpass.api.compiling import compile
from nzpass.errors import (
    CompilerError,
    Error,
    InternalErrorWarning,
    LayoutError,
    OptionError,
    UnsupportedError,
)
from nzpass.report import Blocker, Report, Site

if TYPE_CHECKING or ENABLED:
    from nzpass import layout, passes
    from nzpass.api.explaining import explain
    from nzpass.api.exporting import export
    from nzpass.api.rewriting import rewrite
    from nzpass.runtime.memory import empty_cache
else:
    from nzpass.stock import empty_cache, explain, export, rewrite

__all__ = [
    "Blocker",
    "CompilerError",
    "Error",
    "InternalErrorWarning",
    "LayoutError",
    "OptionError",
    "Report",
    "Site",
    "UnsupportedError",
    "compile",
    "empty_cache",
    "explain",
    "export",
    "layout",
    "passes",
    "rewrite",
]


def __getattr__(name: str) -> object:
    """Imports `layout` or `passes` on an untested torch, for a program that asks for it."""
    if name in ("layout", "passes"):
        return importlib.import_module(f"{__name__}.{name}")
    raise AttributeError(f"module {__name__!r} has no attribute {name!r}")
