"""A count's region, written again with room for all the rows, so that no size depends on the count.

The spare rows are padding. They may hold anything, NaN included, so every operation that combines
rows, or that could trap, first replaces them with something harmless. The new nodes stand beside
the old ones until the pass commits or discards them.
"""

import operator
from abc import abstractmethod
from typing import Any

import sympy
import torch
from torch import Tensor, fx

from nzpass._torch.nodes import label
from nzpass._torch.symbols import bound_symbols, expression
from nzpass.graph.builder import Builder
from nzpass.graph.regions import CountRegion
from nzpass.graph.sizes import Size, value
from nzpass.ops.eager import EAGER, EAGER_BACKWARD
from nzpass.rows import table
from nzpass.rows.flows import Role
from nzpass.rows.interpreter import NoRule, RowLayout
from nzpass.rows.numbers import on_device
from nzpass.rows.padded import indexing, pointwise, reductions
from nzpass.rows.table import Kind

aten = torch.ops.aten


class Padded(RowLayout):
    """`counter` is a tensor near the count's definition, and `length` the most that it can be.

    `shielded` is for a graph that autograd has yet to differentiate. There, padding is also cut
    off wherever values enter, so that its gradients go nowhere.
    """

    compares_counts = False  # whether a condition may hold the counts of other selections

    def __init__(self, region: CountRegion, counter: fx.Node, length: Size, shielded: bool) -> None:
        self.region, self.counter, self.length, self.shielded = region, counter, length, shielded
        self.before = set(counter.graph.nodes)
        self.new: dict[fx.Node, Any] = {}  # what stands for each old node
        self.exits: list[reductions.Exit] = []
        self.counted = False
        self.other_exits = 0  # those that the bitmap kernels cannot do
        self.at(counter)

    @abstractmethod
    def bound(self, size: sympy.Expr) -> sympy.Expr:
        """The size, with its padding, that stands for one that depends on the count."""

    @abstractmethod
    def total(self) -> fx.Node:
        """The count, as a 0-d tensor."""

    @abstractmethod
    def valid(self, old: Any, dims: list[int] | None = None) -> fx.Node:
        """Which places of an old node's new form are not padding, along `dims` or all."""

    @abstractmethod
    def place(self, index: fx.Node, size: Size) -> fx.Node:
        """The new form of an old index into a dimension of an old size. Padding reads place 0."""

    @abstractmethod
    def placed_extreme(self, values: fx.Node, dims: list[int], keepdim: bool) -> Any:
        """The current node's extreme and its place, of `values` whose padding cannot win."""

    def require_any(self) -> None:
        """Is called before an extreme, which eager refuses to take of nothing."""

    def at(self, node: fx.Node) -> Builder:
        self.node, self.build = node, Builder(node)
        return self.build

    def rewritten(self, node: fx.Node) -> Any:
        self.at(node)
        if node.target in (EAGER, EAGER_BACKWARD):
            raise self.refuse("torch cannot trace this use of it without the count")
        if bound_symbols(node):
            raise self.refuse(f"{label(node)} takes another size from it")
        if any(result.is_complex() for result in table.results_of(node)):
            raise self.refuse("it has complex numbers")
        return super().rewritten(node)

    def dims(self, node: Any, result: Tensor | None = None) -> list[int]:
        return self.region.dims(value(node) if result is None else result)

    def extent(self, size: Size) -> sympy.Expr:
        return self.bound(expression(size))

    def part(self) -> Any:
        parts, place = self.get(self.node.args)
        if isinstance(parts, tuple):
            return parts[place]
        return self.build.call(operator.getitem, parts, place)

    def takes_count(self) -> bool:
        """Whether one of the current node's numeric arguments depends on the count."""
        return any(self.region.has(value(source)) for source in self.node.all_input_nodes)

    def batched(self) -> Any:
        node, operands = self.node, table.operands_of(self.node)
        if self.takes_count():
            raise self.refuse(f"{label(node)} needs the count as a number")
        self.other_exits += table.kind_of(node) is Kind.PRODUCT
        # The gradient of an operand with no rows, such as a weight, is a sum over all of them.
        whole = any(value(n).is_floating_point() and not self.dims(n) for n in operands)
        if (self.shielded and whole) or table.checks_values(node):
            return self._on_zeros()
        return self.same_call(node)

    def contract(self) -> Any:
        self.other_exits += 1
        return self._on_zeros()

    def _on_zeros(self) -> Any:
        """Padding is zero on both sides of a sum over rows: zero times NaN would not be."""
        node, new = self.node, list(map(self.cleaned, table.operands_of(self.node)))
        args, kwargs = self.with_operands(new, self.get)
        result = self.build.call(node.target, *args, **kwargs)
        return self.entered(result, node) if isinstance(value(node), Tensor) else result

    def pointwise(self) -> Any:
        is_plain = table.is_pointwise(self.node)
        return pointwise.rewritten(self, self.node) if is_plain else self.batched()

    def expand(self) -> fx.Node:
        result = self.same_call(self.node)
        return result if self.dims(self.node.args[0]) else self.entered(result, self.node)

    def fill(self) -> fx.Node:
        return pointwise.filled(self, self.node)

    def index(self, roles: set[Role]) -> Any:
        self.other_exits += 1
        if self.takes_count():
            raise self.refuse(f"{label(self.node)} needs the count as a number")
        is_gather = table.kind_of(self.node) is Kind.GATHER
        return (indexing.gather if is_gather else indexing.scatter)(self, self.node)

    def reduce(self, dims: list[int]) -> Any:
        if not getattr(table.rule_of(self.node), "monoid", ""):
            return super().reduce(dims)
        return reductions.rewritten(self, self.node, dims)

    def added(self) -> list[fx.Node]:
        return [node for node in self.counter.graph.nodes if node not in self.before]

    def require_independence(self, count: fx.Node) -> None:
        """Refuses the new nodes if some rule has left a use of the old ones."""
        old = {count, *self.region.tensors, *self.region.numbers}
        for node in self.added():
            if stale := old.intersection(node.all_input_nodes):
                raise NoRule(min(stale), "one of its uses needs the count on the host")

    def discard(self) -> None:
        for node in reversed(self.added()):
            node.graph.erase_node(node)

    def get(self, argument: Any) -> Any:
        """The new form of an old argument. A size is taken with its padding."""
        if isinstance(argument, (list, tuple)):
            return [self.get(part) for part in argument]
        if self.region.has(fake := value(argument)):
            return self.build.expression(self.bound(expression(fake)))
        if not isinstance(argument, fx.Node):
            return argument
        if isinstance(fake, (int, torch.SymInt)) and argument in self.region.numbers:
            return self.build.expression(expression(fake))  # the count has cancelled
        return self.new.get(argument, argument)

    def number(self, number: Any) -> fx.Node:
        """A number computed from the count, as a 0-d tensor."""
        self.counted = True
        return on_device(self.build, number, {self.region.symbol: (total := self.total())}, total)

    def padded(
        self, new: fx.Node, filler: Any, like: Any, dims: list[int] | None = None
    ) -> fx.Node:
        """`new`, with `filler` in the padding of the old node `like`, to which it broadcasts."""
        if not self.dims(like):
            return new
        fill = self.build.full([], filler, value(new).dtype, new)
        return self.build.call(aten.where.self, self.valid(like, dims), new, fill)

    def cleaned(self, old: Any, filler: Any = 0, dims: list[int] | None = None) -> Any:
        """The new form of an old argument, with `filler` in any padding that it has."""
        return self.padded(self.get(old), filler, old, dims)

    def same_call(self, node: fx.Node) -> fx.Node:
        """The node's own operation, on the new forms of its arguments."""
        kwargs = {key: self.get(argument) for key, argument in node.kwargs.items()}
        return self.build.call(node.target, *self.get(node.args), **kwargs)

    def entered(self, new: fx.Node, like: fx.Node) -> fx.Node:
        """`new`, which brings values from outside into the padding of `like`."""
        shield = self.shielded and value(new).is_floating_point()
        return self.padded(new, 0, like) if shield else new
