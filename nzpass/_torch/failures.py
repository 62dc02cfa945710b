"""Tells why a compile failed, and at which of the user's calls."""

import traceback
from collections.abc import Iterator

from torch import fx
from torch._dynamo import exc
from torch._subclasses.fake_tensor import DataDependentOutputException
from torch.fx.experimental.symbolic_shapes import (
    GuardOnDataDependentSymNode,
    PendingUnbackedSymbolNotFound,
)

from nzpass._torch import reliances

NEEDS_A_SIZE = GuardOnDataDependentSymNode, PendingUnbackedSymbolNotFound
# What DTensor raises where it has no rule for an op, or its rule has to know or to hash a size,
# or reads values, as that of gather does where two mesh axes shard the gathered dimension.
OF_DTENSOR = (
    *(NotImplementedError, GuardOnDataDependentSymNode, TypeError),
    DataDependentOutputException,
)
_LEARNED_LATE = reliances.pattern(reliances.LATE_BOUND, reliances.LATE_OFFSET)


def causes(error: BaseException | None) -> Iterator[BaseException]:
    """`error`, and what Dynamo and Inductor wrapped in it."""
    seen = set()
    while error is not None and id(error) not in seen:
        seen.add(id(error))
        yield error
        # An error that was being handled is a cause only if it was deliberately replaced.
        replaced = error.__context__ if error.__suppress_context__ else None
        error = getattr(error, "inner_exception", None) or error.__cause__ or replaced


def release_frames(error: BaseException) -> None:
    """A failed trace is garbage with cycles, which would hold the caller's frames and results."""
    for cause in list(causes(error)):
        cause.__traceback__ = None
        vars(cause).pop("first_useful_frame", None)


def needs_a_size(error: BaseException) -> bool:
    """Whether torch failed because it could not know, or name, a data-dependent size."""
    return isinstance(error, NEEDS_A_SIZE) or (
        isinstance(error, AssertionError) and bool(_LEARNED_LATE.search(str(error)))
    )


def hashed_a_size(error: BaseException) -> bool:
    """Whether torch failed because it took the hash of a size that is not constant."""
    return isinstance(error, TypeError) and reliances.UNHASHABLE_SIZE in str(error)


def gave_up(error: BaseException) -> bool:
    """Whether this is how Dynamo leaves a whole frame to eager."""
    return isinstance(error, (exc.Unsupported, exc.UserError))


def is_dynamos(error: BaseException) -> bool:
    return isinstance(error, exc.TorchDynamoException)


def is_pythons(error: BaseException) -> bool:
    """Whether Dynamo has met an error of the program's as it folded constants, as in int(nan)."""
    *_, cause = causes(error)
    modules = [f.f_globals.get("__name__", "") for f, _ in traceback.walk_tb(cause.__traceback__)]
    own = [name for name in modules if name.startswith(("torch.", "nzpass."))]
    folding = own and own[-1].startswith("torch._dynamo.variables")
    raised = isinstance(cause, (ValueError, ArithmeticError)) or modules[-1:] != own[-1:]
    return bool(is_internal(error) and folding and raised)


def is_internal(error: BaseException) -> bool:
    """Whether Dynamo has crashed as it traced, before any backend was called."""
    return isinstance(error, exc.InternalTorchDynamoError)


def is_for_one_call(error: BaseException) -> bool:
    """Whether Dynamo leaves a frame to Python, only to trace it again at every call."""
    return gave_up(error) and not getattr(error, "apply_to_code", True)


def is_over_limit(error: BaseException) -> bool:
    return gave_up(error) and reliances.RECOMPILE_LIMIT in str(error)


def is_deliberate(error: BaseException) -> bool:
    """Whether it is a graph break that no failure led to."""
    return isinstance(error, exc.Unsupported) and len(list(causes(error))) == 1


def is_overwritten(error: BaseException) -> bool:
    """Whether a backward needs what the program has written over, which eager finds only there.

    These words are in torch's C++, where the audit cannot look for them.
    """
    return isinstance(error, RuntimeError) and "modified by an inplace operation" in str(error)


def is_in_cond(error: BaseException) -> bool:
    return isinstance(error, exc.UncapturedHigherOrderOpError)


def is_crash(error: BaseException) -> bool:
    """Dynamo also raises to skip a frame, or to stop recompiling."""
    wrappers = (
        *(exc.BackendCompilerFailed, exc.InternalTorchDynamoError),
        *(exc.TorchRuntimeError, exc.UncapturedHigherOrderOpError),
    )
    return isinstance(error, (*wrappers, AssertionError, IndexError, GuardOnDataDependentSymNode))


def suspects(error: BaseException, derivative: list[str]) -> list[str]:
    """The stack traces of the nodes that were being compiled at a failure, innermost first.

    `derivative` has that of the last node whose derivative was traced.
    """
    frames = [f for cause in causes(error) for f, _ in traceback.walk_tb(cause.__traceback__)]
    if any(frame.f_code.co_name == reliances.RUN_BACKWARD for frame in frames):
        return derivative
    return [node.meta.get("stack_trace") or "" for node in nodes_at(error)]


def nodes_at(error: BaseException) -> list[fx.Node]:
    """The nodes that were being traced, rewritten or lowered at a failure, innermost first."""
    frames = [f for cause in causes(error) for f, _ in traceback.walk_tb(cause.__traceback__)]
    found = (frame.f_locals.get(name) for frame in reversed(frames) for name in reliances.NODES)
    return [node for node in found if isinstance(node, fx.Node)]
