"""Which nodes provably hold the same values, and when a mutation may have changed them."""

import operator
from collections.abc import Hashable

import torch
from torch import fx

from nzpass import ops
from nzpass._torch.nodes import OpOverload, may_mutate, read_scalar
from nzpass._torch.symbols import expression
from nzpass.graph.sizes import same_size, value
from nzpass.rows.table import Kind, is_pointwise, is_random, kind_of, operation

aten = torch.ops.aten

# Besides reshapes, these keep the elements and their row-major order.
_IN_ORDER = ("alias", "clone", "contiguous", "detach", "squeeze", "unsqueeze")
# Besides views and pointwise ops, these give the same bits wherever they run.
_REPEATABLE = {
    *(aten.all.dim, aten.amax.default, aten.amin.default, aten.any.dim, aten.any.dims),
    *(aten.full.default, aten.scalar_tensor.default, operator.getitem, read_scalar),
    *(ops.COMPRESS, ops.ISIN, ops.SCAN, ops.SCAN_RUNS, ops.SORT),
}


def _keeps_order(node: fx.Node) -> bool:
    """Inductor's own mark for a stored tensor is an alias that has to stay where it is."""
    is_aten = getattr(node.target, "namespace", "") == "aten"
    return kind_of(node) is Kind.RESHAPE or (is_aten and operation(node) in _IN_ORDER)


def strip_reshapes(node: fx.Node) -> list[fx.Node]:
    """`node`, then each node that it is a mere reshape or copy of."""
    chain = [node]
    while _keeps_order(node) or _expands_nothing(node):
        node = node.all_input_nodes[0]
        chain.append(node)
    return chain


def _expands_nothing(node: fx.Node) -> bool:
    if node.target is not aten.expand.default:
        return False
    return same_size(value(node).numel(), value(node.args[0]).numel())


def count_reads(scan: fx.Node) -> list[fx.Node]:
    """The nodes that read the count of a selection on the host."""
    totals = [user for user in scan.users if user.target is aten.select.int]
    return [read for total in totals for read in total.users if read.target is read_scalar]


def is_view(node: fx.Node) -> bool:
    if node.target is operator.getitem:
        return is_view(node.all_input_nodes[0])
    return isinstance(node.target, OpOverload) and node.target.is_view


def may_alias(node: fx.Node) -> bool:
    """Whether Inductor may give it its input's memory."""
    return is_view(node) or _keeps_order(node)


def _is_repeatable(node: fx.Node) -> bool:
    computes = is_pointwise(node) and not (is_random(node) or may_mutate(node))
    return computes or may_alias(node) or node.target in _REPEATABLE


def epochs(graph: fx.Graph) -> dict[fx.Node, int]:
    """Numbers the stretches between mutations. Within one, no tensor changes.

    Any mutation ends a stretch: inputs may alias each other in ways that a graph does not show.
    """
    numbers, epoch = {}, 0
    for node in graph.nodes:
        numbers[node] = epoch
        epoch += may_mutate(node)
    return numbers


class Values:
    """Value numbering of a graph as it is now."""

    def __init__(self, graph: fx.Graph) -> None:
        self.epoch = epochs(graph)
        self._first: dict[fx.Node, fx.Node] = {}
        seen: dict[Hashable, fx.Node] = {}
        for node in graph.nodes:
            if node.op == "call_function" and _is_repeatable(node):
                self._first[node] = seen.setdefault(self._key(node), node)

    def mask(self, mask: fx.Node, user: fx.Node) -> Hashable:
        """Equal for two uses of masks that select the same row-major positions."""
        now = self.epoch[user]
        unchanged = [node for node in strip_reshapes(mask) if self.epoch[node] == now]
        # A copy made now equals its source as it is now, whenever that was made.
        origin = strip_reshapes(mask)[: len(unchanged) + 1][-1]
        return now, self._as_seen(origin, now)

    def _as_seen(self, node: fx.Node, now: int) -> Hashable:
        fake = value(node)
        if isinstance(fake, torch.SymInt) and node.target is not read_scalar:
            return expression(fake)
        return self._first.get(node, node) if self.epoch[node] == now else node

    def _key(self, node: fx.Node) -> Hashable:
        now = self.epoch[node]
        if node.target is ops.SCAN:
            return ops.SCAN, self.mask(node.all_input_nodes[0], node)

        def freeze(argument: object) -> Hashable:
            if isinstance(argument, fx.Node):
                return self._as_seen(argument, now)
            if isinstance(argument, (list, tuple)):
                return tuple(map(freeze, argument))
            return repr(argument)  # tells 1 from 1.0 and True, and 0.0 from -0.0

        return now, node.target, freeze(node.args), freeze(sorted(node.kwargs.items()))

    def first(self, node: fx.Node) -> fx.Node:
        """The earliest node that gave the value that `node` gives."""
        return self._first.get(node, node)
