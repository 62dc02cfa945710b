"""The table of what is done with a call that Dynamo traces, if it meets a count or makes one.

Each row has a condition and a treatment. The treatment gets the tracer, the call, and `rest`, which
goes on down the table and gives the fake result. Past the last row, torch traces the call itself.
"""

from __future__ import annotations

import functools
from collections.abc import Callable
from typing import TYPE_CHECKING, Any

from torch import Tensor

from nzpass._torch.dtensors import is_dtensor
from nzpass._torch.dynamo import Call
from nzpass._torch.nodes import first_argument
from nzpass._torch.symbols import is_sized
from nzpass.capture import dynamic_sizes
from nzpass.capture.calls import broadcasts, consumers, dtensors, numbers
from nzpass.graph import any_count
from nzpass.graph.notes import fake_of
from nzpass.sites import dtensor_dispatch, registry
from nzpass.sites.declaration import Op

if TYPE_CHECKING:
    from nzpass.capture.calls.tracer import Tracer

Rest = Callable[[], Any]
Treatment = Callable[["Tracer", Call, Rest], Any]


def _op(call: Call) -> Op | None:
    return registry.of_call(call.spelling, call.args, call.kwargs)


def _has_count(call: Call) -> bool:
    return any(is_sized(fake_of(node)) for node in call.node.all_input_nodes)


def _counts_dtensors(call: Call) -> bool:
    return _has_count(call) and any(map(is_dtensor, call.tensors))


def _named(*spellings: str, counted: bool = False) -> Callable[[Call], bool]:
    def holds(call: Call) -> bool:
        on_tensor = isinstance(first_argument(call.args, call.kwargs), Tensor)
        fits = not counted or ("out" not in call.kwargs and any(map(is_sized, call.tensors)))
        return call.spelling in spellings and on_tensor and fits

    return holds


def _first(edit: Callable[[Tracer, Call], Any]) -> Treatment:
    """A treatment that checks the call or edits its arguments, and goes on."""
    return lambda tracer, call, rest: edit(tracer, call) or rest()


def _fits_lengths(call: Call) -> bool:
    return getattr(_op(call), "name", "isin") != "isin" or call.spelling.startswith("scatter")


TABLE: tuple[tuple[Callable[[Call], Any], Treatment], ...] = (
    # On DTensors, a site gets a function of nzpass's, and another call may run on replicas.
    (lambda call: dtensor_dispatch.name_of(call.node), dtensors.dispatch_site),
    (
        lambda call: _counts_dtensors(call) and call.spelling not in consumers.CHECKED,
        dtensors.after_site,
    ),
    (
        lambda call: not _has_count(call) and any(map(is_dtensor, call.tensors)),
        dtensors.without_count,
    ),
    # Python's arithmetic stays in the graph where C computes the same, and else breaks it.
    (numbers.is_arithmetic, lambda tracer, call, rest: tracer.arithmetic(call)),
    # The arguments of a site get equal symbols for equal sizes, and forget their stale counts.
    (_fits_lengths, _first(lambda tracer, call: dynamic_sizes.equate_lengths(call))),
    (lambda call: call.spelling in (*registry.SPELLINGS, "item"), _first(consumers.use_aliases)),
    (_named(*broadcasts.LOSSES, counted=True), _first(broadcasts.speculate_equal_shapes)),
    # A count of 1 broadcasts. If the rows below fail, or assume too much, the call runs in eager.
    (_has_count, _first(broadcasts.let_counts_broadcast)),
    (_has_count, lambda tracer, call, rest: tracer.or_in_eager(call, rest)),
    # An index is checked where torch would read past the tensor.
    (_named(*registry.SUBSCRIPTS), _first(consumers.check_subscript)),
    (_named("getitem", "index_select", counted=True), consumers.read_from_something),
    (_named(*consumers.SELECTS), _first(consumers.check_select)),
    (_named("narrow"), _first(consumers.read_start)),
    (_named(*consumers.STRIDED), consumers.check_strided),
    (_named(*consumers.INDEXED_WRITES, counted=True), _first(consumers.check_other_dimensions)),
    # The count is checked where the result's rank, or whether eager raises, depends on it.
    (_named("addmv", "addmv_", counted=True), _first(consumers.check_addend)),
    (_named(*consumers.SQUEEZES), _first(consumers.require_fixed_rank)),
    (_named(*consumers.EXTREMES, counted=True), consumers.of_something),
    # The rows above would not know a call once it runs on replicas, so these have waited for them.
    (lambda call: _counts_dtensors(call) and _named(*consumers.CHECKED)(call), dtensors.after_site),
    # A site is traced as its file in `sites` says.
    (_op, lambda tracer, call, rest: _op(call).trace(tracer, call)),  # type: ignore[union-attr]
    # These get a spelling that holds for any count, or a graph break.
    (_named(*registry.SUBSCRIPTS), consumers.subscript_at_count),
    (_named(*consumers.RESHAPES_IN_PLACE, counted=True), consumers.reshape_in_place),
    (consumers.is_norm, _first(consumers.count_dimensions_from_first)),
    (_named(*any_count.FUNCTIONS, counted=True), consumers.for_any_count),
)


def traced(tracer: Tracer, call: Call, first: int = 0) -> Any:
    """The fake result of a call, by the rows from the one numbered `first`."""
    for number, (condition, treatment) in enumerate(TABLE[first:], first):
        if condition(call):
            return treatment(tracer, call, functools.partial(traced, tracer, call, number + 1))
    return call.run()
