"""Watches the calls that Dynamo traces, and steps in at the data-dependent ones."""

import contextlib
from collections.abc import Callable, Hashable, Iterator
from typing import Any, NoReturn

import torch
from torch import Tensor, fx

from nzpass._torch import autograd, dynamo, failures
from nzpass._torch.dtensors import is_dtensor, is_regular
from nzpass._torch.dynamo import Handling
from nzpass._torch.fakes import storage_of, tree_leaves
from nzpass._torch.nodes import check
from nzpass._torch.symbols import forget_symbols_outside, is_data_dependent, is_sized, symbols_of
from nzpass.capture import limits, recovery, regions
from nzpass.capture.calls import numbers, table
from nzpass.capture.calls.counts import EqualCounts
from nzpass.capture.calls.eager_fallback import EagerCalls
from nzpass.capture.calls.shortcuts import Shortcuts
from nzpass.capture.loops.candidates import Candidates
from nzpass.capture.loops.watching import BodyWatcher
from nzpass.capture.reporting import FrameReport
from nzpass.capture.restrictions import Restrictions, Retry
from nzpass.config import Options
from nzpass.errors import Error, UnsupportedError
from nzpass.graph import markers
from nzpass.graph.notes import Notes, notes
from nzpass.graph.sizes import same_size
from nzpass.report import Site, hints
from nzpass.sites import registry

_CAUGHT = "a handler may catch its errors, of which compiled code does not raise all"
_OVERWRITING = {"setitem", "copy_", "fill_", "zero_", "index_copy_", "index_fill_", "masked_fill_"}
_EAGER_ERRORS = (RuntimeError, IndexError, ValueError)


def note_effects(call: dynamo.Call) -> Notes:
    """Takes the notes of a call that has just been traced."""
    found, effects = notes(call.node), call.effects
    found.writes, found.reshapes = (
        set(map(storage_of, call.written)),
        effects.reshapes or call.rebinds,
    )
    found.random, found.unknown = effects.random, effects.unknown
    found.tracking, found.autocast = torch.is_grad_enabled(), autograd.autocast_state()
    return found


class Tracer:
    """Follows one attempt to compile a frame."""

    # The call that is being traced, and its name in the report.
    _call: dynamo.Call
    _name: str

    def __init__(
        self,
        restrictions: Restrictions,
        fullgraph: bool,
        in_loop: bool,
        options: Options,
        reporter: FrameReport,
        loops: Candidates,
    ) -> None:
        self.loops, self.body = loops, BodyWatcher(lambda: self.counts.facts)
        self.flattened = False  # whether its graph has a flattened loop
        self.restrictions, self.fullgraph, self.reporter = restrictions, fullgraph, reporter
        self.in_loop, reporter.traced = in_loop, []  # a loop that Python runs
        self.whole = fullgraph or options.strict or options.sync_free  # no site may fall back
        self.sync_free, self.regions = options.sync_free, options.regions
        self.counts, self.numbers = EqualCounts(), numbers.Numbers(self, restrictions.typed)
        self.shortcuts = Shortcuts(self, not fullgraph and (in_loop or restrictions.no_shortcuts))
        self.eager_calls = EagerCalls(
            restrictions, self.counts, self._runs_in_eager, options, fullgraph
        )
        self.unrolling = limits.Unrolling(restrictions.varying_rounds)
        self.aliases: dict[Hashable, fx.Node] = {}
        self.sized = False  # whether it has met a size or a number that depends on the data
        self.sharded = False  # whether a site is on DTensors, which eager cannot run
        self.refusal: BaseException | None = None  # to be raised in place of Dynamo's error
        self.handling = Handling.NOTHING  # the most that is done with any call's errors
        self.is_guarded = False  # whether it is a part of a loop whose driver has a handler for it
        self.moved = False  # whether the backend has moved a selection upstream
        self.speculates = False  # whether the graph asserts what eager does not require

    @property
    def may_break(self) -> bool:
        return not (self.fullgraph or self.sync_free or dynamo.in_branch())

    def trace(self, call: dynamo.Call) -> Any:
        """The fake result of a call."""
        if reason := self.restrictions.breaks.get(call.stack_trace):
            self._break_at(call, reason)
        on_counts = any(map(is_sized, tree_leaves([call.args, call.kwargs])))
        try:
            return self.body.trace(call, lambda: self._trace(call, on_counts))
        except (RuntimeError, IndexError) as error:
            *_, cause = failures.causes(error)
            plain = not (on_counts or self.sharded or any(map(dynamo.own_dispatch, call.tensors)))
            if type(cause) in _EAGER_ERRORS and self.may_break and plain:
                self.refusal = None  # eager raises its own error, after the earlier effects
                dynamo.break_graph(f"{call.name} fails: {cause}")
            raise

    def _break_at(self, call: dynamo.Call, reason: str) -> None:
        """Breaks the graph, unless `reason` names another call with the same stack trace."""
        if reason.startswith(f"{call.name} "):
            if op := registry.of_call(call.spelling, call.args, call.kwargs):
                self._name = registry.called(op, call.spelling)
                self.reporter.fall_back(self._here(reason))
            dynamo.break_graph(reason)

    def _trace(self, call: dynamo.Call, on_counts: bool) -> Any:
        """`on_counts` says that an argument has a count, which the call itself may fix."""
        inputs, notes(call.node).called = call.tensors, call.name
        self._call, self._name, spelled = call, call.name, registry.SPELLINGS.get(call.spelling)
        if spelled:
            self._name = registry.called(spelled, call.spelling)
            if spelled.checks_data:
                call.node.meta[registry.CHECKS_DATA] = True
        spelling, given = call.spelling, (call.args, call.kwargs)
        op = None if any(map(is_dtensor, inputs)) else registry.of_call(spelling, *given)
        call.is_site = call.writes_values = bool(op and op.writes and len(call.args) > 2)
        result = table.traced(self, call)
        if not all(is_regular(tensor) for tensor in inputs if is_dtensor(tensor)):
            forget_symbols_outside(dynamo.shape_env(), result)  # DTensor reads its offsets as data
        self.sized |= any(map(symbols_of, tree_leaves(result)))
        computed = any(isinstance(leaf, Tensor) for leaf in tree_leaves(result))
        breaks = self.restrictions.breaking and computed and not call.is_sharded_site
        if breaks and any(is_data_dependent(t.numel()) for t in inputs):
            dynamo.break_graph(self.restrictions.breaking)
        if on_counts and call.rebinds and not self.sharded:
            self.leave_to_python(
                "it gives a tensor a size that depends on the data", hints.NEW_VARIABLE
            )
        if not self.counts.note(call, result) and spelling == "item":
            self.numbers.read |= symbols_of(result)
        self.eager_calls.note_writes(call)
        is_site = call.is_site or bool(registry.of_call(spelling, *given))
        if (foreign := registry.foreign_site(call.node.target)) and inputs[0].is_cpu:
            is_site, self._name = True, foreign.name
        if call.written and self.in_loop and not self.body.is_inside:
            self._break_if_tracked(call, is_site)
        self.shortcuts.require_pythons_dtype(call, result)
        self._take_notes(call, spelling, is_site)
        if computed or call.written or on_counts:
            self._break_if_caught(call)
        if not self.sharded and dynamo.is_outermost():
            self._limit(call, result, is_site)
        if is_site:
            self.reporter.traced.append(self._here(""))
        return result

    def _limit(self, call: dynamo.Call, result: Any, is_site: bool) -> None:
        """Breaks the graph where it would take too long to compile."""
        reads = call.spelling == "item" and any(map(symbols_of, tree_leaves(result)))
        begins = call.node.target is markers.begin
        if self.may_break:
            if self.regions:
                regions.require_inside(call, is_site)
            limits.require_short_sizes(call, result)
        if self.body.is_inside:
            return
        if self.may_break and (is_site or reads or self.sized or self.in_loop):
            self.unrolling.note(call, is_site or reads or begins)
        elif (is_site or reads) and self.unrolling.is_long(call) and self.loops.has_next():
            dynamo.break_graph(limits.ROUNDS)

    def _take_notes(self, call: dynamo.Call, spelling: str, is_site: bool) -> None:
        found, effects = note_effects(call), call.effects
        aliases = [t for t in call.tensors if storage_of(t) in found.writes]
        found.site, found.overwrites = is_site, spelling in _OVERWRITING and len(aliases) == 1
        self.shortcuts.note(call)
        found.checks |= effects.checks or spelling == "one_hot"
        if is_site and registry.CHECKS_DATA in call.node.meta:
            found.checks |= not self._values_fit(call)
        if found.checks:
            recovery.hold(call.node)

    def _values_fit(self, call: dynamo.Call) -> bool:
        """Whether it writes through a mask one value, or as many as that is known to select."""
        if call.spelling != "setitem":
            return False
        mask, values = call.node.args[1], call.args[2]
        if not isinstance(values, Tensor) or not values.dim():
            return True
        count = self.counts.of(mask) if isinstance(mask, fx.Node) else None
        return count is not None and any(self.counts.equal(count, n) for n in values.shape[:1])

    def review(self, module: fx.GraphModule) -> None:
        """Raises to trace again, for what only the whole graph shows."""
        restrictions = self.restrictions
        if typed := self.numbers.with_visible_types() - restrictions.typed:
            restrictions = restrictions.but(typed=restrictions.typed | typed)
        if views := self.eager_calls.escaping_copies(module) - restrictions.views:
            restrictions = restrictions.but(views=restrictions.views | views)
        if self.shortcuts.are_new() and not self.fullgraph:
            restrictions = restrictions.but(no_shortcuts=True)
        if self.unrolling.has_changed():
            restrictions = restrictions.but(varying_rounds=True)
        if restrictions is not self.restrictions:
            raise Retry(restrictions)

    def arithmetic(self, call: dynamo.Call) -> Any:
        self.eager_calls.note_comparison(result := self.numbers.trace(call))
        return result

    def or_in_eager(self, call: dynamo.Call, natively: Callable[[], Any]) -> Any:
        if self.body.is_inside:  # what torch assumes there is checked for each round
            return natively()
        refusal, result = self.refusal, self.eager_calls.trace(call, natively)
        self.refusal = refusal  # eager takes what torch refused to trace
        return result

    def _runs_in_eager(self, call: dynamo.Call, reason: str) -> None:
        if call.is_site:
            with self.site():
                self.reporter.fall_back(self._here(reason))
        else:
            self.reporter.call_in_eager(call.name, reason)

    def _break_if_tracked(self, call: dynamo.Call, is_site: bool) -> None:
        """A graph would copy the tensor twice in each round, and have no second derivative."""
        written = {
            storage_of(t) for t in call.written if t.requires_grad and torch.is_grad_enabled()
        }
        if (
            self.whole
            or self.sharded
            or dynamo.in_branch()
            or written.isdisjoint(map(storage_of, dynamo.inputs()))
        ):
            return
        reason = "in a loop, it writes to a tensor from an earlier round that needs a gradient"
        if is_site:
            self.reporter.fall_back(self._here(reason))
        dynamo.break_graph(
            f"{self._name} runs in eager: {reason}",
            hints.NO_WRITE,
        )

    def _break_if_caught(self, call: dynamo.Call) -> None:
        """Stock leaves these calls to eager. For any other, a replay reaches the handler."""
        handling = dynamo.handling()
        self.handling = max(self.handling, handling)
        checked = (notes(call.node).checks or call.effects.unknown) and not call.is_site
        caught = self.sized and handling == Handling.EXCEPT
        caught |= self.in_loop and (handling > Handling.FINALLY or self.is_guarded)
        if checked and caught and self.may_break and not self.sharded:
            dynamo.break_graph(f"{call.name} runs in eager: {_CAUGHT}")

    def leave_to_python(self, reason: str, hint: str) -> NoReturn:
        """Breaks the graph at a call that is no site, or refuses the program if it may not."""
        if self.fullgraph:
            cause = f"nzpass cannot keep this line in the graph: {reason}."
            self.refusal = UnsupportedError(cause, dynamo.current_location(), hint)
            raise self.refusal
        dynamo.break_graph(reason, hint)

    def speculate(self, condition: Any) -> None:
        """Has the graph assert what eager does not require. A call that fails it runs in eager."""
        self.speculates |= bool(symbols_of(condition))
        check(condition)

    @contextlib.contextmanager
    def site(self, *sized_by: Tensor) -> Iterator[None]:
        """Traces a site. Dynamo would wrap what it raises, but callers catch errors by type."""
        try:
            if sized_by:
                self._admit(sized_by)
            yield
        except Exception as error:
            *_, cause = failures.causes(error)
            if isinstance(cause, Error):
                self.refusal = cause.at(dynamo.current_location())
            elif type(cause) in (IndexError, RuntimeError):
                self.refusal = type(cause)(f"{cause}\n\n{dynamo.current_location().quote()}")
            raise

    def _admit(self, tensors: tuple[Tensor, ...]) -> None:
        if self.restrictions.refusing:
            self.leave_to_eager(self.restrictions.refusing)
        for tensor in tensors:
            if kind := dynamo.own_dispatch(tensor):
                reason = f"a {kind} has its own implementation of {self._name}"
                self.leave_to_eager(reason)
        self._call.is_site = True

    def _here(self, reason: str) -> Site:
        where = dynamo.current_location()
        return Site(where.file, where.line, self._name, "fallback", reason)

    def leave_to_eager(self, reason: str, hint: str = "") -> NoReturn:
        """Breaks the graph, as stock torch.compile does."""
        self.reporter.fall_back(self._here(reason))
        dynamo.break_graph(f"{self._name} runs in eager: {reason}", hint)

    def require_no_gradient(self) -> None:
        tracked = torch.is_grad_enabled() and any(t.requires_grad for t in self._call.tensors)
        if tracked and not self.fullgraph:
            reason = "its input needs a gradient, for which torch has no formula"
            self.leave_to_eager(reason, hints.DETACH)

    def counted(self, result: Any, mask: Tensor, length: Any) -> Any:
        """Records what later operations may need to know of the count that a call introduced."""
        if node := self._call.node_of(mask):
            notes(self._call.node).mask = self.counts.identity(node)
        for count in dynamo.new_sizes():
            if isinstance(length, torch.SymInt):  # torch itself records a constant bound
                self.counts.state(count <= length)
            if same_size(length, mask.numel()) and node:
                self.counts.equate(node, count)
                notes(self._call.node).equal = self.counts.firsts
        return result
