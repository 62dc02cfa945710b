"""Finds the calls before some uses of one selection that can run on the selected rows alone."""

import functools
import operator
import re
from collections import defaultdict
from collections.abc import Iterable, Sequence
from dataclasses import dataclass, field
from typing import Any

import torch
from torch import Tensor, fx

from nzpass._torch import autograd, dynamo, failures
from nzpass._torch.fakes import storage_of
from nzpass._torch.nodes import SHAPE_READS, function_of, may_mutate, spelling
from nzpass._torch.symbols import bound_symbols
from nzpass.graph.notes import fake_of, inner_nodes, notes, storages_of, tensors_of
from nzpass.graph.sizes import value
from nzpass.graph.values import may_alias
from nzpass.passes import tracing
from nzpass.passes.costs import nbytes
from nzpass.passes.upstream import decompositions
from nzpass.passes.upstream.hazards import Hazards, writes
from nzpass.passes.upstream.uses import Use
from nzpass.rows import table
from nzpass.rows.interpreter import NoRule
from nzpass.rows.places import Demand
from nzpass.rows.selected import Selected
from nzpass.rows.table import Kind
from nzpass.sites import dtensor_dispatch

aten = torch.ops.aten
Wanted = dict[int, Demand]  # under the number of each result that is used
_VIEWS = Kind.MOVE, Kind.RESHAPE, Kind.EXPAND
_SIZES = aten.sym_size.int, aten.sym_numel.default, aten._assert_tensor_metadata.default
_LIKE = "zeros_like", "ones_like", "empty_like", "full_like", "new_zeros", "new_ones", "new_full"


@dataclass
class Move:
    """How one call runs on the selected rows. A node that takes one of its results has no graph."""

    wanted: Wanted
    graph: fx.Graph | None = None
    # For each node of that graph that moves, its layout and the demands on its operands.
    layouts: dict[fx.Node, tuple[Selected, list[Demand | None]]] = field(default_factory=dict)
    sources: dict[fx.Node, Wanted | None] = field(default_factory=dict)  # what the call needs

    @property
    def multiplies(self) -> bool:
        return Kind.PRODUCT in map(table.kind_of, self.layouts)


def reads_no_values(user: fx.Node, node: fx.Node) -> bool:
    """Whether `user` takes only the sizes, the dtype or the device of `node`."""
    name = spelling(user) or getattr(user.target, "_opname", "")
    if user.target is getattr:
        return user.args[1] in ("shape", "dtype", "device")
    if name in ("to", "type_as", "view_as", "reshape_as", "expand_as"):
        return bool(user.args) and user.args[0] is not node
    only_first = node not in (*user.args[1:], *user.kwargs.values())
    return only_first and (user.target in _SIZES or name in (*SHAPE_READS, *_LIKE))


def readers(node: fx.Node) -> list[fx.Node]:
    parts = (u for u in node.users if u.users or not isinstance(fake_of(node), (tuple, list)))
    return [user for user in parts if not reads_no_values(user, node)]


def is_private(node: fx.Node) -> bool:
    """Whether only its one reader can see a write to `node`."""
    shared = [s for s in node.all_input_nodes if storages_of(s) & storages_of(node)]
    return node.op.startswith("call") and len(readers(node)) == 1 and all(map(is_private, shared))


def named(node: fx.Node) -> str:
    """Dynamo names a node after the variable that holds it."""
    return "`" + re.sub(r"_\d+$", "", node.name) + "`"


def _merged(all_wanted: Iterable[Wanted | None]) -> Wanted | None:
    merged: Wanted = {}
    for wanted in all_wanted:
        if wanted is None or any(merged.setdefault(n, d) != d for n, d in wanted.items()):
            return None
    return merged


class Upstream:
    """The calls that `move`, in their order, and the reason at each node where that `stops`."""

    def __init__(self, uses: Sequence[Use], hazards: Hazards) -> None:
        self._hazards = hazards
        self.uses, self.moves, self.stops = uses, dict[fx.Node, Move](), dict[fx.Node, str]()
        self._wanted = defaultdict[fx.Node, dict[fx.Node, Wanted | None]](dict)
        for use in uses:
            self._wanted[use.source][use.node] = {0: use.demand}
        self._last, pending = max(use.node for use in uses), set(self._wanted)
        while pending:
            pending.remove(node := max(pending))
            try:
                self.moves[node] = move = self._move(node)
            except NoRule as stop:
                self.stops[node] = stop.reason
                continue
            for source, wanted in move.sources.items():
                self._wanted[source][node] = wanted
                pending |= {source} if wanted else set()
        self._leave_cheap_calls()

    def _move(self, node: fx.Node) -> Move:
        given = self._wanted[node]
        if not node.op.startswith("call"):
            raise NoRule(node, "")
        if other := next((user for user in readers(node) if not given.get(user)), None):
            how = "returned" if other.op == "output" else f"needed whole by {dynamo.name_of(other)}"
            raise NoRule(node, f"{named(node)} is also {how}")
        if not (wanted := _merged(given.values())):
            raise NoRule(node, f"other rows of {named(node)} are needed too")
        source: Any = node.args[0] if node.target is operator.getitem else None
        if source and isinstance(fake_of(source), (tuple, list)) and isinstance(node.args[1], int):
            number = node.args[1] % len(fake_of(source))
            return Move(wanted, sources={source: {number: wanted[0]}})
        self._require_unchanged(node)
        move = _through(node, _aten_graph(node), wanted)
        if any(self._wanted[s].get(node, new) != new for s, new in move.sources.items()):
            raise NoRule(node, f"{named(node)} selects other rows itself")
        return move

    def _require_unchanged(self, node: fx.Node) -> None:
        """The call is to run later, where the selection is used."""
        if self._hazards.is_restated(node):
            raise NoRule(node, f"a tensor of {named(node)} changes its shape or history in place")
        for later in self._hazards.writers(node, *node.all_input_nodes):
            if node < later < self._last and later not in self.moves:
                raise NoRule(node, f"{dynamo.name_of(later)} writes to a tensor of {named(node)}")

    def _leave_cheap_calls(self) -> None:
        """A cheap call at the start stays as it is, if that gathers fewer bytes."""
        kept: dict[fx.Node, Move] = {}
        for node, move in sorted(self.moves.items(), key=operator.itemgetter(0)):
            rows = [source for source, wanted in move.sources.items() if wanted]
            computes = not all(map(may_alias, move.layouts))
            shrinks = nbytes(rows) < nbytes([node]) + computes
            if move.multiplies or not kept.keys().isdisjoint(rows) or (move.graph and shrinks):
                kept[node] = move
        self.moves = kept


def _aten_graph(node: fx.Node) -> fx.Graph:
    name, inner, function = dynamo.name_of(node), inner_nodes(node), None
    if any(notes(each).random for each in inner):
        # Torch takes all attention for random.
        does = "mixes the rows" if "attention" in name else "draws random numbers"
        raise NoRule(node, f"{name} {does}")
    if any(notes(each).site or bound_symbols(each) for each in inner):
        raise NoRule(node, f"{name} depends on the data")
    if not notes(node).tracking and any(t.requires_grad for t in tensors_of(node)):
        raise NoRule(node, f"{name} runs under no_grad, and gives a tensor that has a gradient")
    if body := autograd.checkpointed_body(node):
        function, inner = functools.partial(_run_body, body), inner[1:]
        if any(map(writes, inner)) and any(map(_is_a_view_call, inner)):
            raise NoRule(node, f"{name} may write through a view")
    tracing.spell_shapes(node)
    known = (dtensor_dispatch.is_op(each) for each in inner if each.op.startswith("call"))
    takes = (isinstance(fake_of(source), tracing.OPERANDS) for source in tracing.operands(node))
    if not (all(known) and all(takes)):
        raise NoRule(node, f"nzpass cannot look into {name}")
    if written := writes(node) & storages_of(*node.all_input_nodes):
        target = node.all_input_nodes[0]
        if node.args[:1] != (target,):
            raise NoRule(node, f"nzpass cannot look into {name}")
        if body or written != {storage_of(fake_of(target))} or not is_private(target):
            raise NoRule(node, f"{name} writes to a tensor that others may read")
        function = functools.partial(_on_a_copy, function_of(node))
    try:
        return tracing.traced(node, decompositions.TABLE, function=function)
    except failures.NEEDS_A_SIZE:
        raise NoRule(node, f"{name} has to know a count") from None


def _is_a_view_call(node: fx.Node) -> bool:
    return spelling(node) == "view" and not any(isinstance(a, torch.dtype) for a in node.args)


class _Body(fx.Interpreter):
    """Runs a checkpointed function on tensors whose strides are not the traced ones."""

    def run_node(self, node: fx.Node) -> Any:
        if not node.op.startswith("call"):
            return super().run_node(node)
        args, kwargs = self.fetch_args_kwargs_from_env(node)
        if _is_a_view_call(node):
            return Tensor.reshape(*args, *kwargs.values())
        return tracing.traceable(function_of(node))(*args, **kwargs)


def _run_body(body: fx.GraphModule, _: Any, *args: Any, **settings: Any) -> Any:
    return _Body(body).run(*args)


def _on_a_copy(function: Any, target: Tensor, *args: Any, **kwargs: Any) -> Any:
    return function(target.clone(), *args, **kwargs)


def _through(call: fx.Node, graph: fx.Graph, wanted: Wanted) -> Move:
    """Follows the demands on a call's results back through its ATen ops."""
    move = Move(wanted, graph)
    results: Any = graph.output_node().args[0]
    needs = defaultdict[fx.Node, list[Wanted | None]](list)
    for number, demand in wanted.items():
        needs[results[number]].append({0: demand})
    for node in reversed(graph.nodes):
        if node.op in ("placeholder", "output") or node.target in _SIZES:
            continue
        if not needs[node] and not may_mutate(node) and table.kind_of(node) not in _INDEXING:
            continue
        own, rest = _merged(needs[node]), node.all_input_nodes
        cheap = table.kind_of(node) in _VIEWS
        if own and node.target is operator.getitem:
            needs[rest[0]].append({node.args[1]: own[0]})  # type: ignore[dict-item]
        elif own and (cheap or not any(demand.repeats for demand in own.values())):
            demands = (layout := Selected(own)).rewritten(node)
            move.layouts[node] = layout, demands
            pairs = enumerate(zip(table.operands_of(node), demands, strict=True))
            for number, (operand, demand) in pairs:
                checked = number in layout.flow.indices
                needs[operand].append({0: demand} if demand and not checked else None)
        elif node in results or not needs[node] or not _can_repeat(node):
            raise NoRule(call, f"{dynamo.name_of(call)} needs rows that are not selected")
        else:
            for source in rest:
                needs[source].append(None)
    inputs = zip(tracing.operands(call), graph.find_nodes(op="placeholder"), strict=True)
    move.sources = {source: _merged(needs[own]) for source, own in inputs if needs[own]}
    return move


_INDEXING = Kind.GATHER, Kind.SCATTER


def _can_repeat(node: fx.Node) -> bool:
    """Whether an op that stays whole has the same value and gradient wherever it is put."""
    is_tensor = isinstance(value(node), (Tensor, tuple, list))
    plain = node.target is operator.getitem or (table.rule_of(node) and not table.is_random(node))
    return node.op == "call_function" and (not is_tensor or bool(plain)) and not may_mutate(node)
