"""Writes the calls that move again, on the selected rows, just before the uses."""

import contextlib
import operator
from collections.abc import Iterator, Sequence
from typing import Any

import torch
from torch import Tensor, fx

from nzpass._torch import autograd
from nzpass._torch.fakes import fake_call
from nzpass._torch.nodes import name_site, named_arguments
from nzpass._torch.symbols import bind_size, bound_symbols, expression, new_size
from nzpass.graph import any_count
from nzpass.graph.builder import Builder
from nzpass.graph.notes import fake_of, notes
from nzpass.graph.sizes import Size, is_contiguous, value
from nzpass.passes import tracing
from nzpass.passes.upstream.analysis import Move, Upstream
from nzpass.passes.upstream.uses import Use
from nzpass.rows import table
from nzpass.rows.places import Column, Demand, Place, Shifted, is_mixed, joined
from nzpass.rows.selected import Selected
from nzpass.rows.table import Kind

aten = torch.ops.aten
_OUTSIDE = "An index is out of bounds."


class Emitter:
    """`columns` are the coordinates of the selected rows, and `count` is their number."""

    builder: Any = Builder
    use: Use
    count: Size

    def __init__(self, upstream: Upstream, compiling: bool) -> None:
        self._substitutes = any_count.FUNCTIONS if compiling else {}
        self.upstream, self.columns = upstream, list[fx.Node]()
        self._rows: dict[fx.Node, dict[int, fx.Node]] = {}  # of each result of each moved call
        self._gathers: dict[tuple[fx.Node, Any], fx.Node] = {}
        self._places: dict[Any, fx.Node] = {}

    def run(self) -> None:
        moves, graph = self.upstream.moves, self.upstream.uses[0].node.graph
        for use in (use for use in self.upstream.uses if use.source in moves):
            self.use, node, known = use, use.node, set(graph.nodes)
            with autograd.autocasting(()), torch.set_grad_enabled(notes(node).tracking):
                self._at(node)
                self._enter()
                self.use.select(self)
                for call in [call for call in moves if call < node and call not in self._rows]:
                    self._at(call)
                    self._rows[call] = self._call(call, moves[call])
                self._at(node)
                self._leave()
                rows = self._rows[self.use.source][0]
                self.use.finish(self, self.flat(rows, self.use.demand, self.use.dims))
            for new in (each for each in graph.nodes if each not in known):
                found = notes(new)
                found.tracking, found.autocast = notes(node).tracking, found.autocast or ()
        for call in reversed(moves):
            self._erase(call)

    def _at(self, origin: fx.Node) -> None:
        self.build = self.builder(origin, self.use.node, measures=False)

    def _enter(self) -> None:
        """The ATen ops have their casts already, and autocast must not add others."""
        state, graph = notes(self.use.node).autocast or (), self.use.node.graph
        with graph.inserting_before(self.use.node):
            self._modes = [
                graph.call_function(autograd.enter_autocast, (d, None, False, None))
                for d, _ in state
            ]

    def _leave(self) -> None:
        with self.use.node.graph.inserting_before(self.use.node):
            for mode in reversed(self._modes):
                mode.graph.call_function(autograd.exit_autocast, (mode,))

    @contextlib.contextmanager
    def as_at_the_use(self) -> Iterator[None]:
        state = notes(self.use.node).autocast or ()
        with autograd.autocasting(state):
            yield
        notes(self.use.node.prev).autocast = state

    def _erase(self, call: fx.Node) -> None:
        """What still takes the sizes of a call's result gets a tensor that is never filled."""
        for user in [user for user in call.users if user.target is operator.getitem]:
            call.graph.erase_node(user)  # a result that nothing uses
        if call.users:
            build, fake = self.builder(call, measures=False), fake_of(call)
            settings = {"dtype": fake.dtype, "device": fake.device}
            empty = build.call(aten.empty.memory_format, list(fake.shape), **settings)
            call.replace_all_uses_with(build.laid_out(empty, fake.stride()))
        call.graph.erase_node(call)

    # The selection.

    def site(self, op: Any, args: Any, fake: Any, bindings: Any = None) -> fx.Node:
        """A site with a given result. It defines the count that the use did, or else `bindings`."""
        node = self.build.insert(op, args, {}, fake)
        if bindings := bindings or self.use.node.meta.get("unbacked_bindings"):
            node.meta["unbacked_bindings"] = bindings
        notes(node).site, notes(node).equal = True, notes(self.use.node).equal
        name_site(node, self.use.name or "index")
        return node

    def select(self, mask: fx.Node, count: Size = None) -> None:
        """Selects by a mask. A use that had a `count` still has to define it."""
        defined = bound_symbols(self.use.node)[:1] if count is not None else []
        if self.columns and not defined:
            return
        if count is None:  # torch would give a mask that it knows the count of another site
            mask, count = self.build.call(aten.alias.default, mask), new_size(mask)
            defined = [expression(count)]
        shape, fake = [count, value(mask).dim()], value(mask)
        found = fake_call(Tensor.new_empty, fake, shape[::-1], dtype=torch.int64).t()
        node = self.site(aten.nonzero.default, (mask,), found, defined and bind_size(defined[0], 0))
        if not self.columns:
            self.columns, self.count = self.build.columns(node), count

    def select_by(self, ids: Sequence[fx.Node], sizes: Sequence[Size], wraps: bool) -> None:
        for index, size in zip(ids, sizes, strict=True) if not self.columns else ():
            call, flat = self.build.call, self.build.flat(index)
            flat = call(aten.add.Tensor, flat, self._zero_if_inside(flat, size, wraps))
            self.columns.append(call(aten.remainder.Scalar, flat, size) if wraps else flat)
            self.count = value(flat).shape[0]

    def _zero_if_inside(self, index: fx.Node, size: Size, wraps: bool, ignored: Any = None) -> Any:
        """Eager raises for an index that is out of range, in whichever row."""
        call = self.build.call
        least = self.build.arithmetic(operator.mul, size, -1) if wraps else 0
        wide = call(aten._to_copy.default, index, dtype=torch.int64)
        ends = call(aten.lt.Scalar, wide, least), call(aten.ge.Scalar, wide, size)
        outside = call(aten.logical_or.default, *ends)
        if ignored is not None:
            outside = call(aten.logical_and.default, outside, call(aten.ne.Scalar, wide, ignored))
        faults = self.build.reshape(call(aten.sum.default, outside), [1])
        checked = self.build.check(faults, 0, 0, 0, _OUTSIDE, in_kernel=True)
        return call(aten.select.int, checked, 0, 0)

    def _index(self, place: Place) -> fx.Node:
        if place not in self._places:
            call, size, total = self.build.call, self.build.expression, None
            for digit in place:
                assert digit.base is not None
                part = self._base(digit.base)
                if digit.stride != 1:
                    part = call(
                        aten.div.Scalar_mode, part, size(digit.stride), rounding_mode="trunc"
                    )
                if digit.stride * digit.size != digit.base.size:
                    part = call(aten.fmod.Scalar, part, size(digit.size))
                if total:
                    part = call(
                        aten.add.Tensor, call(aten.mul.Scalar, total, size(digit.size)), part
                    )
                total = part
            self._places[place] = total  # type: ignore[assignment]
        return self._places[place]

    def _base(self, base: Column | Shifted) -> fx.Node:
        if isinstance(base, Column):
            return self.columns[base.number]
        call, size = self.build.call, self.build.expression
        steps = call(aten.mul.Scalar, self._index(base.place), size(base.step))
        return call(aten.add.Scalar, steps, size(base.start))

    # Between whole tensors and their selected rows.

    def _shape(self, shape: Sequence[Size], demand: Demand) -> list[Size]:
        """The shape in the selected layout."""
        found, last = list(shape), demand.dims[-1]
        for dim in demand.dims:
            sizes = [self.build.expression(d.size) for d in demand.places[dim] if not d.base]
            found[dim] = value(self.build.product([*sizes, *[self.count] * (dim == last)]))
        return found

    def moved(self, node: fx.Node, source: int, target: int) -> fx.Node:
        order = [dim for dim in range(value(node).dim()) if dim != source]
        return self.build.permute(node, [*order[:target], source, *order[target:]])

    def gathered(self, source: fx.Node, demand: Demand) -> fx.Node:
        """A whole tensor's rows, in the selected layout."""
        if any(map(is_mixed, demand.places)):
            shape, sizes = value(source).shape, list[Size]()
            for place, size in zip(demand.places, shape, strict=True):
                sizes += [value(self.build.expression(d.size)) for d in place] or [size]
            apart = ((d,) if d and d.base else () for p in demand.places for d in p or [None])
            rows = self.gathered(self.build.reshape(source, sizes), Demand(tuple(apart)))
            return self.build.reshape(rows, self._shape(shape, demand))
        if (key := (source, demand.places)) not in self._gathers:
            dims, fake = demand.dims, value(source)
            others = [dim for dim in range(fake.dim()) if dim not in dims]
            before = sum(dim < dims[-1] for dim in others)
            source = self.build.permute(source, [*others[:before], *dims, *others[before:]])
            rows = self.take(source, before, [demand.places[dim] for dim in dims])
            for dim in dims[:-1]:
                rows = self.build.call(aten.unsqueeze.default, rows, dim)
            self._gathers[key] = rows
        return self._gathers[key]

    def take(self, source: fx.Node, dim: int, places: list[Place]) -> fx.Node:
        """Indexes dimensions from `dim`. The mask's own columns will become a compress."""
        merged, shape = joined([digit for place in places for digit in place]), value(source).shape
        if len(merged) == 1 < len(places) and is_contiguous(value(source)):
            size = self.build.expression(merged[0].size)
            source = self.build.reshape(source, [*shape[:dim], size, *shape[dim + len(places) :]])
            places = [merged]
        return self.build.call(
            aten.index.Tensor, source, [*[None] * dim, *map(self._index, places)]
        )

    def flat(self, rows: fx.Node, demand: Demand, dims: list[int]) -> fx.Node:
        """Rows in the selected layout, along a first dimension that stands for all of `dims`."""
        last = demand.dims[-1]
        for dim in reversed([dim for dim in dims if dim != last]):
            rows, last = self.build.call(aten.squeeze.dim, rows, dim), last - (dim < last)
        return self.moved(rows, last, 0)

    def scattered(self, rows: fx.Node, shape: Sequence[Size], dims: list[int]) -> fx.Node:
        """Undoes `flat(gathered(...))`, with zeros in the other rows."""
        order = [*dims, *(dim for dim in range(len(shape)) if dim not in dims)]
        whole = self.put(rows, [shape[dim] for dim in order])
        return self.build.permute(whole, [order.index(dim) for dim in range(len(shape))])

    def put(self, rows: fx.Node, shape: Sequence[Size]) -> fx.Node:
        zeros = self.build.full(shape, 0, value(rows).dtype, rows)
        return self.build.call(aten.index_put.default, zeros, self.columns, rows)

    def like(self, new: fx.Node, old: fx.Node) -> fx.Node:
        """`new` in memory of its own, laid out as `old` was traced, for which it then stands."""
        fake = fake_of(old)
        new = self.build.call(aten.clone.default, self.build.laid_out(new, fake.stride()))
        new.meta["val"] = fake
        return new

    def replace(self, new: fx.Node) -> None:
        self.build.replace(self.like(new, self.use.node))

    # The calls.

    def _call(self, call: fx.Node, move: Move) -> dict[int, fx.Node]:
        if not move.graph:
            ((source, wanted),) = move.sources.items()
            return {0: self._rows[source][min(wanted or ())]}
        last = self.use.node.prev
        inputs = zip(move.graph.find_nodes(op="placeholder"), tracing.operands(call), strict=True)
        self._sources, self._whole, self._moved = (
            dict(inputs),
            dict[fx.Node, Any](),
            dict[fx.Node, Any](),
        )
        for node, (layout, demands) in reversed(move.layouts.items()):
            self._moved[node] = self._op(node, layout, demands)
        results: Any = move.graph.output_node().args[0]
        found = {number: self._selected(results[number], d) for number, d in move.wanted.items()}
        if notes(self.use.node).tracking and not notes(call).tracking:
            found = {n: self.build.call(aten.detach.default, rows) for n, rows in found.items()}
        while autograd.checkpointed_body(call) and (last := last.next) is not self.use.node:
            autograd.recompute(last)
        return found

    def _unmoved(self, node: fx.Node) -> Any:
        """A node of the current call's ATen graph, as it is."""
        if node not in self._whole:
            if node in self._sources:
                new = self._sources[node]
            elif node.target in (aten.sym_size.int, aten.sym_numel.default):
                new = self.build.size(value(node))
            else:
                args, kwargs = fx.map_arg((node.args, node.kwargs), self._unmoved)
                op = aten.reshape.default if table.kind_of(node) is Kind.RESHAPE else node.target
                new = self.build.call(op, *args, **kwargs)  # type: ignore[misc, arg-type]
            self._whole[node] = new
        return self._whole[node]

    def _selected(self, node: fx.Node, demand: Demand) -> fx.Node:
        if node.target is operator.getitem and node.args[0] in self._moved:
            return self.build.call(
                operator.getitem, self._moved[node.all_input_nodes[0]], node.args[1]
            )
        if rows := self._rows.get(self._sources.get(node, node)):
            return rows[0]
        return self._moved.get(node) or self.gathered(self._unmoved(node), demand)

    def _op(self, node: fx.Node, layout: Selected, demands: list[Demand | None]) -> fx.Node:
        build, old, name = self.build, table.operands_of(node), table.operation(node)
        new = [
            self._selected(t, d) if d else self._unmoved(t)
            for t, d in zip(old, demands, strict=True)
        ]
        number, wanted = next(iter(layout.wanted.items()))
        shape = self._shape(table.results_of(node)[number].shape, wanted)
        if table.kind_of(node) is Kind.RESHAPE or name == "squeeze":
            return build.reshape(new[0], shape)
        last, flow = list(layout.places)[-1], layout.flow
        for place, demand in enumerate(demands):
            if demand and (dim := list(flow.operands[place]).index(last)) != demand.dims[-1]:
                new[place] = build.call(aten.transpose.int, new[place], dim, demand.dims[-1])
        given = named_arguments(node.target, node.args, node.kwargs)
        for place, dim in flow.indices.items():
            wraps, size = isinstance(given.get("indices"), (list, tuple)), value(old[0]).shape[dim]
            ignored = fx.map_arg(given.get("ignore_index"), self._unmoved)
            zero = self._zero_if_inside(self._unmoved(old[place]), size, wraps, ignored)
            new[place] = build.call(aten.add.Tensor, new[place], zero)
        if name == "slice" and given["dim"] % len(shape) in wanted.dims:
            return new[0]
        if name == "repeat":
            factors = [1 if d in wanted.dims else n for d, n in enumerate(given["repeats"])]
            new[0] = build.call(node.target, new[0], fx.map_arg(factors, self._unmoved))
        if name in ("expand", "repeat"):
            return build.broadcast(new[0], shape)
        args, kwargs = layout.with_operands(new, self._unmoved)
        own = self._substitutes.get(name) if new and value(new[0]).is_floating_point() else None
        return build.call(own or node.target, *args, **kwargs)
