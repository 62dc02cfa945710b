"""A torch.compile backend for operations whose output size depends on the data."""

from nzpass import layout, passes
from nzpass._torch.memory import empty_cache
from nzpass.api.compiling import compile
from nzpass.api.explaining import explain
from nzpass.api.exporting import export
from nzpass.api.rewriting import rewrite
from nzpass.errors import CompilerError, Error, LayoutError, OptionError, UnsupportedError
from nzpass.report import Blocker, Report, Site

__all__ = [
    "Blocker",
    "CompilerError",
    "Error",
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
