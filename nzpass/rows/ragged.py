"""The ragged layout: each rank holds the rows that it has selected, and runs an op on those.

The ragged dimension of a value is the one that has the count in its size.
"""

import math
import operator
from collections.abc import Collection, Sequence
from typing import Any

import torch
from torch import Tensor, fx

from nzpass import ops
from nzpass._torch.fakes import tree_leaves
from nzpass._torch.nodes import location, may_mutate, named_arguments
from nzpass._torch.symbols import expression
from nzpass.distributed import costs, reductions
from nzpass.distributed.plans import Group
from nzpass.distributed.ranks import Ranks
from nzpass.graph import any_count
from nzpass.graph.sizes import Size, same_size, value
from nzpass.report import Collective
from nzpass.rows import table
from nzpass.rows.flows import Role
from nzpass.rows.interpreter import RowLayout

aten = torch.ops.aten
_SIZES = aten.sym_size.int, aten.sym_numel.default


class NeedsAllRows(Exception):
    """A call needs the rows of all ranks. The reason reads on from the call's name."""


def counted_dim(shape: Sequence[Any], counts: Collection[Any]) -> tuple[int, int] | None:
    """The dimension that has one of `counts` in its size, and how many times the count that is."""
    first, *others = map(expression, counts)
    sizes = [expression(size).xreplace(dict.fromkeys(others, first)) for size in shape]
    found = [(dim, size / first) for dim, size in enumerate(sizes) if size.has(first)]
    if len(found) > 1 or any(not times.is_Integer for _, times in found):
        raise NeedsAllRows("gives a shape that does not divide into rows")
    return (found[0][0], int(found[0][1])) if found else None


class RaggedCall(RowLayout):
    """Edits the ATen `graph` of one call, which then takes the `Rows` before the call's inputs.

    The ragged inputs' other dimensions may be sharded over `columns`, if it is `elementwise`.
    """

    def __init__(
        self,
        call: fx.Node,
        graph: fx.Graph,
        ragged: Sequence[fx.Node],
        group: Group,
        columns: Sequence[str],
    ) -> None:
        self.graph, self.group = graph, group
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
        if roles:
            self.along()
        given = named_arguments(node.target, node.args, node.kwargs)
        wraps = isinstance(given.get("indices"), (list, tuple))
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

    def contract(self) -> None:
        node, self.elementwise = self.node, False
        if len(self.flow.operands) > 2 or self._counted(node):  # each rank would add the bias
            self.along()
        with self.graph.inserting_after(node):
            self._replace(self.graph.call_method("sum", (self._ranks, node)))
        self._note(costs.reductions, "a matrix product", value(node).dtype)

    def reduce(self, dims: list[int]) -> None:
        node, name, input = self.node, table.operation(self.node), self.node.all_input_nodes[0]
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
