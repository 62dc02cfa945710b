"""Watches the calls that Dynamo traces, and steps in at the data-dependent ones."""

import contextlib
import dataclasses
import math
from collections.abc import Callable, Hashable, Iterator
from typing import Any, NoReturn

import torch
from torch import Tensor, fx

from nzpass._torch import autograd, dynamo, failures, frames
from nzpass._torch.dtensors import is_dtensor, is_regular, is_supported
from nzpass._torch.dynamo import Handling
from nzpass._torch.fakes import storage_of, tree_leaves
from nzpass._torch.nodes import SHAPE_READS, check, first_argument, function_of, may_mutate
from nzpass._torch.symbols import forget_symbols_outside, is_data_dependent, is_sized, symbols_of
from nzpass.capture import broadcasts, consumers, lengths, limits, numbers, regions, replay
from nzpass.capture.counts import EqualCounts
from nzpass.capture.eager_calls import EagerCalls
from nzpass.capture.notes import notes
from nzpass.capture.plans import Plan, Retry
from nzpass.capture.shortcuts import Shortcuts
from nzpass.config import Options
from nzpass.distributed.description import Operation
from nzpass.distributed.plans import AUTOCAST, MASK
from nzpass.errors import Error, UnsupportedError
from nzpass.graph import any_count
from nzpass.graph.sizes import same_size
from nzpass.report import Site, hints
from nzpass.sites import registry, stand_ins

_CAUGHT = "a handler may catch its errors, of which compiled code does not raise all"
_OVERWRITING = {"setitem", "copy_", "fill_", "zero_", "index_copy_", "index_fill_", "masked_fill_"}
_EAGER_ERRORS = (RuntimeError, IndexError, ValueError)


class Tracer:
    """Follows one attempt to compile a frame.

    `fall_back` is told of each site that is left to eager, and `note` of each other call that is.
    """

    # The call that is being traced, and its name in the report.
    _call: dynamo.Call
    _name: str

    def __init__(
        self,
        plan: Plan,
        fullgraph: bool,
        in_loop: bool,
        options: Options,
        fall_back: Callable[[Site], None],
        note: Callable[[str, str], None],
    ) -> None:
        self.plan, self.fullgraph, self.fall_back = plan, fullgraph, fall_back
        self.note, self.in_loop = note, in_loop  # one that Python runs
        self.whole = fullgraph or options.strict or options.sync_free  # no site may fall back
        self.sync_free, self.regions = options.sync_free, options.regions
        self.counts, self.numbers = EqualCounts(), numbers.Numbers(self, plan.typed)
        self.shortcuts = Shortcuts(self, not fullgraph and (in_loop or plan.no_shortcuts))
        self.eager_calls = EagerCalls(plan, self.counts, self._runs_in_eager, options, fullgraph)
        self.unrolling = limits.Unrolling(plan.varying_rounds)
        self.sites: list[Site] = []  # those that are in the graph
        self._aliases: dict[Hashable, fx.Node] = {}
        self.sized = False  # whether it has met a size or a number that depends on the data
        self.sharded = False  # whether a site is on DTensors, which eager cannot run
        self.refusal: BaseException | None = None  # to be raised in place of Dynamo's error
        self.handling = Handling.NOTHING  # the most that is done with any call's errors
        self.is_guarded = False  # whether it is a part of a loop whose driver has a handler for it
        self.speculates = False  # whether the graph asserts what eager does not require

    @property
    def may_break(self) -> bool:
        return not (self.fullgraph or self.sync_free or dynamo.in_branch())

    def trace(self, call: dynamo.Call) -> Any:
        """The fake result of a call."""
        if reason := self.plan.breaks.get(call.stack_trace):
            self._break_at(call, reason)
        on_counts = any(map(is_sized, tree_leaves([call.args, call.kwargs])))
        try:
            return self._trace(call, on_counts)
        except (RuntimeError, IndexError) as error:
            *_, cause = failures.causes(error)
            plain = not (on_counts or self.sharded or any(map(dynamo.own_dispatch, call.tensors)))
            if type(cause) in _EAGER_ERRORS and self.may_break and plain:
                self.refusal = None  # eager raises its own error, after the earlier effects
                dynamo.break_graph(f"{call.name} fails: {cause}")
            raise

    def _break_at(self, call: dynamo.Call, reason: str) -> None:
        """Other calls may have the same stack trace."""
        if reason.startswith(f"{call.name} "):
            if op := registry.of_call(call.spelling, call.args, call.kwargs):
                self._name = registry.called(op, call.spelling)
                self.fall_back(self._here(reason))
            dynamo.break_graph(reason)

    def _trace(self, call: dynamo.Call, on_counts: bool) -> Any:
        """`on_counts` says that an argument has a count, which the call itself may fix."""
        inputs = call.tensors
        self._call, self._name, spelled = call, call.name, registry.SPELLINGS.get(call.spelling)
        if spelled:
            self._name = registry.called(spelled, call.spelling)
            if spelled.checks_data:
                call.node.meta[registry.CHECKS_DATA] = True
        spelling, given = call.spelling, (call.args, call.kwargs)
        operation = self._on_shards(call)
        if operation:
            result = self._sharded(call, operation)
        elif on_counts and any(map(is_dtensor, inputs)):
            result = self._after_shards(call)
        elif numbers.is_arithmetic(call):
            result = self.numbers.trace(call)
            self.eager_calls.note_comparison(result)
        else:
            result = self._unsharded(call)
        if not all(is_regular(tensor) for tensor in inputs if is_dtensor(tensor)):
            forget_symbols_outside(dynamo.shape_env(), result)  # DTensor reads its offsets as data
        if self.sharded:
            call.node.meta[AUTOCAST] = autograd.autocast_state()
        self.sized |= any(map(symbols_of, tree_leaves(result)))
        computed = any(isinstance(leaf, Tensor) for leaf in tree_leaves(result))
        breaks = self.plan.breaking and computed and not operation
        if breaks and any(is_data_dependent(t.numel()) for t in inputs):
            dynamo.break_graph(self.plan.breaking)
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
        if call.written and self.in_loop:
            self._break_if_tracked(call, is_site)
        self.shortcuts.require_pythons_dtype(call, result)
        self._take_notes(call, spelling, is_site)
        if computed or call.written or on_counts:
            self._break_if_caught(call)
        if self.may_break and not self.sharded and dynamo.is_outermost():
            if self.regions:
                regions.require_inside(call, is_site)
            limits.require_short_sizes(call, result)
            reads = spelling == "item" and any(map(symbols_of, tree_leaves(result)))
            if is_site or reads or self.sized or self.in_loop:
                self.unrolling.note(call, is_site or reads)
        if is_site:
            self.sites.append(self._here(""))
        return result

    def _take_notes(self, call: dynamo.Call, spelling: str, is_site: bool) -> None:
        found, effects = notes(call.node), call.effects
        found.writes, found.site = set(map(storage_of, call.written)), is_site
        aliases = [t for t in call.tensors if storage_of(t) in found.writes]
        found.overwrites = spelling in _OVERWRITING and len(aliases) == 1
        found.random, found.unknown = effects.random, effects.unknown
        found.reshapes = effects.reshapes or call.rebinds
        self.shortcuts.note(call)
        found.checks |= effects.checks or spelling == "one_hot"
        if is_site and registry.CHECKS_DATA in call.node.meta:
            found.checks |= not self._values_fit(call)
        if found.checks:
            replay.hold(call.node)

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
        plan = self.plan
        if typed := self.numbers.with_visible_types() - plan.typed:
            plan = dataclasses.replace(plan, typed=plan.typed | typed)
        if views := self.eager_calls.escaping_copies(module) - plan.views:
            plan = dataclasses.replace(plan, views=plan.views | views)
        if self.shortcuts.are_new() and not self.fullgraph:
            plan = dataclasses.replace(plan, no_shortcuts=True)
        if self.unrolling.has_changed():
            plan = dataclasses.replace(plan, varying_rounds=True)
        if plan is not self.plan:
            raise Retry(plan)

    def _unsharded(self, call: dynamo.Call) -> Any:
        op = registry.of_call(call.spelling, call.args, call.kwargs)

        def natively() -> Any:
            first = first_argument(call.args, call.kwargs)
            if not isinstance(first, Tensor):
                return call.run()
            if call.spelling in registry.SUBSCRIPTS:
                consumers.check_subscript(self, call)
            return op.trace(self, call) if op else consumers.trace(self, call, first)

        call.is_site = call.writes_values = bool(op and op.writes and len(call.args) > 2)
        if (op and op.name != "isin") or call.spelling.startswith("scatter"):
            lengths.equate_lengths(call)
        if call.spelling in (*registry.SPELLINGS, "item"):
            self._use_aliases(call)
        if not any(is_sized(node.meta.get("example_value")) for node in call.node.all_input_nodes):
            return natively()
        may_break = not (self.fullgraph or dynamo.in_branch())
        broadcasts.let_counts_broadcast(call, self.counts, may_break)
        refusal, result = self.refusal, self.eager_calls.trace(call, natively)
        self.refusal = refusal  # eager takes what torch refused to trace
        return result

    def _runs_in_eager(self, call: dynamo.Call, reason: str) -> None:
        if call.is_site:
            with self.site():
                self.fall_back(self._here(reason))
        else:
            self.note(call.name, reason)

    def _use_aliases(self, call: dynamo.Call) -> None:
        """A fake tensor remembers its count, and an alias of it starts afresh.

        What one branch asserts of a remembered count would bind all. After a `cond`, Dynamo
        forgets the counts, but AOTAutograd, which has to find the same symbols, does not.
        """
        for source in call.node.all_input_nodes:
            fake = source.meta.get("example_value")
            if not isinstance(fake, Tensor):
                continue
            key = source, dynamo.version(fake), dynamo.epoch()
            if key in self._aliases:
                call.use_instead(source, self._aliases[key])
            elif dynamo.forgot_a_count(fake) or (source.op == "placeholder" and dynamo.in_branch()):
                self._aliases[key] = call.replace_argument(source, torch.ops.aten.alias.default)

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
            self.fall_back(self._here(reason))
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

    def _on_shards(self, call: dynamo.Call) -> Operation | None:
        name = stand_ins.name_of(call.node)
        with self.site():
            return stand_ins.describe(name, call.args, call.kwargs) if name else None

    def _after_shards(self, call: dynamo.Call) -> Any:
        """With a count, DTensor cannot trace many calls that plain tensors can."""
        node, name = call.node, call.spelling or call.name
        if (
            may_mutate(node)
            or not stand_ins.is_op(node)
            or name in (*SHAPE_READS, *consumers.CHECKED)
        ):
            return self._unsharded(call)
        own = call.tensors[0].is_floating_point() and any_count.FUNCTIONS.get(call.spelling)
        function = own or function_of(node)
        # DTensor's gradient of a mean squared error divides by the size of the shard.
        if not (self.plan.replicating or name == "mse_loss"):
            try:
                result = self._unsharded(call)
                if all(map(is_supported, filter(is_dtensor, tree_leaves(result)))):
                    return result
            except (RuntimeError, TypeError) as error:
                if not any(isinstance(c, failures.OF_DTENSOR) for c in failures.causes(error)):
                    raise
        return call.run_as(stand_ins.on_replicas(function, name))

    def _sharded(self, call: dynamo.Call, operation: Operation) -> Any:
        self.sharded = True
        frames.keep_compiling()
        masks = [t for t in operation.operands.values() if operation.masked or operation.assigned]
        if masks and (mask_node := call.node_of(masks[1])):
            call.node.meta[MASK] = self.counts.identity(mask_node)
        with self.site():
            result = call.run_as(stand_ins.SHARDED[str(stand_ins.name_of(call.node))])
            if operation.masked:
                source, mask = operation.operands.values()
                self.counted(result, mask, math.prod(source.shape[d] for d in operation.masked))
            return result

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
        if self.plan.refusing:
            self.leave_to_eager(self.plan.refusing)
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
        self.fall_back(self._here(reason))
        dynamo.break_graph(f"{self._name} runs in eager: {reason}", hint)

    def require_no_gradient(self) -> None:
        tracked = torch.is_grad_enabled() and any(t.requires_grad for t in self._call.tensors)
        if tracked and not self.fullgraph:
            reason = "its input needs a gradient, for which torch has no formula"
            self.leave_to_eager(reason, hints.DETACH)

    def counted(self, result: Any, mask: Tensor, length: Any) -> Any:
        """Records what later operations may need to know of the count that a call introduced."""
        for count in dynamo.new_sizes():
            if isinstance(length, torch.SymInt):  # torch itself records a constant bound
                self.counts.state(count <= length)
            if same_size(length, mask.numel()) and (node := self._call.node_of(mask)):
                self.counts.equate(node, count)
                notes(self._call.node).equal = self.counts.firsts
        return result
