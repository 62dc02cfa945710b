"""Compiles one frame with capture on. Where that fails, it tries again as `fallbacks` says."""

import inspect
import logging
import time
import types
import warnings
from collections.abc import Callable
from typing import Any, NoReturn

from torch import fx

from nzpass import crashes, passes
from nzpass._torch import autograd, bytecode, calls, dynamo, failures, frames, patches
from nzpass._torch.dtensors import is_dtensor
from nzpass._torch.dynamo import Handling
from nzpass._torch.inductor import InvalidCxxCompiler
from nzpass._torch.nodes import all_nodes, assert_scalar, location
from nzpass._torch.symbols import bound_symbols
from nzpass.capture import blockers, dynamic_sizes, entries, limits, recovery, regions
from nzpass.capture.branches import aliases
from nzpass.capture.branches.retracing import Rewrites
from nzpass.capture.calls.eager_fallback import IN_BRANCH
from nzpass.capture.calls.tracer import Tracer
from nzpass.capture.fallbacks import FALLBACKS, Failure
from nzpass.capture.loops import driver, splitting
from nzpass.capture.loops.candidates import Candidates
from nzpass.capture.reporting import FrameReport
from nzpass.capture.restrictions import Restrictions, Retry
from nzpass.capture.syntax.source import Unavailable
from nzpass.config import Options
from nzpass.errors import CompilerError, Error, UnsupportedError
from nzpass.graph import markers
from nzpass.graph.notes import notes
from nzpass.passes.context import Context
from nzpass.report import Compile, Location, Report
from nzpass.runtime import accounts, eager, flattened
from nzpass.runtime.replay import Replay, Rollback
from nzpass.runtime.wrapper import GraphCall

log = logging.getLogger("nzpass")

_OVER_BUDGET = "this function runs in eager, with all that it calls"
_OVER_LIMIT = "it has reached Dynamo's recompile limit, so Python runs it for any new kind of input"
_UNREPEATABLE = "if a later call failed, the function would run again, and its effects would remain"
_TOO_LARGE = "if a later call failed, this write would have to be undone, and its target is large"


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
        self.entry = entries.of_callers.get(frame.code)
        self.code = self.entry.code if self.entry else frame.code  # of the program's function
        start = Location(self.code.co_filename, self.code.co_firstlineno)
        self.reporter, self.in_loop = FrameReport(report, options, start), driver.is_driving()
        flattens = not (options.sync_free or options.regions or "flatten_loops" in options.disable)
        loops = Candidates(flattens, remembers=not frame.fullgraph)
        loops.outermost = None if frame.code in entries.called else frame.code
        own = (*frame.code.co_varnames, *frame.code.co_freevars)
        loops.lists = [n for n in own if isinstance(frame.values.get(n), (list, tuple, dict))]
        self.rewrites = self.entry.rewrites if self.entry else Rewrites(loops)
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
                result = self._attempts()
        except limits.OutOfTime as limit:
            del report.sites[sites:]
            self.reporter.graph_in_eager(f"{_OVER_BUDGET}: {limit}")
            plain = bytecode.calling(code, bytecode.positional(code), calls.undisturbed)
            result, report.graphs = bytecode.always(plain), graphs
        if not self.has_graph and any(len(each.stack) > 1 for each in self.breaks()):
            limits.forwarders[code] = limits.forwarders.get(code, bytecode.resumed(code) is code)
        for loop in self.rewrites.loops.met:
            where, reason = self.rewrites.loops.refused[loop]
            self.reporter.decide(
                where,
                "flatten_loops",
                False,
                f"the loop on line {loop.line} runs round by round, since {reason}",
            )
        if self.has_graph:
            limits.forwarders[bytecode.resumed(code)] = False
            where, name = self.reporter.start, bytecode.resumed(self.code).co_name
            figures = time.perf_counter() - start, report.graphs > graphs, frames.region_of(result)
            report.compiles.append(Compile(where.file, where.line, name, *figures))
        if self.crash:
            crashes.warn(*self.crash)
        return result

    def _attempts(self) -> Any:
        records: tuple[list[Any], ...] = (
            self.report.sites,
            self.report.decisions,
            self.report.blockers,
            self.report.diagrams,
        )
        starts, restrictions = list(map(len, records)), Restrictions()
        if autograd.in_forward_mode() and not self.frame.fullgraph:
            if not (self.options.strict or self.options.sync_free):
                return bytecode.this_time_in_python()  # Dynamo would skip the function for good
            restrictions = Restrictions(
                refusing="a compiled graph does not carry the tangents of forward mode"
            )
        while True:
            self.tracer = Tracer(
                restrictions,
                self.frame.fullgraph,
                self.in_loop,
                self.options,
                self.reporter,
                self.rewrites.loops,
            )
            self.rewrites.forget_codes()
            self.tracer.is_guarded = bool(driver.guarded.get(bytecode.resumed(self.code)))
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
                    self.reporter.graph_in_eager(_OVER_LIMIT)
                    return bytecode.from_now_in_python()
                if (weaker := self._after(error, self.tracer)) is None:
                    if failures.is_for_one_call(error) and not self.frame.fullgraph:
                        return bytecode.always(bytecode.copied(self.frame.code))
                    raise
                nodes = (node for node in failures.nodes_at(error) if node.stack_trace)
                places = [*map(location, nodes), *self.reporter.traced, self.reporter.start]
                self._note_crash(error, places[0])
                if not self.crash:
                    failures.release_frames(error)
                if weaker.abandoned:
                    self.reporter.sites_in_eager(f"Python runs this function: {weaker.abandoned}")
                    self.reporter.rest_in_python(self.reporter.start, weaker.abandoned)
                    return bytecode.always(bytecode.copied(self.frame.code))
            finally:
                FrameCompiler.current = outer
                self.tracer.body.close()
            restrictions = weaker
            for record, start in zip(records, starts, strict=True):
                del record[start:]

    def _compile_graph(self, module: fx.GraphModule, compile: Callable[[], Any]) -> Any:
        tracer = self.tracer
        self.has_graph = True
        recovery.release(module)
        if any(node.meta.get("nn_module_stack") for node in module.graph.nodes):
            dynamo.guard_global_hooks()
        self.draws = dynamo.draws_in_python()
        self._outline(self.breaks(), in_python=False)
        tracer.review(module)
        if not (self.guessed or tracer.sharded or self.options.sync_free):
            self.guessed = True
            if dynamic_sizes.let_lengths_vary(module, self.in_loop, self.is_fragment()):
                raise Retry(tracer.restrictions)
        if self.rewrites.places:
            aliases.require_unnoticed_copies(module)
            if self.rewrites.now_measures(module):
                raise Retry(tracer.restrictions)
        context = Context(self.options, self.report, compiling=True, must_flatten=tracer.fullgraph)
        context.may_give_up = not (tracer.whole or autograd.saving_through_hooks())
        compile = self._flatten(module, context, compile)
        if not recovery.can_run_in_eager(module):
            return compile()
        own = self.in_loop or any(map(bound_symbols, all_nodes(module)))
        found = recovery.recovery_of(module, dynamo.conditions() - tracer.counts.facts, own)
        if own or tracer.handling == Handling.EXCEPT:
            self._make_recoverable(module, found)
        if not self.options.sync_free:
            passes.keep_unused_checks(module, context)
        fields: dict[str, Any] = {"hidden_results": context.hidden_results}
        if found.large or found.unrepeatable:
            asserts = (node for node in all_nodes(module) if node.target is assert_scalar)
            fields["asserts"] = {str(node.args[1]): location(node) for node in asserts}
        elif found.may_fail or recovery.may_fail_late(module):
            self.replays, fields["rollback"] = True, Rollback(found.written, found.saved)
        return GraphCall.of(compile(), **fields)

    def _flatten(
        self, module: fx.GraphModule, context: Context, compile: Callable[[], Any]
    ) -> Callable[[], Any]:
        """Flattens the graph's loops, and gives what then stands for `compile`."""
        tracer, begins = (
            self.tracer,
            module.graph.find_nodes(op="call_function", target=markers.begin),
        )
        loops = [f"{body.file}:{body.line}" for body in map(markers.body_of, begins)]
        if begins and (not recovery.can_run_in_eager(module) or dynamo.draws_in_python()):
            reason = "its graph has a tensor subclass, or a number from Python's `random`"
            tracer.loops.refuse(None, None, reason)
            raise Retry(Restrictions())
        tracer.flattened, first = bool(begins), len(module.graph.output_node().args[0])  # type: ignore[arg-type]
        tracer.speculates |= bool(begins)
        tracer.loops.run_pass(module, context)

        def wrapped() -> Any:
            overlap, run = eager.overlap_test(module), compile()
            run = flattened.unless_overlapping(run, overlap) if overlap else run
            run = run if tracer.whole else flattened.watched(run, loops)
            return flattened.gated(run, context.members, first) if context.members else run

        return wrapped if begins else compile

    def _make_recoverable(self, module: fx.GraphModule, found: recovery.Recovery) -> None:
        """Breaks the graph at each effect that a replay would repeat, unless none would be lost."""
        tracer = self.tracer
        effects = dynamo.side_effects() or any(notes(node).writes for node in all_nodes(module))
        needed = tracer.handling or effects or found.on_counts
        causes = dict.fromkeys(found.unrepeatable if needed else (), _UNREPEATABLE)
        causes |= {node: _TOO_LARGE for nodes in found.large.values() for node in nodes}
        places = {
            node.meta.get("stack_trace") or "": f"{notes(node).called} runs in eager: {reason}"
            for node, reason in causes.items()
        }
        if not tracer.whole and (new := places.keys() - tracer.restrictions.breaks.keys()):
            breaks = {**tracer.restrictions.breaks, **{place: places[place] for place in new}}
            raise Retry(tracer.restrictions.but(breaks=breaks))
        if found.unrepeatable and tracer.handling == Handling.EXCEPT:
            raise UnsupportedError(
                f"nzpass cannot keep this call in a graph that has a handler: {_UNREPEATABLE}.",
                location(found.unrepeatable[0]),
                "Let the graph break there, or test the data in place of catching an error.",
            )
        found.saved += found.large
        found.large = {}

    def is_fragment(self) -> bool:
        """Whether its graph is less than the whole of a function that the user has compiled."""
        return not (self.entry.is_users if self.entry else self.frame.is_entry) or bool(
            self.breaks()
        )

    def _after(self, error: Exception, tracer: Tracer) -> Restrictions | None:
        """The restrictions for the next attempt, if there is to be one."""
        if retry := next((c for c in failures.causes(error) if isinstance(c, Retry)), None):
            in_branch = IN_BRANCH in retry.restrictions.opaque.values() and self.rewrites.places
            again = in_branch and self.rewrites.turn_on("own_sizes")
            return tracer.restrictions if again else retry.restrictions
        log.debug("%s has failed to compile", self.frame.code.co_name, exc_info=error)
        failure = Failure(error, tracer, self.trail, self.is_fragile, bool(self.crash))
        return next(filter(None, (fallback(failure) for fallback in FALLBACKS)), None)

    def _attempt(self, tracer: Tracer) -> Any:
        """Compiles the frame, and frees our errors of Dynamo's wrappers."""
        self.breaks = frames.breaks_from_now()
        changing = driver.varying.get(bytecode.resumed(self.frame.code), ())
        integers = (f"L['{n}']" for n in changing if type(self.frame.values.get(n)) is int)
        try:
            with (
                frames.as_variables(self.entry.integers if self.entry else integers),
                frames.capturing(
                    not tracer.restrictions.refusing, numpy=not tracer.shortcuts.forbidden
                ),
                warnings.catch_warnings(),
                patches.applied(
                    *patches.TRACING,
                    patches.calls(self._trace),
                    patches.cached_functions(tracer.shortcuts.cached_call),
                    patches.finished_graphs(self._compile_graph),
                    patches.whole_functions(tracer.restrictions.whole),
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
        self.reporter.breaks(self.breaks())
        if result.guarded_code:
            account: dict[str, Any] = {
                "calls": 1,
                "saving": self.saving,
                "is_tracked": self.is_tracked,
            }
            # Python calls a bound method faster than it calls an object.
            calls.shorten(result, self.frame.globals, lambda g: GraphCall.of(g, **account).__call__)
        if self.replays and result.guarded_code:
            Replay(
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
        if tracer.loops.recovers(error, tracer.body):
            raise Retry(Restrictions())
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
            if tracer.loops.want_for(error) or self.rewrites.add(error):
                self._rewrite(True)
            self.rewrites.explain(error)
        elif self.in_loop and splitting.is_selecting_generator(self.frame.code):
            self.reporter.rest_in_python(
                self.reporter.start, "nzpass cannot compile a generator that Python iterates"
            )
        elif failures.gave_up(error):
            self._outline(breaks, in_python=True)
            self.reporter.breaks(breaks)
        elif stopped:
            self._outline(breaks, in_python=False)

    def _rewrite(self, outermost: bool) -> NoReturn:
        """Traces again, with its callees rewritten, or the `outermost` function too."""
        if self.entry or not outermost:
            raise Retry(self.tracer.restrictions)
        raise _Replaced(entries.replacement(self.frame, self.rewrites))

    def _outline(self, breaks: list[frames.Break], in_python: bool) -> None:
        """Raises to have the frame replaced. `in_python` says that Dynamo has given up on it."""
        tracer, reason = self.tracer, "Dynamo cannot resume after the graph break"
        if self.frame.fullgraph or autograd.in_forward_mode():
            return
        on_data = bool(tracer.sized or self.reporter.traced or any(map(blockers.is_branch, breaks)))
        for each in breaks[-1:] if not tracer.sharded else ():
            if (depth := tracer.loops.want(each, on_data or self.in_loop)) is not None:
                self._rewrite(not depth)
            if self.entry:
                if limits.ROUNDS not in each.message:
                    tracer.loops.refuse_around(each)
                raise _Replaced(bytecode.copied(self.frame.code))
        tell = self.reporter.loop_as_written
        whole = False  # whether Python runs all of a function whose loop depends on the data
        rest_is_eager = in_python or any(map(blockers.ends_the_trace, breaks))
        for each in breaks[-1:]:
            # The rest of the function would compile again for each list, or else not at all.
            at_a_list = len(each.stack) == 1 and limits.ELEMENTS in each.message
            at_calls = at_a_list or (
                in_python and bool(self.reporter.traced) and not tracer.sharded
            )
            try:
                code = splitting.split(
                    self.frame.code,
                    each.stack[0].line,
                    self.frame.values,
                    on_data or self.in_loop,
                    at_calls,
                    tell,
                    tracer.loops,
                )
            except Unavailable as obstacle:
                part = "the body of its loop" if bytecode.has_loop(self.frame.code) else "its parts"
                reason = f"nzpass cannot compile {part}, since {obstacle}"
                if rest_is_eager and on_data:
                    self.reporter.rest_in_python(each.stack[0], reason)
                    whole = in_python and not self.frame.code.co_flags & inspect.CO_GENERATOR
            else:
                if code:
                    self.reporter.breaks(breaks)
                    raise _Replaced(code)
        if in_python:
            self.reporter.sites_in_eager(f"Python runs this function: {reason}")
        if whole:
            self.reporter.breaks(breaks)
            raise _Replaced(
                driver.accounted(self.frame.code, breaks[-1].stack[0].line, tell), keeps_sites=True
            )
