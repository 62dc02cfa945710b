"""Keeps a call in the graph when torch cannot trace it for every count: it runs there in eager."""

from collections import defaultdict
from collections.abc import Callable
from typing import Any, NoReturn

import torch
import torch.nn.functional as F
from torch import Tensor, fx

from nzpass._torch import dynamo, failures
from nzpass._torch.fakes import storage_of, tree_leaves
from nzpass._torch.symbols import symbols_of
from nzpass.capture.calls import broadcasts, opaque
from nzpass.capture.calls.counts import EqualCounts
from nzpass.capture.calls.probes import Outcome, Probe
from nzpass.capture.restrictions import Restrictions, Retry
from nzpass.config import Options
from nzpass.errors import Error
from nzpass.graph.notes import notes, storages_of

NEEDS_COUNT = "torch cannot trace it without knowing the count"
_ASSERTS = "torch would trace it for fewer counts than eager takes"
_FIXES = "torch would compile it again for each value of one of its arguments"
IN_BRANCH = "what it requires of the count has to hold only where this branch is taken"
_OPERANDS = (Tensor, torch.SymInt, torch.SymFloat, int, float)


class EagerCalls:
    """`report` is told of each such call, and the reason."""

    def __init__(
        self,
        restrictions: Restrictions,
        counts: EqualCounts,
        report: Callable[[dynamo.Call, str], None],
        options: Options,
        fullgraph: bool,
    ) -> None:
        self.restrictions, self.counts, self.report = restrictions, counts, report
        self.options, self.may_break = options, not fullgraph
        # The calls that are traced, and could run in eager.
        self.candidates: dict[str, list[Probe]] = {}
        self.originals: dict[Any, Any] = {}  # of the symbols in the pieces of a split graph
        # The places that gave a copy for a view, under the storages of the copy and its source.
        self._views: dict[int | None, set[str]] = defaultdict(set)
        self._copies = set[int | None]()
        # Whether the graph takes a size that the probes have shown, or fewer counts than eager.
        self.speculates = False

    def trace(self, call: dynamo.Call, natively: Callable[[], Any]) -> Any:
        """The fake result of a call whose arguments have a size that depends on the data."""
        place = call.stack_trace
        if not _is_plain(call):
            return natively()
        if (
            call.spelling in broadcasts.EXPANDS
            and not call.kwargs
            and place not in self.restrictions.views
        ):
            self._expand_a_copy(call)
        probe, before = Probe(call, self.counts.firsts), dynamo.conditions()
        if place in self.restrictions.opaque or place in self.restrictions.views:
            if place not in self.restrictions.views and (outcome := self._usable(probe)):
                return self._run(
                    call, probe, outcome, self.restrictions.opaque.get(place, NEEDS_COUNT)
                )
            if self.may_break and not dynamo.in_branch() and self._is_view(probe):
                dynamo.break_graph(f"{call.name} gives a view, and {NEEDS_COUNT}")
            self.speculates = True
            return natively()
        outer = dynamo.sizes_outside_branch()  # before the call, which may fix one of them
        try:
            result = natively()
        except (RuntimeError, IndexError) as error:
            deliberate = failures.is_deliberate(error) or isinstance(error, Error)
            if deliberate or not (outcome := self._usable(probe)):
                raise
            if dynamo.conditions() != before:
                self._retry(place, NEEDS_COUNT)
            dynamo.forget_new_sizes()
            return self._run(call, probe, outcome, NEEDS_COUNT)

        self.note_comparison(result)
        if any(isinstance(leaf, Tensor) for leaf in tree_leaves(result)) or call.written:
            if any(symbols_of(condition) & outer for condition in dynamo.conditions() - before):
                self._retry(place, IN_BRANCH)
            # If the options forbid running it in eager, it takes only the counts that torch does.
            if not (self.options.sync_free or (call.is_site and self.options.strict)):
                if probe.accepts_other_than(call.asserted):
                    self._retry(place, _ASSERTS)
                if self.may_break and not call.is_site and probe.is_fixed_needlessly():
                    self._retry(place, _FIXES)
                if not call.is_site or call.writes_values:
                    self.candidates.setdefault(place, []).append(probe)
            else:
                self.speculates |= bool(call.asserted)
        return result

    def _expand_a_copy(self, call: dynamo.Call) -> None:
        source = call.args[0]
        if storage_of(source) not in map(storage_of, dynamo.inputs()):
            broadcasts.let_counts_expand(call, self.counts)
            if (copy := call.args[0]) is not source:
                self._note_copy(call, [source], [copy])

    def review(self, place: str, condition: Any) -> None:
        """Is told what torch asserts later, as it decomposes or differentiates a call."""
        probes, condition = self.candidates.get(place, ()), condition.xreplace(self.originals)
        if any(probe.accepts_other_than({condition}) for probe in probes):
            self._retry(place, _ASSERTS)

    def note_comparison(self, result: Any) -> None:
        """Makes one call of the function in torch.nn.functional that is comparing a count."""
        if not (isinstance(result, torch.SymBool) and symbols_of(result)):
            return
        names = [code.co_name for code in dynamo.current_codes() if code.co_filename == F.__file__]
        function = getattr(F, names[-1], None) if names else None
        if function and function not in self.restrictions.whole:
            raise Retry(self.restrictions.but(whole=self.restrictions.whole | {function}))

    def _is_view(self, probe: Probe) -> bool:
        return bool((outcome := probe.learn()) and outcome.views)

    def watch_writes(self, call: dynamo.Call, tensors: list[Any]) -> None:
        """Eager has these share memory, and the trace does not. A write to one starts it again."""
        for tensor in tensors:
            self._views[storage_of(tensor)].add(call.stack_trace)

    def _note_copy(self, call: dynamo.Call, sources: list[Any], copies: list[Any]) -> None:
        self.watch_writes(call, [*sources, *copies])
        self._copies.update(map(storage_of, copies))

    def escaping_copies(self, module: fx.GraphModule) -> set[str]:
        """The places whose copies are among the graph's results, where anyone may write to them."""
        results = storages_of(*module.graph.output_node().all_input_nodes)
        return {place for storage in results & self._copies for place in self._views[storage]}

    def note_writes(self, call: dynamo.Call) -> None:
        if places := {place for t in call.written for place in self._views[storage_of(t)]}:
            raise Retry(self.restrictions.but(views=self.restrictions.views | places))

    def _retry(self, place: str, reason: str) -> NoReturn:
        raise Retry(self.restrictions.but(opaque={**self.restrictions.opaque, place: reason}))

    def _usable(self, probe: Probe) -> Outcome | None:
        """The result is a copy where eager's is a view, so the caller must not have its source."""
        outcome = probe.learn()
        if not outcome or not outcome.recipe.results:
            return None
        sources = {storage_of(probe.tensors[place]) for place in outcome.views}
        return outcome if sources.isdisjoint(map(storage_of, dynamo.inputs())) else None

    def _run(self, call: dynamo.Call, probe: Probe, outcome: Outcome, reason: str) -> Any:
        self.report(call, reason)
        self.speculates = notes(call.node).checks = True
        nodes = probe.nodes["tensor"], probe.nodes["integer"]
        call.set_arguments(outcome.recipe.filed(), *nodes, outcome.sizes)
        result = call.run_as(opaque.eager_call)
        if outcome.views:
            self._note_copy(call, [probe.tensors[p] for p in outcome.views], tree_leaves(result))
        return result


def _is_plain(call: dynamo.Call) -> bool:
    """Whether it is a function of torch's own, on ordinary tensors and numbers."""
    module = (getattr(call.node.target, "__module__", None) or "").partition(".")[0]
    own = call.node.op == "call_method" or module in ("torch", "_operator")
    fakes = [node.meta.get("example_value") for node in call.node.all_input_nodes]
    return (
        own
        and call.kwargs.get("out") is None
        and all(isinstance(fake, _OPERANDS) for fake in fakes)
        and not any(dynamo.own_dispatch(fake) for fake in fakes if isinstance(fake, Tensor))
        and not dynamo.in_transform()
    )
