"""Takes the calls of one round out of Dynamo's graph, as a graph of ATen ops and markers."""

from collections.abc import Iterator
from typing import Any

import sympy
import torch
from torch import Tensor, fx

from nzpass._torch import dynamo, failures
from nzpass._torch.fakes import number_in, tree_leaves
from nzpass._torch.nodes import is_assertion, spelling
from nzpass._torch.symbols import NUMBERS, bound_symbols, free_symbols
from nzpass.graph import markers
from nzpass.graph.builder import Builder
from nzpass.graph.notes import fake_of, is_setting, notes, storages_of, tensors_of, written_by
from nzpass.graph.sizes import find_size
from nzpass.passes import tracing
from nzpass.passes.context import Context
from nzpass.passes.flattening import program
from nzpass.rows.interpreter import NoRule
from nzpass.rows.segmented import decompositions
from nzpass.sites import dtensor_dispatch


def _up_to(begin: fx.Node) -> Iterator[fx.Node]:
    node = begin
    while node.target is not markers.end:
        yield node
        node = node.next


class Region:
    """`nodes` are the calls that differ from round to round. The others stay, and run once."""

    def __init__(self, begin: fx.Node, context: Context) -> None:
        self.begin, self._between = begin, list(_up_to(begin))
        self.end, self._context = self._between[-1].next, context
        earlier = storages_of(*(n for n in begin.graph.nodes if n < begin or n.op == "get_attr"))
        self._writes = {storage for node in self._between for storage in written_by(node)}
        self._own, self.written = storages_of(*self._between) - earlier, self._writes & earlier
        self.nodes, self.symbols = list[fx.Node](), set[sympy.Symbol]()
        self.inputs, self.stacks = list[fx.Node](), list[fx.Node]()
        self._find_nodes()
        self._require_plain_results()

    def _find_nodes(self) -> None:
        varying, standing = set[fx.Node](), list[fx.Node]()
        for node in (node for node in self._between if node.op.startswith("call")):
            sources, is_marker = node.all_input_nodes, node.target in markers.ALL
            if not is_marker:
                _require_no_effect(node)
            if node.target is markers.member:
                standing = list(node.args[1])  # type: ignore[arg-type]
            touches = not self._writes.isdisjoint(storages_of(node, *sources))
            if (
                is_marker
                or touches
                or any(source in varying or source in standing for source in sources)
            ):
                varying.add(node)
                self.nodes.append(node)
                self.symbols.update(bound_symbols(node))
        for node in self.nodes:
            if user := next(
                (u for u in node.users if u not in varying and u is not self.end), None
            ):
                raise NoRule(user, "a value of one round is used after the loop")
        later = (n for n in self.begin.graph.nodes if n not in varying)
        if any(free_symbols(fake_of(node)) & self.symbols for node in later):
            raise NoRule(self.begin, "it requires that a group has the size of another tensor")

    def _require_plain_results(self) -> None:
        """The loop's results are copies, and its sums are added at the end."""
        read = storages_of(*(source for node in self._between for source in node.all_input_nodes))
        sums = [storages_of(node) for node in self.end.args[1]]  # type: ignore[union-attr, arg-type]
        if any(each & read or sums.count(each) > 1 for each in sums):
            raise NoRule(self.begin, "a round reads a sum that the loop adds to")
        graph, kept, seen = self.begin.graph, set[int | None](), set[int | None]()
        later = [node for node in graph.nodes if node > self.end]
        visible = storages_of(
            *graph.find_nodes(op="placeholder"), *(s for n in later for s in n.all_input_nodes)
        )
        written = self.written.union(*map(written_by, later))
        for node in (node for node in self.nodes if node.target is markers.collect):
            _, item, is_kept, escapes = node.args
            own = _memory_of(item)
            if escapes and fake_of(item).requires_grad and notes(self.begin).tracking:
                raise NoRule(node, "each of the values that it keeps may get a backward of its own")
            if own & written:
                raise NoRule(node, "it keeps a view of a tensor that is written to")
            if own & (visible | seen if is_kept else kept):
                raise NoRule(node, "what it keeps shares its memory with another tensor")
            kept, seen = kept | own if is_kept else kept, seen | own

    def program(self) -> program.Program:
        self._graph, self._new = fx.Graph(), dict[fx.Node, fx.Node]()
        self._standing: dict[fx.Node, fx.Node] = {}
        for node in self.nodes:
            if node.target in markers.ALL:
                self._marker(node)
            elif not (is_assertion(node) or _is_measure(node)):
                self._call(node)
        facts = [
            fact
            for fact in markers.body_of(self.begin).facts
            if fact[0].free_symbols & self.symbols
        ]
        results = list(fake_of(self.end))
        values = [n.meta["val"] for n in self._graph.nodes] + [fact for fact, _ in facts] + results
        fixed = {
            s: n
            for s in sorted(free_symbols(values) - self.symbols, key=str)
            if (n := self._symbol(s))
        }
        self.inputs += fixed.values()
        devices = {t.device for t in tensors_of(*self.nodes) if t.dim()} | {torch.device("cpu")}
        device = max(devices, key=lambda each: each.type != "cpu")
        return program.Program(
            self._graph,
            list(fixed),
            facts,
            results,
            bound_symbols(self.end),
            device,
            self._context.must_flatten,
            self._context.may_give_up,
        )

    def _symbol(self, symbol: sympy.Symbol) -> fx.Node | None:
        """A node for a symbol that is the same in all rounds, or else None."""
        earlier = (n for n in self.end.graph.nodes if n < self.end and n not in self.nodes)
        for node in earlier:
            if isinstance(fake := fake_of(node), NUMBERS) and fake.node.expr == symbol:
                return node
        found = find_size(symbol, self.end, lambda node: node not in self.nodes)
        return found and Builder(self.end).call(torch.ops.aten.sym_size.int, *found)

    def _add(self, origin: fx.Node, target: Any, args: Any, fake: Any) -> fx.Node:
        node = self._graph.call_function(target, args)
        node.meta = {"val": fake, "stack_trace": origin.meta.get("stack_trace")}
        return node

    def _value(self, old: fx.Node) -> fx.Node:
        old, fake = self._standing.get(old, old), fake_of(old)
        if old not in self._new:
            if not isinstance(fake, Tensor):  # it is found from its expression
                if not isinstance(fake, (*NUMBERS, int, float)):
                    raise NoRule(old, f"nzpass cannot look into {dynamo.name_of(old)}")
                return self._add(old, program.number, (), fake)
            storage = next(iter(storages_of(old) & self._writes), None)
            memory = None if storage is None else self._number(storage)
            self._new[old] = self._add(old, program.given, (len(self.inputs), memory), fake)
            self.inputs.append(old)
        return self._new[old]

    def _number(self, storage: int | None) -> int:
        """The place of the first input that lies in a storage."""
        return next(
            (n for n, node in enumerate(self.inputs) if storage in storages_of(node)),
            len(self.inputs),
        )

    def _marker(self, node: fx.Node) -> None:
        args: Any = node.args
        if node.target is markers.member:
            index, firsts, own = args
            if (
                storages_of(*firsts) & self._writes
                or len(set(firsts)) < len(firsts)
                or (firsts and self._standing)
            ):
                raise NoRule(
                    node,
                    "its modules write to their weights, tie them, or have such lists themselves",
                )
            self._standing = dict(zip(firsts, own, strict=True))
            if not firsts:
                return
            self.stacks += (stacks := [each.args[0] for each in own])
            args = index, stacks
        self._new[node] = self._add(node, node.target, fx.map_arg(args, self._value), fake_of(node))

    def _call(self, node: fx.Node) -> None:
        sources, name = node.all_input_nodes, dynamo.name_of(node)
        if (
            sources
            and isinstance(fake_of(sources[0]), (tuple, list))
            and spelling(node) == "getitem"
        ):
            self._new[node] = self._add(
                node, node.target, (self._new[sources[0]], node.args[1]), fake_of(node)
            )
            return
        module = getattr(node.target, "__module__", None) or ""
        own = spelling(node) == "item" or module.startswith(
            ("nzpass.sites", "nzpass.graph", "nzpass.capture.calls.consumers")
        )
        if not (own or dtensor_dispatch.is_op(node)) or any(
            map(dynamo.own_dispatch, tensors_of(node, *sources))
        ):
            raise NoRule(node, f"nzpass cannot look into {name}")
        tracing.spell_shapes(node)
        try:
            graph = tracing.traced(node, decompositions.TABLE)
        except failures.NEEDS_A_SIZE:
            raise NoRule(node, f"{name} has to know the size of a group") from None
        operands = [self._value(each) for each in tracing.operands(node)]
        new = dict(zip(graph.find_nodes(op="placeholder"), operands, strict=True))
        for each in (each for each in graph.nodes if each.op in ("call_function", "get_attr")):
            if each.op == "get_attr":
                constant = getattr(graph.owning_module, str(each.target))
                if constant.dim():
                    raise NoRule(node, f"{name} makes a constant")
                new[each] = self._add(
                    node, torch.ops.aten.full.default, ([], number_in(constant)), each.meta["val"]
                )
                new[each].kwargs = {"dtype": constant.dtype, "device": constant.device}
                continue
            new[each] = self._graph.node_copy(each, new.__getitem__)
            new[each].meta = {
                "val": each.meta.get("val"),
                "stack_trace": node.meta.get("stack_trace"),
            }
        results = fx.map_arg(graph.output_node().args[0], new.__getitem__)
        is_written = bool(storages_of(node) & self._writes & self._own)
        aliases = [
            self._value(s)
            for s in sources
            if storages_of(s) & storages_of(node) and fake_of(s) is not fake_of(node)
        ]
        self._new[node] = self._add(
            node, markers.result, (results, aliases, is_written), fake_of(node)
        )


def _is_measure(node: fx.Node) -> bool:
    """Whether it gives sizes, or numbers that follow from those of earlier nodes."""
    leaves = tree_leaves(fake_of(node))
    reads = spelling(node) == "item" or dynamo.name_of(node) == "read_index"
    return not reads and all(
        isinstance(each, (*NUMBERS, int, float, torch.Size)) for each in leaves
    )


def _require_no_effect(node: fx.Node) -> None:
    name, found = dynamo.name_of(node), notes(node)
    if found.random:
        raise NoRule(node, f"{name} draws random numbers")
    if (
        found.unknown
        or found.reshapes
        or name in ("detach_", "requires_grad_", "register_hook", "retain_grad")
    ):
        raise NoRule(node, f"{name} has an effect")
    if is_setting(node) and not is_assertion(node):
        raise NoRule(node if node.stack_trace else node.next, "it switches autocast or gradients")


def _memory_of(node: Any) -> set[int | None]:
    """The storages that a value may lie in. That of a merge is one of its operands in eager."""
    inner = [
        s
        for s in node.all_input_nodes
        if node.target is markers.merge or storages_of(s) & storages_of(node)
    ]
    return storages_of(node).union(*map(_memory_of, inner))
