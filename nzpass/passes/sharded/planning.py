"""Choose, for each operation on DTensors, how it runs and how its inputs get there.

The choice reads layouts, never a rank or how large a tensor is, so every rank makes the same one,
whichever sizes it compiles for. A redistribute that one operation has paid for is free to the next.
"""

import math
from collections.abc import Sequence
from typing import Any

import torch
from torch import fx

from nzpass._torch.dtensors import FAKE, is_dtensor
from nzpass._torch.dynamo import version
from nzpass._torch.nodes import location, spelling
from nzpass._torch.symbols import is_sized
from nzpass.distributed import costs
from nzpass.distributed.plans import Group, Plan, Route, input_node
from nzpass.distributed.shards import layout_of
from nzpass.errors import LayoutError
from nzpass.graph.sizes import same_shape
from nzpass.passes.context import Context
from nzpass.passes.sharded.analysis import RaggedValues
from nzpass.report import Collective


def plan_redistributes(graph: fx.Graph, context: Context) -> None:
    auto = context.options.sharding == "auto"
    analysis = context.ragged = RaggedValues.widest(graph, context.plans if auto else {})
    paid: set[Route] = set()
    for node, plan in context.plans.items():
        if context.options.sharding == "forbid":
            _require_accepted(plan)
        if node in analysis.steps:
            plan.site.reason = "on each rank's own rows of a ragged value"
            continue
        _Planner(node, plan, paid, auto).choose(analysis)
        # A value that is mutated somewhere may differ between its uses, so it is never shared.
        for route in plan.routes.values():
            if version(route.value.meta[FAKE]) == 0:
                paid |= {route, route._replace(bitmap=False)}
    for group in analysis.groups.values():
        _report(group, analysis, context)


def _report(group: Group, analysis: RaggedValues, context: Context) -> None:
    """A group's collectives stand under its first site, and each use of it is a decision."""
    site, axes = group.site, group.layout.sharding_axes()
    if group.gathers:
        site.collectives += costs.gather_counts(group.layout, group.shape)
    elif group.sized or group.counted:
        site.collectives += costs.reductions("the count", group.layout, axes, 8)
    steps = {node: step for node, step in analysis.steps.items() if step.group is group}
    for node, step in steps.items():
        for source in node.all_input_nodes:
            if source not in analysis.values and is_dtensor(fake := source.meta.get(FAKE)):
                what, whole = f"an input of {_name(node)}", layout_of(fake).replicated()
                site.collectives += costs.redistribute(what, fake, whole)
        site.collectives += step.collectives
        outcome = "its result is ragged" if any(step.results) else "the ranks combine their results"
        context.applied(node, f"{_name(node)} runs on each rank's own rows, and {outcome}")
    for source, users in analysis.gathered.items():
        if (ragged := analysis.values[source]).group is group:
            fake = source.meta[FAKE]
            shard = group.layout.with_dims(ragged.columns).largest_shard(costs.typical(fake.shape))
            shard[ragged.dim] = ragged.times
            site.collectives += costs.gather_kept(
                group.layout, group.shape, math.prod(shard), fake.dtype
            )
            user, why = next(iter(users.items()))
            who = "it" if user.op == "output" else f"{_name(user)}, on line {location(user).line},"
            context.declined(source, f"the result of {_name(source)} is gathered: {who} {why}")

    plans = [plan for plan in context.plans.values() if plan.group is group]
    summed = all(step.elementwise and step.only_sums for step in steps.values())
    children = any(other.parent is group for other in analysis.groups.values())
    if summed and not (group.gathers or children) and all(p.method == "ragged" for p in plans):
        for plan in plans:
            plan.site.action = "removed"
            plan.site.reason = "only sums or its count are used: each rank reduces its shard"


def _name(node: fx.Node) -> str:
    name = spelling(node) or getattr(node.target, "__name__", str(node.target))
    return name.removeprefix("sharded_")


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
    def __init__(self, node: fx.Node, plan: Plan, paid: set[Route], auto: bool) -> None:
        self.node, self.plan, self.paid, self.auto = node, plan, paid, auto
        self.operation = plan.operation

    def choose(self, analysis: RaggedValues) -> None:
        plan, operands = self.plan, self.operation.operands
        roles = [r for r, t in operands.items() if input_node(self.node, t) not in analysis.values]
        own: list[Collective] = []
        if plan.method == "local":
            plan.routes = {role: self._to_needed(role) for role in operands}
            plan.site.reason = self._repairs()
        elif plan.method == "merged":
            plan.routes = {role: self._staying(role) for role in roles}
            plan.site.reason, own = "on each rank's part, and the results are merged", self._merge()
        elif plan.method == "assigned":
            plan.site.reason, own = "each rank writes its own rows", self._assign()
        else:
            assert plan.group is not None
            if layout := analysis.sources.get(self.node):
                plan.routes = {"input": self._staying("input")._replace(dims=layout.dims)}
                if masked := self.operation.masked:
                    plan.routes["mask"] = self._to_rows("mask", layout.dims, masked)
            plan.site.reason = "each rank selects from its shard, and keeps its rows"
            axes = plan.group.layout.sharding_axes()
            plan.site.layouts["rows"] = f"ragged over {', '.join(axes)}" if axes else "whole"
        routes = plan.routes.items()
        moves = [c for role, route in routes for c in self._cost(role, route)]
        plan.site.collectives = moves + own

    def _repairs(self) -> str:
        operation = self.operation
        repairs = [
            f"{'the bitmap of its' if route.bitmap else 'its'} {role}"
            for role, route in self.plan.routes.items()
            if operation.layouts[role] != operation.needed[role]
        ]
        if repairs:
            return f"on each rank, after gathering {' and '.join(repairs)}"
        return "on each rank, as it is laid out"

    def _merge(self) -> list[Collective]:
        source, group = self.operation.operands["input"], self.plan.group
        layout = group.layout if group else layout_of(source)
        what, axes = f"the results (taken as {costs.DISTINCT} values)", layout.sharding_axes()
        merge = costs.reductions if self.operation.name == "bincount" else costs.gathers
        return costs.gathers("the sizes", layout, axes, 8) + merge(
            what, layout, axes, costs.DISTINCT * 8
        )

    def _assign(self) -> list[Collective]:
        if self.plan.group:
            return []
        (_, target), (mask, _), (values, _) = self.operation.operands.items()
        layout, dims = layout_of(target), self.operation.assigned or range(0)
        routes = {mask: self._to_rows(mask, layout.dims, dims), values: self._to_needed(values)}
        self.plan.routes, covered = routes, slice(dims.start, dims.stop)
        return costs.gather_counts(layout.with_dims(layout.dims[covered]), target.shape[covered])

    def _cost(self, role: str, route: Route) -> list[Collective]:
        tensor = self.operation.operands[role]
        wanted = layout_of(tensor).with_dims(route.dims)
        collectives = []
        if route._replace(bitmap=False) not in self.paid:
            collectives += costs.redistribute(f"the {role}", tensor, wanted)
        if route.bitmap and route not in self.paid:
            collectives += costs.gather_bitmap(f"the {role}", tensor)
        return collectives

    def _staying(self, role: str) -> Route:
        """The route that only reduces an input."""
        tensor = self.operation.operands[role]
        return Route(input_node(self.node, tensor), layout_of(tensor).dims)

    def _to_rows(self, role: str, dims: Sequence[Any], masked: range) -> Route:
        """A mask stays where it is if it is sharded as the dimensions that it covers."""
        source, mask = self.operation.operands["input"], self.operation.operands[role]
        staying, covered = self._staying(role), slice(masked.start, masked.stop)
        alike = same_shape(mask.shape, source.shape[covered]) and staying.dims == dims[covered]
        return staying if alike else self._to_needed(role)

    def _to_needed(self, role: str) -> Route:
        """The route to the layout that the operation's rule accepts, as a bitmap if possible."""
        staying, needed = self._staying(role), self.operation.needed[role].dims
        route, gathered = staying._replace(dims=needed), any(staying.dims) and not any(needed)
        tensor = self.operation.operands[role]
        refused = role == "mask" and tensor.dtype != torch.bool  # which its bitmap would hide
        tested = role in self.operation.tested and not is_sized(tensor) and not refused
        packs = self.auto and self.operation.regular and tested and gathered
        return staying._replace(bitmap=True) if packs and route not in self.paid else route
