"""Tells a fault of nzpass's own from a program that torch cannot compile, and reports it."""

import traceback
import warnings
from pathlib import Path

from nzpass._torch import failures
from nzpass._torch.inductor import CppCompileError
from nzpass.errors import Error, InternalErrorWarning
from nzpass.report import Location

# No error may pass through these. Elsewhere, nzpass also runs the program's own calls.
_REWRITING = ("nzpass.passes", "nzpass.lowering", "nzpass.kernels", "nzpass.rows")
_warned: set[str] = set()


class Signal(Exception):
    """Raised to change the course of a compile, and not because anything has failed."""


def own_fault(error: BaseException) -> BaseException | None:
    """The cause of `error` that is a fault in nzpass, if one is."""
    causes = list(failures.causes(error))
    if any(isinstance(cause, (Error, Signal)) for cause in causes):
        return None
    return next(filter(_is_ours, reversed(causes)), None)


def _is_ours(error: BaseException) -> bool:
    if isinstance(error, CppCompileError):
        sources = (Path(word) for word in error.cmd if word.endswith(".cpp"))
        return any(path.exists() and "nzpass" in path.read_text() for path in sources)
    frames = [frame for frame, _ in traceback.walk_tb(error.__traceback__)]
    modules = [frame.f_globals.get("__name__", "") for frame in frames]
    if any(module.startswith(_REWRITING) for module in modules):
        return True
    last = next((m for m in reversed(modules) if m.startswith(("torch", "nzpass"))), "")
    # What stands in for a call raises that call's errors, as eager would.
    in_call = any(frame.f_code.co_name == "run_node" for frame in frames)
    of_call = isinstance(error, (RuntimeError, IndexError, ValueError, TypeError)) and in_call
    return last.startswith("nzpass") and not (of_call or failures.is_dynamos(error))


def warn(fault: BaseException, where: Location) -> None:
    """Once for each fault at each line, however often that is compiled."""
    frames = traceback.extract_tb(fault.__traceback__)
    own = [frame for frame in frames if Path(__file__).parent in Path(frame.filename).parents]
    source = f" in {Path(own[-1].filename).name}, line {own[-1].lineno}" if own else ""
    detail = str(fault).strip().partition("\n")[0]
    message = (
        f"nzpass failed{source}, with {type(fault).__name__}: {detail}\n\n{where.quote()}\n\n"
        "That code runs without nzpass's kernels, and its results are not affected. This is a "
        "bug in nzpass: please report it, with the traceback that TORCH_LOGS=+nzpass prints."
    )
    if message not in _warned:
        _warned.add(message)
        warnings.warn_explicit(message, InternalErrorWarning, where.file, where.line)
