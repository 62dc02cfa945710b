"""What a frame tries next when a compile fails: the first of `FALLBACKS` that has an answer."""

from collections.abc import Callable

from nzpass._torch import failures, reliances
from nzpass.capture.calls.eager_fallback import NEEDS_COUNT
from nzpass.capture.calls.tracer import Tracer
from nzpass.capture.restrictions import Restrictions
from nzpass.errors import Error


class Failure:
    """`derivative` has the stack trace of the last call whose derivative was traced.

    The graph `is_fragile` if the backend knows a cause for which torch may fail at it, and
    `crashed` says that nzpass itself has failed.
    """

    def __init__(
        self,
        error: Exception,
        tracer: Tracer,
        derivative: list[str],
        is_fragile: bool,
        crashed: bool,
    ) -> None:
        self.error, self.tracer, self.derivative = error, tracer, derivative
        self.before, self.causes = tracer.restrictions, list(failures.causes(error))
        self.is_refusal = any(isinstance(cause, Error) for cause in self.causes)
        self.is_fragile = is_fragile and not self.is_refusal
        # Whether to blame something that stock torch.compile would not have traced.
        self.is_ours = failures.is_crash(error) and error is not tracer.refusal
        self.is_ours &= tracer.sized or crashed or self.is_fragile
        self.need = next(filter(failures.needs_a_size, self.causes), None)
        self.detail = _first_line(self.need or self.causes[-1])


def _first_line(error: BaseException) -> str:
    return str(error).strip().partition("\n")[0].partition(reliances.UNHINTED)[0]


def leave_selections_in_place(failure: Failure) -> Restrictions | None:
    failed = failure.tracer.moved and not failure.is_refusal and not failure.before.unmoved
    reason = f"its graph fails to compile with a selection moved ({failure.detail})"
    return failure.before.but(unmoved=reason) if failed else None


def replicate_dtensors(failure: Failure) -> Restrictions | None:
    error, tracer = failure.error, failure.tracer
    failed = failures.is_crash(error) or (failures.gave_up(error) and len(failure.causes) > 1)
    helps = (
        tracer.sharded and tracer.sized and not (failure.is_refusal or failure.before.replicating)
    )
    return failure.before.but(replicating=True) if failed and helps else None


def run_one_call_in_eager(failure: Failure) -> Restrictions | None:
    places = *failures.suspects(failure.error, failure.derivative), *failure.derivative
    place = next(filter(failure.tracer.eager_calls.candidates.__contains__, places), None)
    if place is None or not failure.is_ours:
        return None
    reason = NEEDS_COUNT if failure.need else f"it fails to compile with a count ({failure.detail})"
    return failure.before.but(opaque={**failure.before.opaque, place: reason})


def leave_loops_as_written(failure: Failure) -> Restrictions | None:
    if not (failure.tracer.flattened and failures.is_crash(failure.error)) or failure.is_refusal:
        return None
    failure.tracer.loops.refuse(None, None, f"its graph fails to compile ({failure.detail})")
    return Restrictions()


def run_the_graph_in_eager(failure: Failure) -> Restrictions | None:
    reason = f"its graph fails to compile ({failure.detail})"
    helps = failure.is_fragile or any(map(failures.is_overwritten, failure.causes))
    return failure.before.but(uncompiled=reason) if failure.is_ours and helps else None


def break_at_selections(failure: Failure) -> Restrictions | None:
    """First the graph ends at each use of a selection, and then at each site, as under stock."""
    before, tracer = failure.before, failure.tracer
    tried = before.refusing or (tracer.sharded and before.breaking)
    if not failure.is_ours or tracer.fullgraph or tried:
        return None
    reason = f"torch cannot compile the code after it without its size ({failure.detail})"
    if before.breaking:
        return Restrictions(refusing=reason)
    return Restrictions(breaking=reason, replicating=before.replicating)


def leave_to_python(failure: Failure) -> Restrictions | None:
    """Stock would have left a loop's body to Python, which can also run what crashes Dynamo."""
    error, tracer = failure.error, failure.tracer
    spared = tracer.in_loop or (failures.is_internal(error) and not tracer.sized)
    if (
        not spared
        or failure.is_refusal
        or tracer.whole
        or tracer.sharded
        or failures.gave_up(error)
    ):
        return None
    return Restrictions(abandoned=f"it fails to compile ({_first_line(failure.causes[-1])})")


FALLBACKS: tuple[Callable[[Failure], Restrictions | None], ...] = (
    leave_selections_in_place,
    replicate_dtensors,
    run_one_call_in_eager,
    leave_loops_as_written,
    run_the_graph_in_eager,
    break_at_selections,
    leave_to_python,
)
