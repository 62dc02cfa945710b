"""Rewrites one node after another for a row layout, by what the table says of each."""

import operator
from abc import ABC, abstractmethod
from collections import defaultdict
from collections.abc import Callable, Hashable, Mapping, Sequence
from typing import Any

from torch import Tensor, fx

from nzpass._torch.nodes import label, may_mutate, named_arguments
from nzpass.graph.sizes import Size, same_size, value
from nzpass.rows import table
from nzpass.rows.flows import Flow, Role
from nzpass.rows.table import Kind


class NoRule(Exception):
    """A row layout cannot rewrite `node`, for `reason`."""

    def __init__(self, node: fx.Node, reason: str) -> None:
        self.node, self.reason = node, reason


class RowLayout(ABC):
    """A layout says which dimensions hold rows, and rewrites an op that keeps those apart.

    It overrides the other methods for the uses of rows that it can do, which by default refuse.
    Each returns what stands for `node`, which is the one that is being rewritten.
    """

    node: fx.Node
    flow: Flow
    own_rules: Mapping[Any, Callable[..., Any]] = {}  # by target; these come before the table

    @abstractmethod
    def dims(self, node: Any, result: Tensor | None = None) -> list[int]:
        """The dimensions that hold rows, of an operand or of one `result` of the current node."""

    @abstractmethod
    def extent(self, size: Size) -> Hashable:
        """A value that is equal for the sizes of two such dimensions only if their rows pair up."""

    @abstractmethod
    def batched(self) -> Any:
        """The op keeps the rows apart."""

    @abstractmethod
    def part(self) -> Any:
        """The node takes one of several results."""

    @abstractmethod
    def reshape(self) -> Any: ...

    def pointwise(self) -> Any:
        return self.batched()

    def expand(self) -> Any:
        return self.batched()

    def fill(self) -> Any:
        return self.batched()

    def index(self, roles: set[Role]) -> Any:
        """The op gathers or scatters. `roles` are those of the axes that hold rows."""
        return self.along() if roles else self.batched()

    def reduce(self, dims: list[int]) -> Any:
        """The op reduces `dims` of its first operand, of which at least one holds rows."""
        raise self.refuse(f"nzpass has no rule for {label(self.node)} over the selected rows")

    def contract(self) -> Any:
        return self.reduce([])

    def along(self) -> Any:
        raise self.refuse(f"{label(self.node)} depends on the order of the selected rows")

    def random(self) -> Any:
        raise self.refuse("it draws random numbers for the selection")

    def write(self) -> None:
        """Is called before an op that writes in place is rewritten."""
        raise self.refuse("it writes in place")

    def refuse(self, reason: str) -> Exception:
        return NoRule(self.node, reason)

    def rewritten(self, node: fx.Node) -> Any:
        self.node = node
        if node.target is operator.getitem:
            return self.part()
        if node.target in self.own_rules:
            return self.own_rules[node.target](self, node)
        if table.is_random(node):
            return self.random()
        if may_mutate(node):
            self.write()
        if not (flow := table.flow_of(node)):
            raise self.refuse(f"nzpass has no rule for {label(node) or node.target} over rows")
        self.flow, kind = flow, table.kind_of(node)
        if kind is Kind.RESHAPE:
            return self.reshape()
        sizes = self._sizes_of_row_axes()
        roles = {flow.roles[axis] for axis in sizes if axis in flow.roles}
        if Role.ORDERED in roles:
            return self.along()
        if Role.REDUCED in roles:
            return self.reduce([d for d, axis in enumerate(flow.operands[0]) if axis in flow.roles])
        for met in sizes.values():
            if any(size is None for size in met) or len(set(map(self.extent, met))) > 1:
                raise self.refuse("it pairs the selected rows with others")
        if Role.CONTRACTED in roles:
            return self.contract()
        if flow.indices:
            return self.index(roles)
        by_kind = {Kind.POINTWISE: self.pointwise, Kind.EXPAND: self.expand, Kind.FILL: self.fill}
        return by_kind.get(kind, self.batched)()  # type: ignore[arg-type]

    def _sizes_of_row_axes(self) -> dict[Hashable, list[Size | None]]:
        """For each axis that holds rows, the sizes that meet there, or None for one with none."""
        flow, met = self.flow, defaultdict[Hashable, list[Size | None]](list)
        for operand, axes in zip(table.operands_of(self.node), flow.operands, strict=True):
            rows, shape = self.dims(operand), value(operand).shape
            for dim, axis in enumerate(axes):
                if dim in rows or not (flow.broadcasts and same_size(shape[dim], 1)):
                    met[axis].append(shape[dim] if dim in rows else None)
        for result, axes in zip(table.results_of(self.node), flow.results, strict=True):
            rows = self.dims(self.node, result)
            for dim, axis in enumerate(axes):
                if dim in rows or axis not in flow.roles:
                    met[axis].append(result.shape[dim] if dim in rows else None)
        return {axis: sizes for axis, sizes in met.items() if any(n is not None for n in sizes)}

    def with_operands(
        self, new: Sequence[Any], other: Callable[[fx.Node], Any]
    ) -> tuple[list[Any], dict[str, Any]]:
        """The node's arguments, with `new` for its operands and `other(n)` for any other node."""
        node, operands = self.node, iter(new)
        given = {
            name: fx.map_arg(old, lambda n: next(operands) if _is_tensor(n) else other(n))
            for name, old in named_arguments(node.target, node.args, node.kwargs).items()
        }
        return list(given.values())[: len(node.args)], {name: given[name] for name in node.kwargs}


def _is_tensor(node: fx.Node) -> bool:
    return isinstance(value(node), Tensor)
