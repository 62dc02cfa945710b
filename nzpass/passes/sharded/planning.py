"""Choose, for each operation on DTensors, how its inputs get to a layout that it accepts.

The choice reads only global shapes and layouts, never a rank or a local size, so every rank makes
the same one. A redistribute that an earlier operation has paid for is free to a later one.
"""

import math
from collections.abc import Iterator
from dataclasses import dataclass

import torch
from torch import fx

from nzpass._torch.dtensors import FAKE
from nzpass._torch.dynamo import version
from nzpass._torch.symbols import is_sized
from nzpass.distributed import costs
from nzpass.distributed.description import Operation
from nzpass.distributed.plans import Plan, Route, input_node
from nzpass.distributed.shards import layout_of, shape_of
from nzpass.errors import LayoutError
from nzpass.passes.context import Context
from nzpass.passes.sharded.totals import totals_of
from nzpass.report import Collective


@dataclass
class _Candidate:
    method: str
    routes: dict[str, Route]
    own: list[Collective]  # besides those of the routes
    reason: str


def plan_redistributes(graph: fx.Graph, context: Context) -> None:
    paid: set[Route] = set()
    for node, plan in context.plans.items():
        if context.options.sharding == "forbid":
            _require_accepted(plan)
        planner = _Planner(node, plan.operation, paid, context.options.sharding == "auto")
        best = min(planner.candidates(), key=lambda candidate: costs.total(planner.cost(candidate)))
        plan.method, plan.routes = best.method, best.routes  # type: ignore[assignment]
        plan.site.collectives, plan.site.reason = planner.cost(best), best.reason
        if best.method == "reduced":
            plan.site.action = "removed"
        # A value that is mutated somewhere may differ between its uses, so it is never shared.
        for route in best.routes.values():
            if version(route.value.meta[FAKE]) == 0:
                paid |= {route, route._replace(bitmap=False)}


def _require_accepted(plan: Plan) -> None:
    try:
        plan.operation.rule(*plan.operation.layouts.values())
    except LayoutError as error:
        layouts = "".join(
            f"  {role}: {layout}\n"
            for role, layout in plan.site.layouts.items()
            if role != "result"
        )
        fix = f'{layouts}\nRedistribute the input first, or let nzpass do so with sharding="auto".'
        raise error.at(plan.site, fix) from None


class _Planner:
    def __init__(self, node: fx.Node, operation: Operation, paid: set[Route], auto: bool) -> None:
        self.node, self.operation, self.paid, self.auto = node, operation, paid, auto

    def cost(self, candidate: _Candidate) -> list[Collective]:
        routes = candidate.routes.items()
        return [c for role, route in routes for c in self._route_cost(role, route)] + candidate.own

    def _route_cost(self, role: str, route: Route) -> list[Collective]:
        tensor = self.operation.operands[role]
        layout = layout_of(tensor)
        collectives = []
        if route._replace(bitmap=False) not in self.paid:
            collectives += costs.redistribute(f"the {role}", tensor, layout.with_dims(route.dims))
        if route.bitmap and route not in self.paid:
            collectives += costs.gather_bitmap(f"the {role}", tensor)
        return collectives

    def _staying(self, role: str) -> Route:
        """The route that only reduces an input."""
        tensor = self.operation.operands[role]
        return Route(input_node(self.node, tensor), layout_of(tensor).dims)

    def _to_needed(self, role: str) -> Route:
        """The cheapest route to the layout that the operation's rule accepts."""
        staying, needed = self._staying(role), self.operation.needed[role].dims
        routes, gathered = [staying._replace(dims=needed)], any(staying.dims) and not any(needed)
        tensor = self.operation.operands[role]
        refused = role == "mask" and tensor.dtype != torch.bool  # which its bitmap would hide
        tested = role in self.operation.tested and not is_sized(tensor) and not refused
        if self.auto and tested and gathered:
            routes.append(staying._replace(bitmap=True))
        return min(routes, key=lambda route: costs.total(self._route_cost(role, route)))

    def candidates(self) -> Iterator[_Candidate]:
        """The plans that give the same result. The first wins a tie."""
        operands = self.operation.operands
        routes = {role: self._to_needed(role) for role in operands}
        moved = [r for r in operands if self.operation.layouts[r] != self.operation.needed[r]]
        repairs = [
            f"{'the bitmap of its' if routes[role].bitmap else 'its'} {role}" for role in moved
        ]
        reason = (
            f"on each rank, after gathering {' and '.join(repairs)}"
            if moved
            else "on each rank, as it is laid out"
        )
        yield _Candidate("local", routes, [], reason)

        if not self.auto or any(map(is_sized, operands.values())):
            return
        if self.operation.masked:
            yield from self._selection_candidates(self.operation.masked, routes["mask"])
        elif self.operation.counts:
            mask = operands["input"]
            totals = totals_of(self.node, mask.numel())
            if totals and not totals.sums:
                own = costs.count_selected(mask) if totals.sizes else []
                yield _Candidate(
                    "reduced", {"input": self._staying("input")}, own, "only its count is used"
                )

    def _selection_candidates(self, masked: range, whole_mask: Route) -> Iterator[_Candidate]:
        source, mask = (self.operation.operands[role] for role in ("input", "mask"))
        layout, shape = layout_of(source).replicated(()), shape_of(source)
        routes = {"input": self._staying("input"), "mask": self._staying("mask")}
        same_shape = shape_of(mask) == shape[masked.start : masked.stop]
        if not same_shape or routes["mask"].dims != layout.dims[masked.start : masked.stop]:
            routes["mask"] = whole_mask
        if layout.sharding_axes(masked):
            reason = "each rank selects from its shard, and the kept values are gathered"
            rows = layout.replicated(range(masked.start))
            to_rows = routes | {"input": routes["input"]._replace(dims=rows.dims)}
            yield _Candidate("kept", to_rows, costs.gather_kept(source, rows, masked), reason)

        totals = totals_of(self.node, math.prod(shape[d] for d in masked))
        if totals is None or (totals.sizes and not same_shape):
            return
        # A result that DTensor leaves Partial in another way than as a sum cannot be matched.
        if any(
            op != "sum" for total in totals.sums for _, op in layout_of(total.meta[FAKE]).partial
        ):
            return
        mask_layout = layout_of(mask)
        free = not set(mask_layout.sharding_axes()) & set(layout.sharding_axes())
        if same_shape and free and not layout.sharding_axes(masked):
            # Each rank has the rows that its shard of the mask covers, and drops the others.
            dims = (*layout.dims[: masked.start], *mask_layout.dims, *layout.dims[masked.stop :])
            layout = layout.with_dims(dims)
            routes = {"input": routes["input"]._replace(dims=dims), "mask": self._staying("mask")}
        own = [
            c
            for mean in totals.sums.values()
            for c in costs.sum_selected(source, layout, masked, mean)
        ]
        if totals.sizes and routes["mask"] != whole_mask:
            own += costs.count_selected(mask)
        yield _Candidate(
            "reduced", routes, own, "only its sum or count is used: each rank reduces its shard"
        )
