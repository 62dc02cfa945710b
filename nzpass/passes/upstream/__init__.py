"""Moves a selection upstream, so that costly work runs only on the rows that are used.

    head(x)[mask]                       ->  head(x[mask])
    cross_entropy(head(x), labels)      ->  the same of the rows whose label is not ignored
    where(mask, head(x), c)             ->  where(mask, head(x[mask]) written into zeros, c)

It runs before autograd, so the backward shrinks too. `head(x) * mask` is not such a use: it keeps a
NaN in a row that is masked.
"""

import functools
import math
from collections import defaultdict
from collections.abc import Hashable

import networkx
import torch
from torch import fx

from nzpass._torch import autograd
from nzpass._torch.dtensors import is_dtensor
from nzpass._torch.fakes import multiply_adds
from nzpass._torch.nodes import location, may_mutate
from nzpass._torch.symbols import bound_symbols, is_sized
from nzpass.graph.notes import fake_of, fakes_as_values, inner_nodes, notes, tensors_of
from nzpass.kernels.choice import back_end_for
from nzpass.passes import costs, tracing
from nzpass.passes.context import Context
from nzpass.passes.upstream import sharded
from nzpass.passes.upstream.analysis import Upstream, is_private
from nzpass.passes.upstream.emission import Emitter
from nzpass.passes.upstream.hazards import Hazards, writes
from nzpass.passes.upstream.uses import Gather, Masked, Subscript, Use, name_of, uses_at
from nzpass.sites import dtensor_dispatch

_GROWTH = 4  # a result with this many times the bytes of its operands is worth not building
_BACKWARD = 3  # times the forward's work, in all


def move_selections(graph: fx.Graph, context: Context) -> None:
    if context.options.sync_free:
        return
    for node in graph.nodes:
        if body := autograd.checkpointed_body(node):
            move_selections(body.graph, context)
            body.recompile()
    if not (found := [use for node in graph.nodes for use in uses_at(node)]):
        return
    groups, hazards = defaultdict[tuple[Hashable, int], list[Use]](list), Hazards(graph)

    for use in found:
        written = sum(writer < use.node for writer in hazards.writers(*use.selectors))
        groups[use.key, written].append(use)
    with fakes_as_values(graph), autograd.without_saving_hooks():
        _follow_writes(graph)
        work = _Work(graph)
        for key in reversed(groups):  # an earlier move may have changed what a use takes
            nodes = dict.fromkeys(use.node for use in groups[key] if use.node in set(graph.nodes))
            uses = [use for node in nodes for use in uses_at(node) if use.key == key[0]]
            uses = [use for use in uses if _may_move(use) and work.is_behind(use.source)]
            if uses := [use for use in uses if not hazards.is_restated(use.node)]:
                _move(Upstream(uses, hazards), work, context)


def _follow_writes(graph: fx.Graph) -> None:
    """After `x.relu_()`, has the later uses of `x` take that call's result, which is `x`."""
    for node in graph.nodes:
        target = next(iter(node.all_input_nodes), None) if writes(node) else None
        if target and target.op.startswith("call") and fake_of(target) is fake_of(node):
            target.replace_all_uses_with(node, node.__lt__)


def _may_move(use: Use) -> bool:
    written = may_mutate(use.node) and not is_private(use.source)
    plain = all(t.layout == torch.strided for t in tensors_of(use.node, use.source))
    return plain and not written and (use.density is None or use.density < 1)


class _Work:
    """The multiply-adds of a graph's calls as it was traced."""

    def __init__(self, graph: fx.Graph) -> None:
        self._nodes, self.of = list(graph.nodes), functools.cache(self._of)
        self._flow = networkx.DiGraph((n, s) for n in graph.nodes for s in n.all_input_nodes)

    @staticmethod
    def _of(call: fx.Node) -> int:
        total = 0
        for node in inner_nodes(call):
            fakes = [fake_of(source) for source in node.all_input_nodes]
            pure = not (bound_symbols(node) or notes(node).site or any(map(is_sized, fakes)))
            pure &= all(isinstance(fake, tracing.OPERANDS) for fake in fakes) and not writes(node)
            several = len(tensors_of(*node.all_input_nodes)) > 1 or name_of(node) in (
                "matmul",
                "mm",
            )
            if node.op.startswith("call") and pure and several and dtensor_dispatch.is_op(node):
                with autograd.autocasting(notes(node).autocast or ()):
                    function = tracing.as_function(node, node.all_input_nodes)
                    total += multiply_adds(function, list(map(tracing.plain, fakes)))
        return total

    def before(self, node: fx.Node) -> list[fx.Node]:
        return list(networkx.bfs_tree(self._flow, node)) if node in self._flow else []

    def is_behind(self, node: fx.Node) -> bool:
        """Whether a matrix product or a large broadcast is among what `node` is computed from."""
        return any(_grows(each) or self.of(each) for each in self.before(node))

    @functools.cached_property
    def total(self) -> int:
        return sum(map(self.of, self._nodes))


def _grows(node: fx.Node) -> bool:
    sources = [each for each in node.all_input_nodes if not _is_table(node, each)]
    return 0 < _GROWTH * costs.nbytes(sources) <= costs.nbytes([node])


def _is_table(node: fx.Node, source: fx.Node) -> bool:
    return name_of(node) == "embedding" and getattr(fake_of(source), "is_floating_point", bool)()


def _move(upstream: Upstream, work: _Work, context: Context) -> None:
    first = upstream.uses[0]
    stops = [
        f"{reason}, on line {location(node).line}"
        for node, reason in upstream.stops.items()
        if reason and work.is_behind(node)
        if not (isinstance(first, Masked) and node in work.before(first.mask))
    ]
    is_product = name_of(first.node) == "mul" and not context.options.assume_finite
    if not any(move.multiplies or _grows(node) for node, move in upstream.moves.items()):
        if stops and not is_product:
            context.declined(first.node, f"every row is computed, since {stops[0]}")
        return
    dense, moved = _estimate(upstream, context)
    share = sum(map(work.of, upstream.moves)) / max(work.total, 1)
    is_sharded = any(map(is_dtensor, tensors_of(*upstream.moves)))
    if not costs.no_slower(moved, [dense] * len(moved)) or dense - moved[0] < _least(
        first, context
    ):
        if first.name and dense > _least(first, context) and not is_product:
            context.declined(first.node, "every row is computed, since a selection might cost more")
    elif is_product:
        fix = 'With torch.where, or the option "assume_finite", it would depend on the count'
        runs = f"{share:.0%} of the arithmetic runs on every row"
        context.declined(
            first.node,
            f"`* mask` keeps a masked NaN, so {runs}. {fix}",
        )
    elif reason := is_sharded and sharded.obstacle(upstream):
        context.declined(first.node, f"every row is computed, since {reason}")
    else:
        what = f"{len(upstream.moves)} calls before it run on the selected rows alone"
        end = f". It stops where {stops[0]}" if stops else ""
        context.applied(
            first.node, f"{what}, so {share:.0%} of the arithmetic depends on the count{end}"
        )
        context.saving += dense - moved[len(moved) // 2]
        (sharded.Emitter if is_sharded else Emitter)(upstream, context.compiling).run()


def _least(use: Use, context: Context) -> float:
    return back_end_for(context.options, fake_of(use.source).device).tuning.COSTS.graph


def _estimate(upstream: Upstream, context: Context) -> tuple[float, list[float]]:
    """The nanoseconds of the calls that move: as they are, and at each density."""
    use, moves = upstream.uses[0], upstream.moves
    ns = back_end_for(context.options, fake_of(use.source).device).tuning.COSTS
    passes = _BACKWARD if fake_of(use.source).requires_grad else 1
    ops = [node for move in moves.values() for node in move.layouts]
    stored = {use.source, *(node for node, move in moves.items() if move.multiplies)}
    dense = passes * (sum(costs.work(ns, node) for node in ops) + costs.nbytes(stored) * ns.byte)
    rows = math.prod(costs.length(use.shape[dim]) for dim in use.dims)
    gathered = [
        (node, wanted[0])
        for move in moves.values()
        for node, wanted in move.sources.items()
        if wanted and node not in moves
    ]
    widths = (
        costs.nbytes([node])
        / max(math.prod(costs.length(fake_of(node).shape[d]) for d in demand.dims), 1)
        for node, demand in dict.fromkeys(gathered)
    )
    gathers = [rows * (ns.gather + 2 * width * ns.byte) for width in widths]
    fixed = len(gathers) * ns.call
    if isinstance(use, (Subscript, Gather)):  # it has a gather already
        fixed, gathers = fixed - ns.call, sorted(gathers)[1:]
    else:
        fixed += ns.scan + ns.read + ns.call
    each = dense + sum(gathers) * min(passes, 2)
    return dense, [fixed + d * each for d in ([use.density] if use.density else costs.DENSITIES)]
