"""The selected layout: a tensor holds only the rows that a later selection will use.

It is found backwards. Given the rows that are needed of an op's results, `Selected` gives those
that are needed of each operand. Such a tensor keeps its rank: its last selected digit counts
the rows, and the other selected digits have size 1.
"""

from collections.abc import Hashable, Mapping
from typing import Any

import sympy
from torch import Tensor

from nzpass._torch.nodes import label, named_arguments
from nzpass._torch.symbols import expression, is_data_dependent
from nzpass.graph.sizes import Size, same_size, value
from nzpass.graph.values import is_view
from nzpass.rows import table
from nzpass.rows.flows import Role
from nzpass.rows.interpreter import RowLayout
from nzpass.rows.places import Demand, Place, Shifted, is_mixed, regrouped, whole
from nzpass.rows.table import Kind

Demands = list[Demand | None]  # for each operand, or None if all of it is needed
_COUNTING = "roll", "prod", "cumprod", "logcumsumexp"  # torch cannot trace these for any count


class Selected(RowLayout):
    """`wanted` has the demand on each result that is used, under its number."""

    def __init__(self, wanted: Mapping[int, Demand]) -> None:
        self.wanted = wanted
        self.repeats = any(demand.repeats for demand in wanted.values())

    @property
    def places(self) -> dict[Hashable, Place]:
        """The place that is needed of each selected axis. The rows lie along the last."""
        found = [
            {axis: p for axis, p in zip(self.flow.results[n], d.places, strict=False) if p}
            for n, d in self.wanted.items()
        ]
        if any(each != found[0] for each in found):
            raise self.refuse(f"other rows are needed of each result of {label(self.node)}")
        return found[0]

    def dims(self, node: Any, result: Tensor | None = None) -> list[int]:
        if result is None:
            pairs = zip(table.operands_of(self.node), self.flow.operands, strict=True)
        else:
            pairs = zip(table.results_of(node), self.flow.results, strict=True)  # type: ignore[arg-type]
        own, places = node if result is None else result, self.places
        dims = {d for each, axes in pairs if each is own for d, a in enumerate(axes) if a in places}
        return sorted(dim for dim in dims if not same_size(value(own).shape[dim], 1))

    def extent(self, size: Size) -> sympy.Expr:
        return expression(size)

    def part(self) -> Any:
        raise NotImplementedError("its caller passes the demand on to the op itself")

    def write(self) -> None:
        target = self.node.all_input_nodes[0]
        if target.op == "placeholder" or is_view(target) or len(target.users) > 1:
            super().write()

    def random(self) -> Any:
        raise self.refuse(f"{label(self.node)} draws random numbers")

    def along(self) -> Demands:
        name, given = table.operation(self.node), self._arguments()
        if name == "squeeze":
            return self.reshape()
        source, places = value(self.node.all_input_nodes[0]), self.places
        if any(map(is_mixed, places.values())):
            pass
        elif name == "repeat" and source.dim() == len(given["repeats"]):
            if all(same_size(source.shape[d], 1) for d in places if d in self.flow.roles):
                return self._demands(places)
        elif name == "slice" and not is_data_dependent(start := value(given["start"])):
            dim, first = given["dim"] % source.dim(), expression(0 if start is None else start)
            size, step = expression(source.shape[dim]), expression(value(given["step"]))
            if first.is_negative or first.is_nonnegative:
                first = sympy.Max(first + size, 0) if first.is_negative else first
                return self._demands(places | {dim: whole(Shifted(places[dim], first, step, size))})
        raise self.refuse(f"{label(self.node)} mixes the rows")

    def reduce(self, dims: list[int]) -> Any:
        return self.along()

    def reshape(self) -> Demands:
        nodes, (demand,) = (self.node, self.node.all_input_nodes[0]), self.wanted.values()
        shape, other = ([expression(size) for size in value(node).shape] for node in nodes)
        if 0 in shape or not (places := regrouped(demand.places, shape, other)):
            raise self.refuse("a reshape mixes the rows")
        return [Demand(places, demand.repeats)]

    def pointwise(self) -> Demands:
        if table.integer_divisor(self.node) is not None or table.checks_values(self.node):
            raise self.refuse(f"{label(self.node)} may raise for a row that is not selected")
        return self.batched()

    def fill(self) -> Any:
        raise self.refuse("it is a constant")

    def index(self, roles: set[Role]) -> Demands:
        """The pass checks the whole of each index."""
        if any(same_size(value(self.node.args[0]).shape[d], 0) for d in self.flow.indices.values()):
            raise self.refuse("it indexes into nothing")
        return super().index(roles)

    def batched(self) -> Demands:
        if table.operation(self.node) in _COUNTING:
            raise self.refuse(f"{label(self.node)} has to know the count")
        demands, last = self._demands(self.places), list(self.places)[-1]
        pairs = [(d, axes) for d, axes in zip(demands, self.flow.operands, strict=True) if d]
        if table.kind_of(self.node) is Kind.PRODUCT and any(d.repeats for d, _ in pairs):
            raise self.refuse(f"{label(self.node)} would need a copy of a factor for each row")
        elsewhere = any(axes[demand.dims[-1]] != last for demand, axes in pairs)
        mixed = elsewhere and any(map(is_mixed, self.places.values()))
        if mixed or any(last not in axes for _, axes in pairs):
            raise self.refuse(f"{label(self.node)} mixes the rows")
        return demands

    def _demands(self, places: Mapping[Hashable, Place]) -> Demands:
        found: Demands = []
        for operand, axes in zip(table.operands_of(self.node), self.flow.operands, strict=True):
            sizes = zip(axes, value(operand).shape, strict=False)
            own = tuple(() if same_size(n, 1) else places.get(axis, ()) for axis, n in sizes)
            repeats = self.repeats or sum(map(bool, own)) < len(places)
            found.append(Demand(own, repeats) if any(own) else None)
        return found

    def _arguments(self) -> dict[str, Any]:
        return named_arguments(self.node.target, self.node.args, self.node.kwargs)
