"""Runs the graph of one round for all rounds, on fake tensors or real ones."""

import hashlib
from collections import defaultdict
from collections.abc import Sequence
from dataclasses import dataclass
from typing import Any

import sympy
import torch
from torch import Tensor, fx

from nzpass._torch import autograd
from nzpass._torch.fakes import fake_call, lazy_sizes, tree_leaves, trial
from nzpass._torch.nodes import may_mutate
from nzpass._torch.symbols import NUMBERS, as_traced, expression, symbols_of
from nzpass.graph import markers
from nzpass.graph.markers import Arms
from nzpass.graph.sizes import same_size, value
from nzpass.rows.segmented import joining
from nzpass.rows.segmented.layout import Segmented
from nzpass.rows.segmented.values import NeedsOrder, Rounds, Scope, Segments, Target, is_tracked

_PROGRAMS: dict[str, "Program"] = {}
_MOST_COPIED = 2**17  # elements in a round, whose copy takes as long as Python's share of a round


def given(place: int, memory: int | None) -> None:
    """A node for an input. If the loop writes to it, `memory` is the same for all its aliases."""


def number() -> None:
    """A node for a number, whose fake value says how it is computed."""


def run_rounds(key: str, inputs: list[Any]) -> list[Any]:
    """What stands in Dynamo's graph for a loop. AOTAutograd's cache knows the loop by `key`."""
    with autograd.autocasting(()), lazy_sizes():
        return _Run(_PROGRAMS[key], inputs, is_trial=False).results()


@dataclass
class Program:
    """Its last inputs are the values of the symbols `fixed`. `results` are fake."""

    graph: fx.Graph
    fixed: list[sympy.Symbol]
    facts: list[tuple[sympy.Basic, Arms]]
    results: list[Tensor | None]
    counts: list[sympy.Symbol]  # the sizes that those define
    device: torch.device
    is_required: bool  # whether the loop has no other way to run

    may_give_up: bool
    sorts: bool = False

    def try_on_fakes(self, inputs: list[Any], tracking: bool) -> list[Tensor]:
        """Raises NoRule if it cannot run. Gives the results that follow those of `end`."""

        def run(*_: Any) -> list[Tensor]:
            return _Run(self, inputs, is_trial=True).results()[len(self.results) :]

        with (
            autograd.autocasting(()),
            trial(),
            torch.set_grad_enabled(tracking),
            autograd.without_saving_hooks(),
        ):
            try:
                return fake_call(run, *(node.meta["val"] for node in self.graph.nodes))  # type: ignore[no-any-return]
            except NeedsOrder:
                self.sorts = True
                return fake_call(run, *(node.meta["val"] for node in self.graph.nodes))  # type: ignore[no-any-return]

    def filed(self) -> str:
        values = [node.meta["val"] for node in self.graph.nodes]
        text = repr([str(self.graph), values, *list(vars(self).values())[1:]])
        key = hashlib.sha256(text.encode()).hexdigest()[:24]
        _PROGRAMS[key] = self
        return key


class _Run:
    def __init__(self, program: Program, inputs: Sequence[Any], is_trial: bool) -> None:
        self.program, self.inputs, self.nodes = program, inputs, list(program.graph.nodes)
        fixed = dict(zip(program.fixed, inputs[len(inputs) - len(program.fixed) :], strict=True))
        self.layout = Segmented(Scope(0, program.device), fixed, is_trial)
        self.layout.sorts, self.layout.may_give_up = program.sorts, program.may_give_up
        self.layout.most_copied = None if program.is_required else _MOST_COPIED
        self._scopes: dict[Arms, Scope] = {}
        self._arms: Arms = ()
        self._left: list[Scope] = []  # the arms that have ended
        self._items = defaultdict[int, list[tuple[Scope, Any]]](list)
        self._paths = defaultdict[fx.Node, set[tuple[Any, frozenset[Scope]]]](set)
        self._takers = defaultdict[Any, set[frozenset[Scope]]](set)  # the paths to any result
        self._members: list[tuple[fx.Node, Scope, Tensor]] = []
        self._sizes: dict[sympy.Basic, Any] = {}
        self._pair_arms()

    def _pair_arms(self) -> None:
        """Finds the end of each arm, and the arms that all rounds take, since the other fails."""
        self._ends, self._certain, open = dict[fx.Node, fx.Node](), set[fx.Node](), []
        self._numbers = {
            n: k for k, n in enumerate(n for n in self.nodes if n.target is markers.enter)
        }
        firsts: list[fx.Node] = []
        for node in self.nodes:
            if node.target is markers.enter:
                open.append(node)
            elif node.target is markers.leave:
                self._ends[start := open.pop()] = node
                if start.args[0] is None:
                    self._certain.add(start)
                elif start.args[1]:
                    firsts.append(start)
                elif self._ends[first := firsts.pop()].args[0] or node.args[0]:
                    self._certain |= {first, start}

    def results(self) -> list[Any]:
        layout, skipped = self.layout, None
        steps: dict[Any, Any] = {
            **{given: self._given, number: lambda: None, markers.result: self._result},
            **{markers.begin: self._begin, markers.piece: self._piece, markers.merge: self._merge},
            **{markers.enter: self._enter, markers.leave: self._leave},
            **{markers.collect: self._collect, markers.member: self._member},
        }
        for node in self.nodes:
            layout.node = node
            if skipped and node <= skipped and node.target is not given:
                continue
            if node.target is markers.enter and self._ends[node].args[0]:
                layout.require(self._test(node.args[0]) != node.args[1])
                skipped = self._ends[node]
                continue
            if node.target in steps:
                steps[node.target](*node.args)
            else:
                layout.run(node)
            self._note_paths(node)
        found = [
            each for slot in range(len(self.program.results) // 2) for each in self._joined(slot)
        ]
        self._check()
        for write in () if layout.is_trial else layout.writes.deferred:
            write()
        return [*found, *(self._activity(*each) for each in self._members)]

    def _set(self, found: Any) -> None:
        self.layout.bind(value(self.layout.node), found)
        self.layout.values[self.layout.node] = found

    def _given(self, place: int, memory: int | None) -> None:
        tensor = self.inputs[place]
        self._set(tensor if memory is None else Target(tensor, memory, lambda: tensor))

    def _note_paths(self, node: fx.Node) -> None:
        """Notes the inputs whose gradients pass through a node, each with the arms on its way."""
        layout, sources = self.layout, node.all_input_nodes
        ways = [layout.scope] * len(sources)
        if node.target is markers.merge:
            ways, sources = self._last_arms(), list(node.args)  # type: ignore[arg-type]
        paths = {
            (place, arms | {way})
            for source, way in zip(sources, ways, strict=True)
            for place, arms in self._paths[source]
        }
        found = tree_leaves(layout.values.get(node))
        if node.target is markers.collect or may_mutate(node):
            for place, arms in paths:
                self._takers[place].add(arms)
        elif any(is_tracked(each) for each in found):
            self._paths[node] = {(node.args[0], frozenset())} if node.target is given else paths

    def _last_arms(self) -> list[Scope]:
        return [scope for scope in self._left if scope.parent is self.layout.scope][-2:]

    def _begin(self, size: Any, line: int) -> None:
        layout = self.layout
        layout.scope = self._scopes[()] = Scope(layout.get(size), self.program.device)
        self._set(Rounds(layout.scope.numbers, layout.scope, origin=layout.ROUND))

    def _result(self, results: list[Any], aliases: list[fx.Node], is_written: bool) -> None:
        layout, fake = self.layout, value(self.layout.node)
        found = [layout.values.get(each) if isinstance(each, fx.Node) else each for each in results]
        if is_written:  # each round has its own
            found = [
                Rounds(layout.lifted(t, None), layout.scope) if isinstance(t, Tensor) else t
                for t in found
            ]
        for each in (*found, *map(layout.values.get, aliases)) if aliases else ():
            if isinstance(each, Rounds):
                each.is_shared = True
        if isinstance(fake, NUMBERS) and not isinstance(found[0], Rounds):
            raise layout.refuse("it reads a number from a tensor that it makes and writes to")
        self._set(found if isinstance(fake, (tuple, list)) else found[0] if found else None)

    def _piece(self, source: fx.Node, size: fx.Node, dim: int) -> None:
        layout = self.layout
        whole, counts = layout.tensor(source), layout.get(size)
        if not (isinstance(whole, Tensor) and isinstance(counts, Rounds)):
            raise layout.refuse("its pieces are not those of a fixed tensor")
        known = (s for n, s in layout.ragged if n == expression(value(size)))
        segments = next((s for s in known if same_size(s.groups.shape[0], whole.shape[dim])), None)
        segments = segments or Segments.of(
            layout.scope, counts.data.to(whole.device), whole.shape[dim]
        )
        layout.require(counts.data.sum() == whole.shape[dim])
        self._set(
            Rounds(
                whole.movedim(dim, 0).unsqueeze(1 + dim),
                layout.scope,
                segments,
                dim,
                is_shared=True,
            )
        )

    def _test(self, test: Any) -> Tensor:
        found, scope = self.layout.tensor(test), self.layout.scope
        found = (
            found
            if isinstance(found, (Tensor, Rounds))
            else self.layout.number(value(test).node.expr)
        )
        return self.layout.lifted(found, None).to(scope.device) != 0

    def _enter(self, test: Any, wanted: bool) -> None:
        layout, scope = self.layout, self.layout.scope
        if layout.node not in self._certain:
            index = (self._test(test) == wanted).nonzero()[:, 0]
            layout.scope = Scope(
                index.shape[0], scope.device, scope, index, self._kept(test, wanted)
            )
        self._arms = *self._arms, self._numbers[layout.node]
        self._scopes[self._arms] = layout.scope

    def _kept(self, test: Any, wanted: bool) -> Segments | None:
        """The rows of which an arm keeps all, since only the rounds that have none skip it."""
        if not isinstance(fake := value(test), NUMBERS) or len(symbols := symbols_of(fake)) != 1:
            return None
        (count,), taken = (
            symbols,
            fake.node.expr if isinstance(fake, torch.SymBool) else sympy.Ne(fake.node.expr, 0),
        )
        some = sympy.Symbol("count", positive=True, integer=True)
        known = any(
            size == count and self.layout.scope.within(s.scope) for size, s in self.layout.ragged
        )
        if known and taken.xreplace({count: some}) == sympy.sympify(wanted):
            return self.layout.segments(count)
        return None

    def _leave(self, fails: bool) -> None:
        self._left.append(self.layout.scope)
        self._arms = self._arms[:-1]
        self.layout.scope = self._scopes[self._arms]
        if self.layout.scope is self._left[-1]:
            self._left.pop()

    def _in(self, scope: Scope, node: fx.Node) -> tuple[Scope, Any]:
        layout, outer = self.layout, self.layout.scope
        layout.scope = scope
        if isinstance(own := layout.values.get(node), Rounds):
            own.is_shared = True
        found, layout.scope = layout.tensor(node), outer
        return scope, found

    def _merge(self, *values: fx.Node) -> None:
        layout, fake = self.layout, value(self.layout.node)
        arms, dim = self._last_arms(), next(iter(layout.dims(None, fake)), None)
        data, counts = joining.joined(layout, list(map(self._in, arms, values)), dim)
        data = data if counts is not None else data[layout.scope.numbers]
        segments = (
            None
            if counts is None
            else Segments.of(layout.scope, counts[layout.scope.numbers], data.shape[0])
        )
        self._set(Rounds(data, layout.scope, segments, dim, is_shared=True, is_linear=False))

    def _collect(self, slot: int, item: fx.Node, *_: bool) -> None:
        self._items[slot].append((self.layout.scope, item))

    def _member(self, index: Any, stacks: list[fx.Node]) -> None:
        scope, places = self.layout.scope, self.layout.number(expression(value(index))).data
        self._members += [(stack, scope, places) for stack in stacks]

    def _activity(self, stack: fx.Node, scope: Scope, places: Tensor) -> Tensor:
        """For each module, how often a round passes its weight on to a result."""
        count, every = value(stack).shape[0], self._scopes[()]
        found = places.new_zeros(count)
        for arms in self._takers[stack.args[0]]:
            alive = torch.ones_like(places)
            for arm in (
                arm for arm in self._scopes.values() if arm in arms and not scope.within(arm)
            ):
                taken = places.new_zeros(every.size).index_fill(0, arm.rounds, 1)
                alive = alive * taken[scope.rounds]
            found = found.index_add(0, places % count, alive)
        return found

    def _joined(self, slot: int) -> list[Tensor | None]:
        fake, sizes = self.program.results[2 * slot : 2 * slot + 2]
        if fake is None:
            return [None, None]
        dim = None if sizes is None else sizes.dim() - 1
        data, counts = joining.joined(
            self.layout, [self._in(*each) for each in self._items[slot]], dim
        )
        if sizes is None or counts is None or dim is None:
            return [self._sized(data, fake.shape[0]).to(fake.device).contiguous(), None]
        data = self._sized(data, fake.shape[dim]).squeeze(1 + dim).movedim(0, dim)
        return [
            data.contiguous(),
            self._sized(counts, sizes.shape[0]).view(-1, *[1] * dim).to(sizes.device),
        ]

    def _sized(self, data: Tensor, size: Any) -> Tensor:
        """A copy with a length that torch can take for the traced one. A count is read anew."""
        if (wanted := as_traced(size)) not in self.program.counts:
            length = self.layout.size(size)
        elif (length := self._sizes.get(wanted)) is None:
            length = self._sizes[wanted] = torch.full((), data.shape[0], dtype=torch.int64).item()
            torch._check(length >= 0)
        return data.index_select(0, torch.arange(length, device=data.device))

    def _check(self) -> None:
        layout = self.layout
        for fact, arms in self.program.facts:
            if arms in self._scopes:
                layout.scope = self._scopes[arms]
                if all(map(layout.is_bound, fact.free_symbols)):
                    layout.require(layout.number(fact).data)
        layout.scope = self._scopes[()]
        # In eager, a tensor that no round passes on gets None as its gradient.
        for paths in (
            ()
            if torch.compiler.is_exporting()
            else dict.fromkeys(map(frozenset, self._takers.values()))
        ):
            sizes = ([layout.full([], arm.size, torch.int64) for arm in arms] for arms in paths)
            layout.require(sum(torch.stack(each).min() for each in sizes) > 0)  # type: ignore[arg-type]
        layout.check()
