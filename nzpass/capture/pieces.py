"""Splits Dynamo's graph into pieces that are each one node to autograd: see `results`.

Each piece is traced anew with symbols of its own, so it compiles as any graph does.
"""

import dataclasses
import functools
import operator
from collections.abc import Callable, Mapping, Sequence
from typing import Any, TypeAlias

import sympy
import torch
from torch import SymInt, Tensor, fx
from torch.fx.experimental.symbolic_shapes import statically_known_true

from nzpass._torch import autograd, dynamo, fakes, symbols
from nzpass._torch.fakes import storage_of, tree_leaves
from nzpass._torch.nodes import assert_scalar, check, function_of
from nzpass._torch.symbols import NUMBERS, as_traced, bound_symbols, symbols_of
from nzpass.capture import results
from nzpass.graph.notes import (
    fake_of,
    inner_nodes,
    is_setting,
    notes,
    set_notes,
    storages_of,
    tensors_of,
    written_by,
)

Value: TypeAlias = fx.Node | sympy.Symbol  # a node of the whole graph, or one of its counts


def _is_arithmetic(node: fx.Node) -> bool:
    numbers = fake_of(node) is not None and not tensors_of(node, *node.all_input_nodes)
    return node.op.startswith("call") and numbers and results.parent_of(node) is node


def _reads_a_float_argument(node: fx.Node) -> bool:
    """Dynamo passes a float that varies as a tensor, with which torch later computes instead."""
    fake = fake_of(node)
    return node.target == "item" and isinstance(fake, torch.SymFloat) and not symbols_of(fake)


class Piece:
    """`module` takes the values `inputs`, and gives `outputs`."""

    module: fx.GraphModule

    def __init__(self, split: "Split") -> None:
        self.split, self.graph = split, fx.Graph()
        self.inputs: list[Value] = []
        self.outputs: list[Value] = []
        self.nodes: dict[Value, Any] = {}
        self._unchecked = list(split.asserts)
        self._fakes: dict[int | None, set[int | None]] = {}  # the new storages for each old one
        for node in split.whole.graph.find_nodes(op="placeholder"):
            if isinstance(fake_of(node), SymInt):
                self.nodes[as_traced(fake_of(node))] = self._take(node)

    def take_inputs(self, own: Sequence[fx.Node]) -> None:
        """Adds the inputs before any call, so that none has a count that the piece finds."""
        pending, seen = list(own), set(own)
        while pending:
            for source in (each for each in pending.pop(0).all_input_nodes if each not in seen):
                seen.add(source)
                fake = fake_of(source)
                if source in self.split.shared:
                    pending.append(source)
                elif source.op != "get_attr" and (
                    isinstance(fake, Tensor)
                    or (isinstance(fake, NUMBERS) and not as_traced(fake).is_Symbol)
                ):
                    self.get(source)

    def get(self, old: Value) -> Any:
        """This piece's node for a value, or the value if it is a constant."""
        if old in self.nodes:
            return self.nodes[old]
        if not isinstance(old, fx.Node):
            return self._take(old)
        fake = fake_of(old)
        if isinstance(fake, (int, float)):
            return fake
        if isinstance(fake, NUMBERS):
            number = self.split.canonical(fake)
            if number.is_number or number in (sympy.true, sympy.false):
                return fake.node.pytype(number)
            if number in self.nodes or (
                number in self.split.owners and old not in self.split.shared
            ):
                return self.get(number)
        return (
            self.add(old) if old.op == "get_attr" or old in self.split.shared else self._take(old)
        )

    def _take(self, old: Value) -> fx.Node:
        """Makes it an input."""
        env = dynamo.shape_env()

        def renamed(number: Any) -> Any:
            plain = self.split.canonical(number)
            own = {s: as_traced(fake_of(self.get(s))) for s in sorted(symbols_of(plain), key=str)}
            return symbols.number_of(env, number, plain.xreplace(own)) if own else number

        if not isinstance(old, fx.Node):
            fake = symbols.fresh_symbol(env, old)
            self.split.originals[as_traced(fake)] = old
        elif isinstance(fake := fake_of(old), Tensor):
            shape, strides = (list(map(renamed, each)) for each in (fake.shape, fake.stride()))
            fake = fakes.fake_like(
                fake.detach() if self.split.is_idle(old) else fake, shape, strides
            )
        elif isinstance(fake, NUMBERS):
            fake = renamed(fake)
        last = self.nodes[self.inputs[-1]] if self.inputs else None
        with self.graph.inserting_after(last) if last else self.graph.inserting_before(None):
            new = self.nodes[old] = self.graph.placeholder(f"input_{len(self.inputs)}")
        new.meta["example_value"] = fake
        self.inputs.append(old)
        if isinstance(old, fx.Node):
            self._note_storages(old, new)
        self._assert_what_is_known()
        return new

    def _call(self, like: fx.Node, target: Any, *args: Any) -> fx.Node:
        node = self.graph.call_function(target, args)
        node.meta["stack_trace"] = like.meta.get("stack_trace")
        self._run(node)
        return node

    def _run(self, node: fx.Node) -> None:
        def value(each: fx.Node) -> Any:
            is_named = each.op == "get_attr" and not tensors_of(each)
            return getattr(self.split.whole, str(each.target)) if is_named else fake_of(each)

        args, kwargs = fx.map_arg((node.args, node.kwargs), value)
        with fakes.faking():
            if node.target is assert_scalar:
                return check(args[0])  # type: ignore[index]
            node.meta["example_value"] = result = function_of(node)(*args, **kwargs)  # type: ignore[misc, arg-type]
        if bindings := symbols.new_bindings(dynamo.shape_env(), result):
            node.meta["unbacked_bindings"] = bindings

    def add(self, old: fx.Node) -> fx.Node:
        if old in self.nodes:
            return self.nodes[old]
        if old in self._unchecked:
            self._unchecked.remove(old)
        for source in old.all_input_nodes:
            self.get(source)
        new = self.nodes[old] = self.graph.node_copy(old, self.get)
        new.meta.pop("unbacked_bindings", None)
        if old.op == "get_attr":
            if isinstance(fake := fake_of(old), Tensor):
                new.meta["example_value"] = fakes.fake_like(fake, fake.shape, fake.stride())
            return new
        self._run(new)
        self._note_storages(old, new)
        writes = {storage for each in notes(old).writes for storage in self._fakes.get(each, ())}
        set_notes(new, dataclasses.replace(notes(old), writes=writes))
        self._name_counts(old, new)
        return new

    def _note_storages(self, old: fx.Node, new: fx.Node) -> None:
        for before, after in zip(tensors_of(old), tensors_of(new), strict=False):
            self._fakes.setdefault(storage_of(before), set()).add(storage_of(after))

    def _name_counts(self, old: fx.Node, new: fx.Node) -> None:
        """Finds the count of the whole graph that each new one stands for."""
        before, after = fake_of(old), fake_of(new)
        fresh = bound_symbols(self.nodes.get(results.parent_of(old), new))
        pairs = zip(*(getattr(each, "shape", [each]) for each in (before, after)), strict=False)
        for dim, (was, size) in enumerate(pairs if fresh else ()):
            if not isinstance(size, NUMBERS) or as_traced(size) not in fresh:
                continue
            read = torch.ops.aten.sym_size.int, new, dim
            node = self._call(old, *read) if isinstance(after, Tensor) else new
            count = self.split.canonical(was)
            self.split.originals[as_traced(size)] = count
            if count.is_Symbol and symbols_of(count) and count not in self.nodes:
                self.nodes[count] = node
                self.split.owners.setdefault(count, self)
                # Once a count is known, the graph's asserts on it are constants.
                if isinstance(was, SymInt) and (fixed := symbols.expression(was)).is_Integer:
                    self._assert_equal(old, node, int(fixed), f"A count has to be {fixed}.")
            elif count in self.nodes or count.is_Integer:
                known = self.nodes.get(count) or int(count)
                self._assert_equal(old, known, node, "Two counts of one mask differ.")
        self._assert_what_is_known()

    def _assert_equal(self, old: fx.Node, a: fx.Node | int, b: fx.Node | int, why: str) -> None:
        if not statically_known_true(fake_of(same := self._call(old, operator.eq, a, b))):
            self._call(old, assert_scalar, same, why)

    def _assert_what_is_known(self) -> None:
        """The whole graph's calls could rely on each of its asserts, so a piece repeats them."""
        for node in list(self._unchecked):
            if node in self._unchecked and self.split.asserts[node] <= self.nodes.keys():
                self.add(node)

    def finish(self) -> None:
        def result(old: Value) -> fx.Node:
            idle = isinstance(old, fx.Node) and self.split.is_idle(old)
            return self._call(old, Tensor.detach, self.nodes[old]) if idle else self.nodes[old]  # type: ignore[arg-type]

        self.graph.output(tuple(map(result, self.outputs)))
        self.module = fx.GraphModule(self.split.whole, self.graph)

    def only_takes_views(self) -> bool:
        nodes = self.graph.nodes
        inputs = storages_of(*self.graph.find_nodes(op="placeholder"))
        return storages_of(*nodes) <= inputs and not any(map(written_by, nodes))

    def has_written_aliases(self) -> bool:
        """Whether it writes to memory that several of its inputs share."""
        old = [node for node in self.inputs if isinstance(node, fx.Node)]
        written = {s for node in self.nodes if isinstance(node, fx.Node) for s in written_by(node)}
        return any(sum(storage in storages_of(n) for n in old) > 1 for storage in written)


class Split:
    """A graph as pieces. With `recompute`, each piece finds its counts itself."""

    def __init__(
        self, whole: fx.GraphModule, fed: dict[fx.Node, results.Results], recompute: bool
    ) -> None:
        self.whole, self._fed, nodes = whole, fed, list(whole.graph.nodes)
        self._equal = next((notes(node).equal for node in nodes if notes(node).equal), {})
        self.owners: dict[sympy.Symbol, Piece] = {}
        self.originals: dict[Any, Any] = {}  # for each symbol of a piece
        self.asserts = {n: self._counts_in(n) for n in nodes if n.target is assert_scalar}
        settings = set(filter(is_setting, nodes))
        self.shared = set(filter(_is_arithmetic, nodes)) | (
            _repeatable(nodes) if recompute else set()
        )
        self.shared |= set(filter(_reads_a_float_argument, nodes))
        self.pieces: list[Piece] = []
        made_by: dict[Value, Piece] = {}
        for own in results.in_pieces(whole.graph, fed, self.shared | settings):
            self.pieces.append(piece := Piece(self))
            with dynamo.leaving_no_trace():
                piece.take_inputs(own)
                for node in sorted({*own, *settings}):
                    if not (recompute and node in self.asserts):
                        piece.add(node)
            made_by |= dict.fromkeys(own, piece)
        self.results: Sequence[Any] = whole.graph.output_node().args[0]  # type: ignore[assignment]
        wanted = [*(each for piece in self.pieces for each in piece.inputs), *self.results]
        for value in dict.fromkeys(wanted):
            if maker := made_by.get(value) or self.owners.get(value):
                maker.outputs.append(value)
            elif getattr(value, "op", "") == "get_attr":
                self.pieces[-1].add(value)
                self.pieces[-1].outputs.append(value)
        for piece in self.pieces:
            piece.finish()

    def is_idle(self, node: fx.Node) -> bool:
        """Whether it needs a gradient and would get none, in place of which a piece takes zeros."""
        tracked = isinstance(fake := fake_of(node), Tensor) and fake.requires_grad
        return tracked and node.op != "placeholder" and node not in self._fed

    def canonical(self, number: Any) -> sympy.Basic:
        return as_traced(number).xreplace(self._equal)

    def _counts_in(self, node: fx.Node) -> set[sympy.Symbol]:
        sources = node.all_input_nodes
        if node.target is assert_scalar or _is_arithmetic(node):
            return set().union(*map(self._counts_in, sources))
        return symbols_of(self.canonical(fake_of(node)))

    def examples(self, piece: Piece, inputs: Sequence[Any]) -> list[Any]:
        """What to compile a piece for, given what the whole graph is compiled for."""
        real = dict(zip(self.whole.graph.find_nodes(op="placeholder"), inputs, strict=True))
        written = {storage for node in self.whole.graph.nodes for storage in written_by(node)}

        def example(old: Value) -> Any:
            if old in real and (piece is self.pieces[0] or not storages_of(old) & written):  # type: ignore[arg-type]
                return real[old]
            fake = fake_of(piece.nodes[old])
            return (
                fakes.fake_like(fake, fake.shape, fake.stride())
                if isinstance(fake, Tensor)
                else fake
            )

        return list(map(example, piece.inputs))

    def joined(self, compiled: Mapping[Piece, Callable[..., Any]]) -> Callable[..., Any]:
        """Calls the pieces in turn."""
        values: list[Any] = list(self.whole.graph.find_nodes(op="placeholder"))
        steps = []
        for piece in self.pieces:
            steps.append((compiled[piece], list(map(values.index, piece.inputs))))
            values += piece.outputs
        return functools.partial(_in_turn, steps, list(map(values.index, self.results)))


def _in_turn(steps: list[Any], places: list[int], *args: Any) -> tuple[Any, ...]:
    values, tracking = list(args), torch.is_grad_enabled()
    for run, inputs in steps:
        autograd.set_grad_enabled(tracking)  # each piece ends in the mode that the graph ends in
        values += run(*[values[place] for place in inputs])
    return tuple([values[place] for place in places])


def _repeatable(nodes: list[fx.Node]) -> set[fx.Node]:
    """The nodes with a count that give the same value wherever they run."""
    written = {storage for node in nodes for storage in written_by(node)}
    return {
        node
        for node in nodes
        if node.op.startswith("call") and any(map(symbols_of, tree_leaves(fake_of(node))))
        if not any(notes(each).random or notes(each).unknown for each in inner_nodes(node))
        if not written & storages_of(node, *node.all_input_nodes)
    }
