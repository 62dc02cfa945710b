"""The errors that nzpass raises. Each says what failed, where, and what to do."""

from __future__ import annotations

from nzpass.report import Location


class Error(RuntimeError):
    """The base of nzpass's errors."""

    def __init__(self, cause: str, where: Location | None = None, fix: str = "") -> None:
        parts = [cause, where.quote() if where else "", fix]
        super().__init__("\n\n".join(part for part in parts if part))


class OptionError(Error, ValueError):
    """An option's name or value is not valid."""


class UnsupportedError(Error):
    """nzpass cannot do what the options demand of it."""


class CompilerError(Error):
    """A compiler that the kernels need is not installed."""


class LayoutError(Error, ValueError):
    """An operation does not accept the layout of a sharded input."""
