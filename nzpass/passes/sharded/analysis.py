"""Finds the values that stay ragged: each rank holds its own rows of them, in global order.

Dynamo's graph has them as replicated DTensors. A value is gathered for each use that is not known
to work on a rank's rows.
"""

import enum
import math
import operator
from collections import defaultdict
from typing import Any

import torch
from torch import fx

from nzpass._torch.dtensors import FAKE
from nzpass._torch.dynamo import version
from nzpass._torch.fakes import storage_of, tree_leaves
from nzpass._torch.nodes import may_mutate
from nzpass._torch.symbols import expression, is_data_dependent, is_sized
from nzpass.distributed.plans import Group, Plan, Ragged, input_node
from nzpass.distributed.shards import layout_of
from nzpass.graph.notes import notes
from nzpass.graph.sizes import same_shape
from nzpass.layout import Layout
from nzpass.ops.move import packed_shape
from nzpass.passes.sharded.deferral import staying_sharded
from nzpass.passes.sharded.sizes import reads_shape, unused_sizes
from nzpass.passes.sharded.tracing import traced
from nzpass.rows.ragged import NeedsAllRows, RaggedCall, counted_dim


class Extent(enum.IntEnum):
    """How far a group's selections stay sharded. Each is tried once the one before has failed."""

    COLUMNS = 0  # the dimensions that the mask does not cover stay sharded as well
    ROWS = 1
    SELECTION = 2  # each rank selects, and that is gathered before any use
    NONE = 3


class RaggedValues:
    """What is ragged in a graph, with each group at a given extent. It sets each plan's method."""

    def __init__(self, graph: fx.Graph, plans: dict[fx.Node, Plan], extents: Any) -> None:
        self.plans, self.extents = plans, extents
        self.groups: dict[Any, Group] = {}
        self.values: dict[fx.Node, Ragged] = {}
        self.sources: dict[fx.Node, Layout] = {}  # for each selection, that of what it selects from
        self.steps: dict[fx.Node, RaggedCall] = {}
        self.measures: dict[fx.Node, fx.Node] = {}  # what reads only a shape, and of which value
        self.gathered: dict[fx.Node, dict[fx.Node, str]] = defaultdict(dict)  # for whom, and why
        self.deferred: set[fx.Node] = set()  # what is sharded until a use needs it as it was
        self._too_far: set[Group] = set()
        self._ranked: set[fx.Node] = set()  # the places that rankings have found
        for node in graph.nodes:
            if plan := plans.get(node):
                plan.method, plan.group = "local", None
            self._visit(node, plan)
        groups = {node: self.values[source] for node, source in self.measures.items()}
        self.unused = unused_sizes(graph, groups, self.steps)
        self._note_needs()

    @classmethod
    def widest(cls, graph: fx.Graph, plans: dict[fx.Node, Plan]) -> "RaggedValues":
        extents: dict[Any, Extent] = defaultdict(lambda: Extent.COLUMNS)
        while True:
            analysis = cls(graph, plans, extents)
            allowed = {key: analysis._allowed(group) for key, group in analysis.groups.items()}
            if all(extents[key] >= extent for key, extent in allowed.items()):
                return analysis
            extents.update({key: max(extents[key], extent) for key, extent in allowed.items()})

    def _visit(self, node: fx.Node, plan: Plan | None) -> None:
        inputs = [source for source in node.all_input_nodes if source in self.values]
        if node in self.values or node in self.measures:
            return
        if not inputs:
            if plan and plan.operation.regular:
                self._start(node, plan)
            return
        groups = {self.values[source].group for source in inputs}
        try:
            if node.op == "output":
                raise NeedsAllRows("leaves the graph, as a result or at a graph break")
            if len(groups) > 1:
                raise NeedsAllRows("pairs rows that different masks or layouts have selected")
            (group,) = groups
            if not self._measure(node, inputs[0]):
                self._use(node, plan, group, inputs)
        except NeedsAllRows as reason:
            for source in inputs:
                self.gathered[source][node] = str(reason)
            if plan and plan.operation.regular:
                self._start(node, plan)

    def _mask_key(self, node: fx.Node, plan: Plan) -> Any:
        """What is equal for two operations only if they take the same places."""
        source, mask, *_ = plan.operation.operands.values()
        dims = plan.operation.masked or plan.operation.assigned or range(0)
        if not same_shape(mask.shape, source.shape[dims.start : dims.stop]):
            return node
        return notes(node).mask or (input_node(node, mask) if version(mask) == 0 else node)

    def _start(self, node: fx.Node, plan: Plan) -> None:
        """Plans an operation whose inputs are DTensors."""
        operation = plan.operation
        source, *others = operation.operands.values()
        layout = layout_of(source).replicated(())
        if is_sized(source):
            return
        if operation.masked:
            self._select(node, plan, layout, operation.masked)
        elif operation.counts and layout.sharding_axes() and self._is_only_measured(node):
            self._add(node, plan, node, layout, source.shape, 0, ((), ()))
            self.sources[node] = layout
        elif operation.merged and layout.sharding_axes():
            alike = (layout_of(t).dims == layout.dims and t.shape == source.shape for t in others)
            plan.method = "merged" if all(alike) else "local"
        elif operation.assigned and layout.sharding_axes() and not layout_of(source).partial:
            staying = set() if may_mutate(node) else staying_sharded(node)
            plan.method = "assigned" if staying or may_mutate(node) else "local"
            self.deferred |= staying

    def _select(self, node: fx.Node, plan: Plan, layout: Layout, masked: range) -> None:
        source, mask = plan.operation.operands.values()
        mask_key, covered = self._mask_key(node, plan), slice(masked.start, masked.stop)
        rows = layout.dims[covered]
        if not any(rows) and mask_key is not node:
            # Each rank has every row, and takes those that it holds of another such selection.
            offered = [
                layout_of(p.operation.operands["input"]).dims[m.start : m.stop]
                for n, p in self.plans.items()
                if (m := p.operation.masked) and p.operation.regular
                if self._mask_key(n, p) == mask_key
            ]
            taken = set(layout.sharding_axes())
            free = (
                d
                for d in (*offered, layout_of(mask).dims)
                if any(d) and taken.isdisjoint(sum(d, ()))
            )
            rows = next(free, rows)
        layout = layout.with_dims(
            [*layout.dims[: masked.start], *rows, *layout.dims[masked.stop :]]
        )
        extent = self.extents[key := (mask_key, rows)]
        if extent == Extent.NONE or not layout.sharding_axes():
            return
        if extent > Extent.COLUMNS:
            end = masked.start if extent == Extent.SELECTION else source.dim()
            layout = layout.replicated([d for d in range(end) if d not in masked])
        columns = tuple(packed_shape(layout.dims, masked.start, len(masked), ()))
        self._add(
            node, plan, key, layout.with_dims(rows), source.shape[covered], masked.start, columns
        )
        self.sources[node] = layout

    def _add(
        self, node: fx.Node, plan: Plan, key: Any, mask: Layout, shape: Any, dim: int, columns: Any
    ) -> Group:
        group = self.groups.setdefault(key, Group(key, mask, list(shape), plan.site))
        group.counts.append(node.meta[FAKE].shape[dim])
        self.values[node] = Ragged(group, dim, 1, columns)
        plan.method, plan.group = "ragged", group
        return group

    def _is_only_measured(self, node: fx.Node) -> bool:
        fake = node.meta[FAKE]
        is_matrix = isinstance(fake, torch.Tensor) and _is_symbol(fake.shape[0])
        return is_matrix and all(map(reads_shape, node.users))

    def _measure(self, node: fx.Node, source: fx.Node) -> bool:
        ragged, shape = self.values[source], source.meta[FAKE].shape
        sharded = (size for size, axes in zip(shape, ragged.columns, strict=True) if axes)
        if not (reads_shape(node) and all(isinstance(size, int) for size in sharded)):
            return False
        self.measures[node] = source
        return True

    def _use(self, node: fx.Node, plan: Plan | None, group: Group, inputs: list[fx.Node]) -> None:
        if self.extents[group.key] >= Extent.SELECTION:
            raise NeedsAllRows("uses a selection that is also written to, or needed whole")
        if not all(map(_is_symbol, group.counts)):
            raise NeedsAllRows("uses a selection whose count the program has tied to another size")
        if plan and (plan.operation.masked or plan.operation.assigned or plan.operation.merged):
            self._site(node, plan, group)
            return
        first, fakes = self.values[inputs[0]], tree_leaves(node.meta.get(FAKE))
        columns = sorted({axis for n in inputs for axis in self.values[n].column_axes})
        ranked = not self._ranked.isdisjoint(node.all_input_nodes)
        step = RaggedCall(node, traced(node, group.counts), inputs, group, columns, ranked)
        places = [counted_dim(fake.shape, group.counts) for fake in fakes]
        if list(map(bool, places)) != step.results:
            raise NeedsAllRows(
                "gives a tensor that is as long as the rows, but is not made of them"
            )
        results = parts_of(node)
        alike = all(self.values[n].columns == first.columns for n in inputs)
        constant = all(
            isinstance(n, int) or is_data_dependent(n) for n in inputs[0].meta[FAKE].shape
        )
        if columns and not (step.elementwise and alike and constant):
            self._too_far.add(group)
        self.steps[node] = step
        self._ranked |= {part for part, n in results.items() if step.ranked and n == 1}
        for result, number in results.items():
            if place := places[number]:
                sharded = first.columns if columns else ((),) * fakes[number].dim()
                self.values[result] = Ragged(group, *place, sharded)

    def _site(self, node: fx.Node, plan: Plan, group: Group) -> None:
        """Plans a data-dependent operation that has a ragged input."""
        operation = plan.operation
        source, *_ = tensors = list(operation.operands.values())
        ragged = [self.values.get(input_node(node, tensor)) for tensor in tensors]
        if any(each and each.column_axes for each in ragged):
            self._too_far.add(group)
        if (
            len({each.times for each in ragged if each} | ({1} if operation.assigned else set()))
            > 1
        ):
            raise NeedsAllRows("pairs values that have other lengths for each row")
        if operation.merged and all(ragged):
            plan.method, plan.group = "merged", group
        elif (masked := operation.masked) and all(ragged):
            if ragged[0].dim != masked.start or ragged[1].dim != 0 or any(group.layout.dims[1:]):  # type: ignore[union-attr]
                raise NeedsAllRows("selects from rows that are not one block on each rank")
            if not same_shape(tensors[1].shape[1:], source.shape[masked.start + 1 : masked.stop]):
                raise NeedsAllRows("has a mask that broadcasts")
            key, columns = (self._mask_key(node, plan), group.key), ((),) * node.meta[FAKE].dim()
            layout = group.layout.with_dims(group.layout.dims[:1])
            shape = [math.prod(group.shape)]
            self._add(node, plan, key, layout, shape, masked.start, columns).parent = group
        elif (dims := operation.assigned) and operation.name == "index_put" and not any(ragged[:2]):
            values, layout = ragged[2], layout_of(source)
            rows = layout.dims[dims.start : dims.stop]
            if (self._mask_key(node, plan), rows) != group.key or not operation.regular:
                raise NeedsAllRows("writes to other rows than it was given, or to another layout")
            assert values is not None
            later = tensors[2].dim() - values.dim - 1 == source.dim() - dims.stop
            if layout.partial or not later or len(layout.sharding_axes()) > len(sum(rows, ())):
                raise NeedsAllRows("writes to a tensor that is not sharded by its rows alone")
            plan.method, plan.group = "assigned", group
        else:
            raise NeedsAllRows("needs the place of each row among all")

    def _allowed(self, group: Group) -> Extent:
        """The extent that is right for a group, as far as this attempt shows."""
        values = [node for node, ragged in self.values.items() if ragged.group is group]
        selections = [node for node in values if node in self.sources]
        gathered = [node for node in values if node in self.gathered]
        steps = [step for step in self.steps.values() if step.group is group]
        plans = [self.plans[node].operation for node in selections]
        held = group.parent or any(
            layout_of(p.operands["input"]).sharding_axes(p.masked) for p in plans
        )
        if not held and (gathered or (group in self._too_far and not any(group.layout.dims))):
            return Extent.NONE
        # A gathered value is a copy, which neither sees a write to its rows nor passes one on.
        inside = [user for node in gathered for user in self.gathered[node] if user.op != "output"]
        written = any(step.writes for step in steps) or any(map(may_mutate, inside))
        written |= any(version(node.meta[FAKE]) not in (0, None) for node in values)
        aliased = len({storage_of(node.meta[FAKE]) for node in gathered}) < len(gathered)
        if steps and ((inside and written) or aliased):
            return Extent.SELECTION
        leading = any(any(self.values[n].columns[: self.values[n].dim]) for n in gathered)
        if leading and not steps and group not in self._too_far:
            return Extent.SELECTION
        return Extent.ROWS if leading or group in self._too_far else Extent.COLUMNS

    def _note_needs(self) -> None:
        for node, source in self.measures.items():
            self.values[source].group.sized |= node not in self.unused
        for source in self.gathered:
            self.values[source].group.gathers = self.values[source].group.sized = True
        for step in self.steps.values():
            for need in ("gathers", "sized", "counted"):
                setattr(step.group, need, getattr(step.group, need) or getattr(step, need))


def parts_of(node: fx.Node) -> dict[fx.Node, int]:
    """The nodes that hold the results of a call, each with the number of its result."""
    if isinstance(node.meta[FAKE], torch.Tensor):
        return {node: 0}
    if not all(u.target is operator.getitem and isinstance(u.args[1], int) for u in node.users):
        raise NeedsAllRows("gives a tuple that is used as a whole")
    return {user: user.args[1] for user in node.users}  # type: ignore[misc]


def _is_symbol(count: Any) -> bool:
    return is_data_dependent(count) and expression(count).is_Symbol
