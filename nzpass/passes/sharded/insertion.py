"""Insert the redistributes and exchanges that the plans ask for.

sharded_nonzero(x)     ->  sharded_nonzero(redistribute(x, replicated)), or of gather_bitmap(x)
sharded_getitem(x, m)  ->  rows_of(x, m).take(x.to_local()), a plain tensor
f(that)                ->  the ops of f's step, or f(rows.whole(that))
"""

from collections.abc import Callable
from typing import Any

from torch import fx

from nzpass._torch.dtensors import FAKE, is_dtensor
from nzpass._torch.dynamo import version
from nzpass._torch.fakes import tree_leaves
from nzpass._torch.nodes import location, mark_local, may_mutate
from nzpass._torch.symbols import bind_symbol, bound_symbols
from nzpass.distributed import moves
from nzpass.distributed.plans import Group, Plan, Route, input_node
from nzpass.distributed.ranks import Ranks
from nzpass.distributed.rows import rows_of
from nzpass.distributed.shards import layout_of
from nzpass.passes.context import Context
from nzpass.passes.sharded.analysis import RaggedValues, parts_of
from nzpass.rows.ragged import RaggedCall

_NO_FIT = "shape mismatch: the values cannot be broadcast to the places that the mask selects."
_TOO_FEW = "Number of elements of source < number of ones in mask."


def insert_redistributes(graph: fx.Graph, context: Context) -> None:
    if context.plans:
        _Inserter(graph, context.plans, context.ragged or RaggedValues.widest(graph, {})).run()


class _Inserter:
    node: fx.Node  # the one that is being rewritten

    def __init__(self, graph: fx.Graph, plans: dict[fx.Node, Plan], analysis: RaggedValues) -> None:
        self.graph, self.plans, self.analysis = graph, plans, analysis
        self.arrived: dict[Route, fx.Node] = {}
        self.rows: dict[Group, fx.Node] = {}
        self.local: dict[fx.Node, Any] = {}  # for each ragged value, a rank's rows of it
        self.whole: dict[fx.Node, fx.Node] = {}
        self.replaced: set[fx.Node] = set(analysis.unused)

    def run(self) -> None:
        analysis = self.analysis
        inputs = {node: node.all_input_nodes for node in self.graph.nodes}
        for node in (node for node in inputs if node not in self.replaced):
            self.node, plan = node, self.plans.get(node)
            for source in inputs[node]:
                if node in analysis.gathered.get(source, ()):
                    node.replace_input_with(source, self._gathered(source))
                elif source in analysis.deferred and node not in analysis.deferred:
                    node.replace_input_with(source, self._arranged(source))
            if node in analysis.measures:
                self._measure(analysis.measures[node])
            elif step := analysis.steps.get(node):
                self._inline(step)
            elif plan:
                mark_local(node)
                getattr(self, f"_{plan.method}")(plan)
        for node in [node for node in reversed(self.graph.nodes) if node in self.replaced]:
            self.graph.erase_node(node)

    def _mark(self, node: fx.Node) -> fx.Node:
        kept = "stack_trace", "nn_module_stack"
        node.meta = {key: self.node.meta[key] for key in kept if key in self.node.meta}
        mark_local(node)
        return node

    def _call(self, target: Callable[..., Any] | str, *args: Any) -> fx.Node:
        with self.graph.inserting_before(self.node):
            op = "call_method" if isinstance(target, str) else "call_function"
            return self._mark(self.graph.create_node(op, target, args))

    def _current(self, value: fx.Node) -> fx.Node:
        """What stands for a node that was planned for."""
        return self.whole.get(value, value)

    def _follow(self, route: Route) -> fx.Node:
        """The node that holds a value at the end of a route, which is inserted once."""
        fake = route.value.meta[FAKE]
        if route not in self.arrived or version(fake) != 0:
            if route.bitmap:
                reduced = self._follow(route._replace(bitmap=False))
                self.arrived[route] = self._call(moves.gather_bitmap, reduced)
            elif layout_of(fake) == layout_of(fake).with_dims(route.dims):
                self.arrived[route] = self._current(route.value)
            else:
                value = self._current(route.value)
                self.arrived[route] = self._call(moves.redistribute, value, route.dims)
        return self.arrived[route]

    def _operands(self, plan: Plan) -> list[fx.Node]:
        fakes = plan.operation.operands.values()
        return [input_node(self.node, fake) for fake in fakes]

    def _local(self, plan: Plan) -> None:
        # An assignment has to write to the very tensor, so it redistributes that itself.
        routes = {r: t for r, t in plan.routes.items() if r != "input" or not may_mutate(self.node)}
        for route in routes.values():
            self.node.replace_input_with(self._current(route.value), self._follow(route))

    def _ragged(self, plan: Plan) -> None:
        node, group, masked = self.node, plan.group, plan.operation.masked
        assert group is not None
        if group.parent:
            local, keep = (self.local[operand] for operand in self._operands(plan))
            maker: Any = "within", self.rows[group.parent], keep
        else:
            source, *masks = map(self._follow, plan.routes.values())
            dims = masked or range(plan.operation.operands["input"].dim())
            maker = rows_of, source, next(iter(masks), source), dims.start, len(dims)
            local = self._call("to_local", source)
        if group not in self.rows:
            self.rows[group] = self._call(*maker, group.gathers)
            if group.sized:
                size = self._call(getattr, self.rows[group], "size")
                for symbol in bound_symbols(node):
                    bind_symbol(size, symbol)
        self.local[node] = masked and self._call("take", self.rows[group], local, masked.start)
        self.replaced.add(node)

    def _merged(self, plan: Plan) -> None:
        node, local = self.node, dict(self.local)
        for route in plan.routes.values():
            local[self._current(route.value)] = self._call("to_local", self._follow(route))
        if plan.group:
            ranks = self.rows[plan.group]
        else:
            axes = layout_of(plan.operation.operands["input"]).sharding_axes()
            ranks = self._call(Ranks, self._follow(plan.routes["input"]), axes)
        args, node.kwargs = fx.map_arg((node.args, node.kwargs), lambda n: local.get(n, n))
        node.target, node.args = plan.operation.merged, (ranks, *args)  # type: ignore[assignment]

    def _assigned(self, plan: Plan) -> None:
        target, _, values = self._operands(plan)
        dims, at = plan.operation.assigned or range(0), location(self.node).quote()
        if plan.group:
            rows, own = self.rows[plan.group], self.local[values]
        else:
            mask, values = map(self._follow, plan.routes.values())
            rows = self._call(rows_of, target, mask, dims.start, len(dims), True)
            values = self._call("to_local", values)
            if plan.operation.name == "index_put":
                own = self._call(
                    "own_values", rows, values, target, dims.start, f"{_NO_FIT}\n\n{at}"
                )
            else:
                own = self._call("first_values", rows, values, f"{_TOO_FEW}\n\n{at}")
        if self.node in self.analysis.deferred:
            self.node.op, self.node.target, self.node.kwargs = "call_method", "put", {}
            self.node.args = rows, own, target, dims.start
            return
        self._call(moves.write_back, target, self._call("put", rows, own, target, dims.start))
        self.node.replace_all_uses_with(target)
        self.whole[self.node] = target
        self.replaced.add(self.node)

    def _restored(self, rows: fx.Node, local: fx.Node, old: fx.Node, columns: Any) -> fx.Node:
        """The DTensor that `old` was, in its layout."""
        fake = old.meta[FAKE]
        layout, shape = layout_of(fake), [n if isinstance(n, int) else None for n in fake.shape]
        new = self._call("restored", rows, local, columns, shape, layout.dims, layout.partial)
        new.meta[FAKE], self.whole[old] = fake, new
        return new

    def _arranged(self, source: fx.Node) -> fx.Node:
        if source not in self.whole:
            layout = layout_of(source.meta[FAKE])
            self.whole[source] = self._call(moves.arranged, source, layout.dims, layout.partial)
            self.whole[source].meta[FAKE] = source.meta[FAKE]
        return self.whole[source]

    def _gathered(self, source: fx.Node) -> fx.Node:
        if source not in self.whole:
            ragged = self.analysis.values[source]
            rows = self.rows[ragged.group]
            whole = self._call("whole", rows, self.local[source], ragged.dim, ragged.times)
            self._restored(rows, whole, source, ragged.columns)
        return self.whole[source]

    def _measure(self, source: fx.Node) -> None:
        ragged = self.analysis.values[source]
        shape = [n if isinstance(n, int) else None for n in source.meta[FAKE].shape]
        shape[ragged.dim] = ragged.times
        shaped = self._call(
            "shaped", self.rows[ragged.group], shape, ragged.dim, self.local[source]
        )
        if self.node.args[1:] == ("_local_tensor",):
            self.node.replace_all_uses_with(shaped)
            self.replaced.add(self.node)
        else:
            self.node.replace_input_with(source, shaped)

    def _inline(self, step: RaggedCall) -> None:
        node, rows = self.node, self.rows[step.group]
        given = {step.rows: rows}
        for placeholder, source in zip(step.inputs, step.sources, strict=True):
            if source in self.local:
                given[placeholder] = self.local[source]
            elif is_dtensor(source.meta.get(FAKE)):
                whole = self._follow(Route(source, ((),) * source.meta[FAKE].dim()))
                given[placeholder] = self._call("to_local", whole)
            else:
                given[placeholder] = self._current(source)
        with self.graph.inserting_before(node):
            for each in step.graph.nodes:
                if each.op.startswith("call"):
                    given[each] = self._mark(self.graph.node_copy(each, given.__getitem__))
        results = [given[each] for each in tree_leaves(step.graph.output_node().args)]
        for old, number in parts_of(node).items():
            if old in self.analysis.values:
                self.local[old] = results[number]
            else:
                columns = [()] * old.meta[FAKE].dim()
                old.replace_all_uses_with(self._restored(rows, results[number], old, columns))
            self.replaced.add(old)
        self.replaced.add(node)
