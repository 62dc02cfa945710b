"""The ragged layout: each rank holds the rows that it has selected, and runs an op on those.

The ragged dimension of a value is the one that has the count in its size.
"""

import math
import operator
from collections.abc import Collection, Sequence
from types import MappingProxyType
from typing import Any

import torch
from torch import Tensor, fx
from torch.fx.experimental.symbolic_shapes import statically_known_true

from nzpass import ops
from nzpass._torch.fakes import tree_leaves
from nzpass._torch.nodes import label, location, may_mutate, named_arguments
from nzpass._torch.symbols import expression, is_capped
from nzpass.distributed import costs, rankings, reductions
from nzpass.distributed.plans import Group
from nzpass.distributed.ranks import Ranks
from nzpass.graph import any_count
from nzpass.graph.sizes import Size, same_size, value
from nzpass.ops.counting import INTEGERS
from nzpass.report import Collective
from nzpass.rows import table
from nzpass.rows.flows import Role
from nzpass.rows.interpreter import RowLayout

aten = torch.ops.aten
_SIZES = aten.sym_size.int, aten.sym_numel.default
_RANKINGS: dict[Any, Any] = {
    aten.topk.default: rankings.topk,
    aten.kthvalue.default: rankings.kthvalue,
    aten.median.dim: rankings.median_along,
    aten.median.default: rankings.median,
    ops.ORDER: rankings.order,
}
_MOST_ORDINALS = 16  # each takes a pass over the rows, and a histogram for each digit


class NeedsAllRows(Exception):
    """A call needs the rows of all ranks. The reason reads on from the call's name."""


def counted_dim(shape: Sequence[Any], counts: Collection[Any]) -> tuple[int, int] | None:
    """The dimension that has one of `counts` in its size, and how many times the count that is."""
    first, *others = map(expression, counts)
    sizes = [expression(size).xreplace(dict.fromkeys(others, first)) for size in shape]
    counted = [(d, n) for d, n in enumerate(sizes) if n.has(first) and not is_capped(n)]
    found = [(dim, size / first) for dim, size in counted]
    if len(found) > 1 or any(not times.is_Integer for _, times in found):
        raise NeedsAllRows("gives a shape that does not divide into rows")
    return (found[0][0], int(found[0][1])) if found else None


class RaggedCall(RowLayout):
    """Edits the ATen `graph` of one call, which then takes the `Rows` before the call's inputs.

    The ragged inputs' other dimensions may be sharded over `columns`, if it is `elementwise`.
    If it is `ranked`, its indices are the few that a ranking has found.
    """

    own_rules = MappingProxyType({ops.ORDER: lambda self, node: self._rank()})

    def __init__(
        self,
        call: fx.Node,
        graph: fx.Graph,
        ragged: Sequence[fx.Node],
        group: Group,
        columns: Sequence[str],
        ranked: bool,
    ) -> None:
        self.graph, self.group, self.ranked = graph, group, ranked
        self.sources, self.at = call.all_input_nodes, location(call).quote()
        self.axes = [*group.layout.sharding_axes(), *columns]
        self.collectives: list[Collective] = []
        self.elementwise = self.only_sums = True
        self.writes = self.gathers = self.sized = self.counted = False
        self.inputs = list(graph.find_nodes(op="placeholder"))
        self.ragged = {self.inputs[self.sources.index(source)] for source in ragged}
        graph.eliminate_dead_code()
        nodes = [node for node in graph.nodes if node.op not in ("placeholder", "output")]
        with graph.inserting_before(self.inputs[0]):
            self._ranks = self.rows = graph.placeholder("rows")
        if columns:
            with graph.inserting_before(next(iter(nodes), graph.output_node())):
                self._ranks = graph.call_function(Ranks, (self._of_rows("like"), self.axes))
        for node in nodes:
            with graph.inserting_before(node):
                self._localise(node)
        self.results = [each in self.ragged for each in tree_leaves(graph.output_node().args)]
        for node in reversed([node for node in graph.nodes if node.op == "call_function"]):
            if not (node.users or may_mutate(node) or node.is_impure(impure_random=False)):
                graph.erase_node(node)
        self.sized |= any(user.args[1:] == ("size",) for user in self.rows.users)

    def _localise(self, node: fx.Node) -> None:
        if node.op != "call_function":
            raise NeedsAllRows("has a constant tensor")
        self.node, expands = node, node.target is aten.expand.default and self._counted(node)
        if node.target in (aten.scalar_tensor.default, aten.arange.default):
            self._from_count()
        elif self.ragged.isdisjoint(node.all_input_nodes) and not expands:
            if may_mutate(node):
                self.write()
        elif node.target in _SIZES:
            if counted := counted_dim([value(node)], self.group.counts):
                self._replace(self._times("size", counted[1]))
        else:
            self.rewritten(node)

    def refuse(self, reason: str) -> Exception:
        return NeedsAllRows(f"needs all the rows, since {reason}")

    def dims(self, node: Any, result: Tensor | None = None) -> list[int]:
        shape = value(node).shape if result is None else result.shape
        counted = counted_dim(shape, self.group.counts)
        if counted and result is None and node not in self.ragged:
            raise self.refuse("it pairs them with a tensor that is as long, but is not ragged")
        return [counted[0]] if counted else []

    def extent(self, size: Size) -> Any:
        return counted_dim([size], self.group.counts)

    def part(self) -> None:
        if isinstance(value(self.node), Tensor) and self._counted(self.node):
            self.ragged.add(self.node)

    def write(self) -> None:
        if self.node.args[0] not in self.ragged:
            raise NeedsAllRows("writes to a tensor that is not ragged")
        self.writes = True

    def pointwise(self) -> None:
        if table.integer_divisor(self.node) in self.ragged:
            raise NeedsAllRows("raises where it divides by zero")
        self._share()
        self.ragged.add(self.node)

    def batched(self) -> None:
        node, self.elementwise = self.node, False
        node.target = any_count.cumsum if node.target is aten.cumsum.default else node.target
        self._share()
        self.ragged.add(node)

    def random(self) -> None:
        if self.node.target is not aten.rand_like.default:
            super().random()
        arguments = self.rows, self.node.args[0], value(self.node).dtype
        self.ragged.add(self._replace(self.graph.call_method("uniform", arguments)))
        self.elementwise = False

    def fill(self) -> None:
        if self.flow.broadcasts:  # it has the shape of its operand
            self.pointwise()
        elif self._counted(self.node):
            self.expand()
        else:
            self.elementwise &= not value(self.node).dim()

    def expand(self) -> None:
        """Gives this rank's count to an op that takes the shape of its result."""
        node, self.elementwise = self.node, False
        if not (counted := self._counted(node)) or not isinstance(node.args[1], (list, tuple)):
            return self.along()
        shape = list(node.args[1])
        shape[counted[0]] = self._times("own", counted[1])
        node.update_arg(1, shape)
        self._share()
        self.ragged.add(node)

    def reshape(self) -> None:
        source, node = self.node.all_input_nodes[0], self.node
        before = [value(n).shape[:d] for n in (source, node) for d in self.dims(n, value(n))]
        if len(before) != 2 or not same_size(*map(math.prod, before)):
            self.along()
        node.target = aten.reshape.default
        self.expand()

    def index(self, roles: set[Role]) -> None:
        """An index that is out of range on one rank has to raise on all."""
        node, operands = self.node, table.operands_of(self.node)
        given = named_arguments(node.target, node.args, node.kwargs)
        wraps = isinstance(given.get("indices"), (list, tuple))
        if roles:
            return self._fetch(roles, wraps)
        for number, dim in self.flow.indices.items():
            index, end = operands[number], self.graph.call_method("size", (operands[0], dim))
            least = self.graph.call_function(operator.mul, (end, -wraps))
            message = f"An index is out of bounds, on this rank or another.\n\n{self.at}"
            arguments = self._ranks, index, least, end, given.get("ignore_index"), message
            operands[number] = self.graph.call_method("inside", arguments)
            operands[number].meta["val"] = value(index)
            self.ragged |= {operands[number]} if index in self.ragged else set()
            what = "a check of the indices"
            self.collectives += costs.reductions(what, self.group.layout, self.axes, 8)
        args, node.kwargs = self.with_operands(operands, lambda other: other)
        node.args = tuple(args)
        self.batched()

    def _fetch(self, roles: set[Role], wraps: bool) -> None:
        """Each rank reads the rows that it has of those that a whole index names."""
        node, (source, *indices) = self.node, table.operands_of(self.node)
        plain = table.operation(node) in ("index", "gather", "index_select") and len(indices) == 1
        if not (self.ranked and plain and roles == {Role.INDEXED}) or indices[0] in self.ragged:
            super().along()
        call, (dim, times) = self.graph.call_function, self._counted(source) or (0, 1)
        message = f"An index is out of bounds for the selected rows.\n\n{self.at}"
        index = call(rankings.own_index, (self.rows, times, indices[0], wraps, message))
        padded = call(reductions.with_place, (source, dim))
        args, node.kwargs = self.with_operands([padded, index], lambda other: other)
        node.args, self.gathers, self.elementwise = tuple(args), True, False
        with self.graph.inserting_after(node):
            self._replace(call(rankings.from_owners, (self.rows, node)))
        self._note(costs.reductions, "the rows at some places", value(node).dtype)

    def along(self) -> Any:
        return self._rank() if self.node.target in _RANKINGS else super().along()

    def _rank(self) -> None:
        node, results = self.node, table.results_of(self.node)
        given = named_arguments(node.target, node.args, node.kwargs)
        source = node.all_input_nodes[0]
        fake, (dim, times) = value(source), self._counted(source) or (0, 1)
        whole, is_topk = node.target is aten.median.default, node.target is aten.topk.default
        few = node.target is not ops.ORDER or (
            (given["descending"], given["positions"]) == (False, True)
            and statically_known_true(results[0].shape[1] <= _MOST_ORDINALS)
        )
        real = fake.is_floating_point() or (fake.dtype in INTEGERS and not whole)
        if not (few and real) or self.dims(node, results[0]):
            super().along()
        if whole:  # the order of the elements does not matter to it
            given["self"] = self.graph.call_method("movedim", (source, dim, 0))
        else:
            message = f"The selection has too few rows for {label(node)}.\n\n{self.at}"
            arguments = self.rows, times, given.get("k", 1), message
            self.graph.call_function(rankings.require, arguments)
        self._replace(self.graph.call_function(_RANKINGS[node.target], (self.rows, times), given))
        self.ranked = self.gathers = True
        self.elementwise, found = False, math.prod(costs.typical(results[0].shape))
        layout, key_bytes = self.group.layout, rankings.key_dtype(fake.dtype).itemsize
        if is_topk:
            self.collectives += costs.gathers("each rank's best", layout, self.axes, 16 * found)
        else:
            what, size = f"{key_bytes} histograms", key_bytes * 8 * rankings.DIGITS * found
            self.collectives += costs.reductions(what, layout, self.axes, size)
            self.collectives += costs.gathers("the equal values", layout, self.axes, 8 * found)
        self.collectives += costs.reductions("what is found", layout, self.axes, 8 * found)

    def contract(self) -> None:
        node, self.elementwise = self.node, False
        if len(self.flow.operands) > 2 or self._counted(node):  # each rank would add the bias
            self.along()
        with self.graph.inserting_after(node):
            self._replace(self.graph.call_method("sum", (self._ranks, node)))
        self._note(costs.reductions, "a matrix product", value(node).dtype)

    def reduce(self, dims: list[int]) -> None:
        node, name, input = self.node, table.operation(self.node), self.node.all_input_nodes[0]
        if node.target in _RANKINGS:
            return self._rank()
        if name not in ("sum", "prod", "amax", "amin", "_largest"):
            super().reduce(dims)
        dtype, call = value(node).dtype, self.graph.call_function
        self.elementwise &= name == "sum" and len(dims) == value(input).dim()
        self.only_sums &= name == "sum"
        if name == "sum":
            result = call(reductions.total, (self._ranks, input, dims, dtype))
            self._note(costs.reductions, "a sum", reductions.widened(dtype))
        elif name == "prod":
            result = call(reductions.product, (self._ranks, input, dims, dtype))
            self._note(costs.gathers, "the products", reductions.widened(dtype))
        else:
            if node.target is not ops.LARGEST:
                self.graph.call_method("require_any", (self.rows,))
                self.sized = True
            arguments = self._ranks, input, dims, self.dims(input)[0], name != "amin"
            result = call(reductions.extreme, arguments)
            self._note(costs.gathers, "the extremes", dtype)
        if value(node).dim() < value(input).dim():
            result = self.graph.call_method("squeeze", (result, dims))
        self._replace(result)

    def _from_count(self) -> None:
        node, counted = self.node, self._counted_number(self.node.args[0])
        if counted and node.target is aten.arange.default:
            places = self.graph.call_method("places", (self.rows, counted[1]))
            self.ragged.add(
                self._replace(self.graph.call_method("to", (places, value(node).dtype)))
            )
            self.gathers, self.elementwise = True, False
        elif counted and value(node).dtype == torch.int64:
            self._replace(self._times("total", counted[1]))
            self.counted = True

    def _share(self) -> None:
        """Has the gradient of each operand that is whole be summed over the ranks."""
        for whole in self.node.all_input_nodes:
            if isinstance(value(whole), Tensor) and whole not in self.ragged:
                self.elementwise &= not value(whole).dim()
                shared = self.graph.call_method("shared", (self._ranks, whole))
                shared.meta["val"] = value(whole)
                self.node.replace_input_with(whole, shared)

    def _of_rows(self, name: str) -> fx.Node:
        return self.graph.call_function(getattr, (self.rows, name))

    def _times(self, count: str, factor: int) -> fx.Node:
        return self.graph.call_function(operator.mul, (self._of_rows(count), factor))

    def _counted(self, node: Any) -> tuple[int, int] | None:
        return counted_dim(value(node).shape, self.group.counts)

    def _counted_number(self, node: Any) -> tuple[int, int] | None:
        is_size = isinstance(value(node), torch.SymInt)
        return counted_dim([value(node)], self.group.counts) if is_size else None

    def _replace(self, new: fx.Node) -> fx.Node:
        new.meta["val"] = value(self.node)
        self.node.replace_all_uses_with(new, lambda user: user is not new)
        return new

    def _note(self, collectives: Any, what: str, dtype: torch.dtype) -> None:
        size = math.prod(costs.typical(value(self.node).shape)) * dtype.itemsize
        self.collectives += collectives(what, self.group.layout, self.axes, size)
