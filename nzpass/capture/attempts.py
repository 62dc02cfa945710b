"""Compiles one frame with capture on. Where that fails, it leaves more to eager and tries again:
first the call at fault, then all that follows a selection, and at last every site."""

import dataclasses
import functools
import inspect
import logging
import time
import types
import warnings
from collections.abc import Callable
from typing import Any

import torch
from torch import fx

from nzpass._torch import autograd, bytecode, calls, dynamo, failures, frames, patches, reliances
from nzpass._torch.dtensors import is_dtensor
from nzpass._torch.dynamo import Handling
from nzpass._torch.inductor import InvalidCxxCompiler
from nzpass._torch.nodes import all_nodes, location
from nzpass._torch.symbols import bound_symbols
from nzpass.capture import accounts, blockers, crashes, lengths, limits, regions, replay
from nzpass.capture.control import aliases, driver, splitting
from nzpass.capture.control.rewrites import Rewrites
from nzpass.capture.control.source import Unavailable
from nzpass.capture.eager_calls import IN_BRANCH, NEEDS_COUNT
from nzpass.capture.notes import notes
from nzpass.capture.plans import Plan, Retry
from nzpass.capture.tracer import Tracer
from nzpass.config import Options
from nzpass.errors import CompilerError, Error, UnsupportedError
from nzpass.report import Compile, Decision, Location, Report, Site

log = logging.getLogger("nzpass")

_AS_WRITTEN = "for inputs of some sizes this runs in eager, with all that it calls, which is faster"
_OVER_BUDGET = "this function runs in eager, with all that it calls"
_OVER_LIMIT = "it has reached Dynamo's recompile limit, so Python runs it for any new kind of input"
_UNREPEATABLE = "if a later call failed, the function would run again, and its effects would remain"
_TOO_LARGE = "if a later call failed, this write would have to be undone, and its target is large"


# Copied for each function whose branches are rewritten, which Dynamo then inlines like any other.
def _enter(function: Any, *arguments: Any) -> Any:
    return function(*arguments)


_entries = bytecode.CodeMap()  # for each such copy, its rewrites
# How often Dynamo has met an error of the program's in each frame. The next call may have none.
_errors, _MOST_ERRORS = bytecode.CodeMap(), 8


class _Replaced(crashes.Signal):
    """Python is to run `code` in place of the frame."""

    def __init__(self, code: types.CodeType, keeps_sites: bool = False) -> None:
        self.code, self.keeps_sites = code, keeps_sites


class FrameCompiler:
    current: "FrameCompiler | None" = None  # Dynamo compiles one frame at a time

    def __init__(self, frame: frames.Frame, options: Options, report: Report) -> None:
        self.frame, self.options, self.report = frame, options, report
        self.in_loop = driver.is_driving()
        self.rewrites = _entries.get(frame.code) or Rewrites()
        self.trail: list[str] = []
        self.breaks: Callable[[], list[frames.Break]] = list
        self.crash: tuple[BaseException, Location] | None = None  # the first fault of our own
        self.replays = False  # whether the frame runs again in eager if its graph fails
        self.draws = False  # whether it calls Python's `random`
        self.is_fragile = False  # whether the backend knows a cause for which torch may fail at it
        self.saving = 0.0  # the nanoseconds that a call of it saves
        self.is_tracked = False  # whether its graph has a backward
        self.has_graph = False  # whether Dynamo has found any tensor code in it
        self.guessed = False  # whether the sizes that will vary have been chosen
        self.budget = limits.Budget(options.budget)
        if frame.fullgraph or options.strict or options.sync_free:
            self.budget.lift()

    def compile(self) -> Any:
        code, report = self.frame.code, self.report
        accounts.compiles[0] += 1
        optional = self.options.regions or limits.forwarders.get(code)
        if optional and not (self.frame.fullgraph or regions.has_site(code)):
            return bytecode.always(bytecode.copied(code))
        sites, graphs, start = len(report.sites), report.graphs, time.perf_counter()
        try:
            with patches.applied(patches.deadlines(self.budget.check)):
                result = self._try_plans()
        except limits.OutOfTime as limit:
            del report.sites[sites:]
            self.graph_in_eager(f"{_OVER_BUDGET}: {limit}", None)
            plain = bytecode.calling(code, bytecode.positional(code), calls.undisturbed)
            result, report.graphs = bytecode.always(plain), graphs
        if not self.has_graph and any(len(each.stack) > 1 for each in self.breaks()):
            limits.forwarders[code] = limits.forwarders.get(code, bytecode.resumed(code) is code)
        if self.has_graph:
            limits.forwarders[bytecode.resumed(code)] = False
            where, name = self._start(), bytecode.resumed(code).co_name
            figures = time.perf_counter() - start, report.graphs > graphs, frames.region_of(result)
            report.compiles.append(Compile(where.file, where.line, name, *figures))
        if self.crash:
            crashes.warn(*self.crash)
        return result

    def _try_plans(self) -> Any:
        records: tuple[list[Any], ...] = (
            self.report.sites,
            self.report.decisions,
            self.report.blockers,
            self.report.sketches,
        )
        starts, plan = list(map(len, records)), Plan()
        if autograd.in_forward_mode() and not self.frame.fullgraph:
            if not (self.options.strict or self.options.sync_free):
                return bytecode.this_time_in_python()  # Dynamo would skip the function for good
            plan = Plan(refusing="a compiled graph does not carry the tangents of forward mode")
        while True:
            self.tracer = Tracer(
                plan, self.frame.fullgraph, self.in_loop, self.options, self._fall_back, self._note
            )
            self.tracer.is_guarded = bool(driver.guarded.get(bytecode.resumed(self.frame.code)))
            outer, FrameCompiler.current = FrameCompiler.current, self
            self.replays = self.is_fragile = False
            try:
                return self._attempt(self.tracer)
            except _Replaced as replaced:
                self.has_graph = False
                if not replaced.keeps_sites:
                    del self.report.sites[starts[0] :], self.report.decisions[starts[1] :]
                return bytecode.always(replaced.code)
            except Exception as error:
                if failures.is_pythons(error) and not (self.frame.fullgraph or self.crash):
                    _errors[self.frame.code] = errors = _errors.get(self.frame.code, 0) + 1
                    if errors <= _MOST_ERRORS:
                        return bytecode.this_time_in_python()
                if failures.is_over_limit(error) and not self.tracer.whole:
                    self.graph_in_eager(_OVER_LIMIT, None)
                    return bytecode.from_now_in_python()
                if (weaker := self._after(error, self.tracer)) is None:
                    if failures.is_for_one_call(error) and not self.frame.fullgraph:
                        return bytecode.always(bytecode.copied(self.frame.code))
                    raise
                nodes = (node for node in failures.nodes_at(error) if node.stack_trace)
                places = [*map(location, nodes), *self.tracer.sites, self._start()]
                self._note_crash(error, places[0])
                if not self.crash:
                    failures.release_frames(error)
                if weaker.abandoned:
                    return self._in_python(weaker.abandoned)
            finally:
                FrameCompiler.current = outer
            plan = weaker
            for entries, start in zip(records, starts, strict=True):
                del entries[start:]

    def _compile_graph(self, module: fx.GraphModule, compile: Callable[[], Any]) -> Any:
        tracer = self.tracer
        self.has_graph = True
        replay.release(module)
        if any(node.meta.get("nn_module_stack") for node in module.graph.nodes):
            dynamo.guard_global_hooks()
        self.draws = dynamo.draws_in_python()
        self._outline(self.breaks(), in_python=False)
        tracer.review(module)
        if not (self.guessed or tracer.sharded or self.options.sync_free):
            self.guessed = True
            if lengths.let_lengths_vary(module, self.in_loop, self.is_fragment()):
                raise Retry(tracer.plan)
        if self.rewrites.places:
            aliases.require_unnoticed_copies(module)
            if self.rewrites.now_measures(module):
                raise Retry(tracer.plan)
        if not replay.can_run_in_eager(module):
            return compile()
        own = self.in_loop or any(map(bound_symbols, all_nodes(module)))
        recovery = replay.recovery_of(module, dynamo.conditions() - tracer.counts.facts, own)
        if own or tracer.handling == Handling.EXCEPT:
            self._make_recoverable(module, recovery)
        extra = 0 if self.options.sync_free else replay.keep_unused_checks(module)
        if recovery.large or recovery.unrepeatable:
            return replay.explaining(module, compile(), extra)
        self.replays = recovery.may_fail or replay.may_fail_late(module)
        return replay.recovering(compile(), recovery, extra) if self.replays else compile()

    def _make_recoverable(self, module: fx.GraphModule, recovery: replay.Recovery) -> None:
        """Breaks the graph at each effect that a replay would repeat, unless none would be lost."""
        tracer = self.tracer
        effects = dynamo.side_effects() or any(notes(node).writes for node in all_nodes(module))
        needed = tracer.handling or effects or recovery.on_counts
        causes = dict.fromkeys(recovery.unrepeatable if needed else (), _UNREPEATABLE)
        causes |= {node: _TOO_LARGE for nodes in recovery.large.values() for node in nodes}
        places = {
            node.meta.get("stack_trace") or "": f"{dynamo.name_of(node)} runs in eager: {reason}"
            for node, reason in causes.items()
        }
        if not tracer.whole and (new := places.keys() - tracer.plan.breaks.keys()):
            breaks = {**tracer.plan.breaks, **{place: places[place] for place in new}}
            raise Retry(dataclasses.replace(tracer.plan, breaks=breaks))
        if recovery.unrepeatable and tracer.handling == Handling.EXCEPT:
            raise UnsupportedError(
                f"nzpass cannot keep this call in a graph that has a handler: {_UNREPEATABLE}.",
                location(recovery.unrepeatable[0]),
                "Let the graph break there, or test the data in place of catching an error.",
            )
        recovery.saved += recovery.large
        recovery.large = {}

    def is_fragment(self) -> bool:
        """Whether its graph is less than the whole of a function that the user has compiled."""
        return not self.frame.is_entry or bool(self.breaks())

    def sites_in_eager(self, reason: str, module: fx.GraphModule | None) -> None:
        """Reports those of a graph, or else all that were traced, which may be past its end."""
        among = module and [location(node) for node in all_nodes(module) if notes(node).site]
        for site in self.tracer.sites:
            if among is None or Location(site.file, site.line) in among:  # type: ignore[operator]
                self._fall_back(dataclasses.replace(site, reason=reason))

    def graph_in_eager(self, reason: str, module: fx.GraphModule | None) -> None:
        """With no `module`, the frame has met a limit."""
        self.sites_in_eager(reason, module)
        where, kind = self._start(), "capture" if module else "limit"
        self.decide(Decision(where.file, where.line, kind, False, reason))

    def _after(self, error: Exception, tracer: Tracer) -> Plan | None:
        """The next plan, if a size that stock torch.compile would not have traced is to blame."""
        causes, plan = list(failures.causes(error)), tracer.plan
        if retry := next((cause for cause in causes if isinstance(cause, Retry)), None):
            in_branch = IN_BRANCH in retry.plan.opaque.values() and self.rewrites.places
            return plan if in_branch and self.rewrites.turn_on("own_sizes") else retry.plan
        # Stock torch.compile would have left a loop's body to Python, and to eager's own errors.
        ours = any(isinstance(cause, Error) for cause in causes)
        # Where Dynamo itself crashes, Python can still run the function.
        spared = (self.in_loop or (failures.is_internal(error) and not tracer.sized)) and not (
            ours or tracer.whole or tracer.sharded or failures.gave_up(error)
        )
        abandoned = (
            Plan(abandoned=f"it fails to compile ({_first_line(causes[-1])})") if spared else None
        )
        failed = failures.is_crash(error) or (failures.gave_up(error) and len(causes) > 1)
        if tracer.sharded and tracer.sized and failed and not (ours or plan.replicating):
            return dataclasses.replace(plan, replicating=True)
        fragile = self.is_fragile and not ours
        crashed = failures.is_crash(error) and error is not tracer.refusal
        if not (crashed and (tracer.sized or self.crash or fragile)):
            return abandoned
        need = next(filter(failures.needs_a_size, causes), None)
        detail = _first_line(need or causes[-1])
        log.debug("compiling %s again", self.frame.code.co_name, exc_info=error)
        for place in (*failures.suspects(error, self.trail), *self.trail):
            if place in tracer.eager_calls.candidates:
                reason = NEEDS_COUNT if need else f"it fails to compile with a count ({detail})"
                return dataclasses.replace(plan, opaque={**plan.opaque, place: reason})
        if fragile:
            return dataclasses.replace(plan, uncompiled=f"its graph fails to compile ({detail})")
        if self.frame.fullgraph or plan.refusing or (tracer.sharded and plan.breaking):
            return abandoned
        reason = f"torch cannot compile the code after it without its size ({detail})"
        breaking = Plan(breaking=reason, replicating=plan.replicating)
        return Plan(refusing=reason) if plan.breaking else breaking

    def _attempt(self, tracer: Tracer) -> Any:
        """Compiles the frame, and frees our errors of Dynamo's wrappers."""
        self.breaks = frames.breaks_from_now()
        changing = driver.varying.get(bytecode.resumed(self.frame.code), ())
        try:
            with (
                frames.as_variables(n for n in changing if type(self.frame.values.get(n)) is int),
                frames.capturing(not tracer.plan.refusing, numpy=not tracer.shortcuts.forbidden),
                warnings.catch_warnings(),
                patches.applied(
                    *patches.TRACING,
                    patches.calls(self._trace),
                    patches.cached_functions(tracer.shortcuts.cached_call),
                    patches.finished_graphs(self._compile_graph),
                    patches.whole_functions(tracer.plan.whole),
                    patches.rewritten_functions(self.rewrites),
                    patches.derivatives(self.trail),
                    patches.late_asserts(tracer.eager_calls.review),
                ),
            ):
                warnings.filterwarnings("ignore", "Error detected in")  # before a second try
                result = self.frame.compile()
        except Exception as error:
            self._failed(error, tracer)
            raise
        self._outline(self.breaks(), in_python=False)  # no backend is called for an empty graph
        self._record(self.breaks())
        if result.guarded_code:
            wrap = functools.partial(
                accounts.accounted, saving=self.saving, tracked=self.is_tracked
            )
            calls.shorten(result, self.frame.globals, wrap)
        if self.replays and result.guarded_code:
            replay.Replay(
                self.frame.code,
                handles=bool(tracer.handling),
                speculates=tracer.speculates or tracer.eager_calls.speculates,
                draws=self.draws,
                strict=self.options.strict,
            ).install(result)
        return result

    def _trace(self, *parts: Any) -> Any:
        self.budget.start_call(call := dynamo.Call(*parts))
        if any(map(is_dtensor, call.tensors)):
            self.budget.lift()  # every rank has to choose alike
        try:
            return self.tracer.trace(call)
        except Exception as error:  # Dynamo may turn it into a graph break
            if not self.tracer.refusal:
                self._note_crash(error, dynamo.current_location())
            raise
        finally:
            self.budget.end_call()

    def _note_crash(self, error: Exception, where: Location) -> None:
        if not self.crash and (fault := crashes.own_fault(error)):
            log.debug("nzpass has failed", exc_info=fault)
            self.crash = fault, where

    def _failed(self, error: Exception, tracer: Tracer) -> None:
        """Raises what should take the place of Dynamo's error, if anything."""
        stopped = failures.gave_up(error) or failures.needs_a_size(error)
        breaks = [*self.breaks(), *(frames.break_of(error) if stopped else ())]
        for cause in failures.causes(tracer.refusal or error):
            if isinstance(cause, _Replaced):
                raise cause
            if self.options.sync_free and isinstance(cause, UnsupportedError) and breaks:
                first = blockers.blocker(breaks[0])
                because = f"The graph breaks here: {first.reason}. {cause}"
                raise UnsupportedError(f"{first.quote().lstrip()}\n\n{because}") from None
            if cause is tracer.refusal or isinstance(cause, Error):
                raise cause.with_traceback(None) from None
            if isinstance(cause, InvalidCxxCompiler):
                raise CompilerError(
                    "nzpass builds its CPU kernels with a C++ compiler, and found none.",
                    fix="Install g++ (`apt install g++`, `dnf install gcc-c++`; on macOS, "
                    "`xcode-select --install`), or set CXX to the path of g++ or clang++.",
                ) from None
        if self.frame.fullgraph:
            if self.rewrites.add(error):
                if self.frame.code in _entries:
                    raise Retry(tracer.plan)
                _entries[code := _enter.__code__.replace()] = self.rewrites
                enter = torch.compile(
                    types.FunctionType(code, _enter.__globals__),
                    backend=self.frame.backend,
                    fullgraph=True,
                    **self.frame.backend_kwargs,
                )
                raise _Replaced(
                    bytecode.calling(self.frame.code, bytecode.positional(self.frame.code), enter)
                )
            self.rewrites.explain(error)
        elif self.in_loop and splitting.is_selecting_generator(self.frame.code):
            self._uncompiled(
                self._start(), "nzpass cannot compile a generator that Python iterates"
            )
        elif failures.gave_up(error):
            self._outline(breaks, in_python=True)
            self._record(breaks)
        elif stopped:
            self._outline(breaks, in_python=False)

    def _outline(self, breaks: list[frames.Break], in_python: bool) -> None:
        """Raises to have the frame replaced. `in_python` says that Dynamo has given up on it."""
        tracer, reason = self.tracer, "Dynamo cannot resume after the graph break"
        if self.frame.fullgraph or autograd.in_forward_mode():
            return
        on_data = bool(tracer.sized or tracer.sites or any(map(blockers.is_branch, breaks)))
        tell = functools.partial(_note_as_written, self.report, self.frame.code.co_filename)
        whole = False  # whether Python runs all of a function whose loop depends on the data
        rest_is_eager = in_python or any(map(blockers.ends_the_trace, breaks))
        for each in breaks[-1:]:
            # The rest of the function would compile again for each list, or else not at all.
            at_a_list = len(each.stack) == 1 and limits.ELEMENTS in each.message
            at_calls = at_a_list or (in_python and bool(tracer.sites) and not tracer.sharded)
            try:
                code = splitting.split(
                    self.frame.code,
                    each.stack[0].line,
                    self.frame.values,
                    on_data or self.in_loop,
                    at_calls,
                    tell,
                )
            except Unavailable as obstacle:
                part = "the body of its loop" if bytecode.has_loop(self.frame.code) else "its parts"
                reason = f"nzpass cannot compile {part}, since {obstacle}"
                if rest_is_eager and on_data:
                    self._uncompiled(each.stack[0], reason)
                    whole = in_python and not self.frame.code.co_flags & inspect.CO_GENERATOR
            else:
                if code:
                    self._record(breaks)
                    raise _Replaced(code)
        if in_python:
            self.sites_in_eager(f"Python runs this function: {reason}", None)
        if whole:
            self._record(breaks)
            raise _Replaced(
                driver.accounted(self.frame.code, breaks[-1].stack[0].line, tell), keeps_sites=True
            )

    def _start(self) -> Location:
        return Location(self.frame.code.co_filename, self.frame.code.co_firstlineno)

    def _uncompiled(self, where: Location, reason: str) -> None:
        """Sites that the trace never reached may run in ATen."""
        if self.options.strict or self.options.sync_free:
            raise UnsupportedError(f"Python runs the rest of this function: {reason}.", where)
        self.decide(Decision(where.file, where.line, "capture", False, reason))

    def _in_python(self, reason: str) -> Any:
        self.sites_in_eager(f"Python runs this function: {reason}", None)
        self._uncompiled(self._start(), reason)
        return bytecode.always(bytecode.copied(self.frame.code))

    def _fall_back(self, site: Site) -> None:
        self.options.permit(site)
        if site not in self.report.sites:
            log.info("%s:%d: %s", site.file, site.line, site)
            self.report.sites.append(site)

    def _note(self, name: str, reason: str) -> None:
        where, text = dynamo.current_location(), f"{name} runs in eager inside the graph: {reason}"
        self.decide(Decision(where.file, where.line, "capture", True, text))

    def decide(self, decision: Decision) -> None:
        _decide(self.report, decision)

    def _record(self, breaks: list[frames.Break]) -> None:
        for blocker in map(
            blockers.blocker, (b for b in breaks if regions.REASON not in b.message)
        ):
            # Dynamo may give a second reason for a break, as that it is in a loop.
            if all((b.file, b.line) != (blocker.file, blocker.line) for b in self.report.blockers):
                log.info("%s:%d: %s", blocker.file, blocker.line, blocker)
                self.report.blockers.append(blocker)


def _decide(report: Report, decision: Decision) -> None:
    if decision not in report.decisions:
        log.info("%s:%d: %s", decision.file, decision.line, decision)
        report.decisions.append(decision)


def _note_as_written(report: Report, file: str, line: int) -> None:
    """A driver keeps this, and so it holds no FrameCompiler, with that frame's tensors."""
    _decide(report, Decision(file, line, "capture", False, _AS_WRITTEN))


def _first_line(error: BaseException) -> str:
    return str(error).strip().partition("\n")[0].partition(reliances.UNHINTED)[0]
