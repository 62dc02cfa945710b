"""Runs the ATen ops of a loop's body for all rounds at once, as `vmap` does, with ragged sizes."""

import functools
import math
import operator
from collections.abc import Hashable, Sequence
from dataclasses import replace
from typing import Any

import sympy
import torch
from torch import Tensor, fx

from nzpass._torch.fakes import tree_leaves
from nzpass._torch.nodes import label, may_mutate, named_arguments
from nzpass._torch.symbols import NUMBERS, as_traced, evaluated, expression, typical_size
from nzpass.graph.sizes import Size, equal_for_every_count, same_size, value
from nzpass.ops.formulas import identity
from nzpass.rows import table
from nzpass.rows.flows import Role
from nzpass.rows.interpreter import RowLayout
from nzpass.rows.numbers import on_device
from nzpass.rows.segmented import (
    batching,
    grouping,
    indexing,
    indicators,
    ordered,
    products,
    writes,
)
from nzpass.rows.segmented.values import (
    Indicator,
    KeyMask,
    Rounds,
    Scope,
    Segments,
    Target,
    is_tracked,
)
from nzpass.rows.table import Kind

aten = torch.ops.aten
# Eager holds one round's tensors at a time. Past this many elements for each round or row, those
# of all rounds might not fit, unless they are no larger than what they are computed from.
_LARGEST = 2**14
_MOVING = Kind.MOVE, Kind.RESHAPE, Kind.EXPAND, Kind.GATHER
_LINEAR = "sum", "add", "sub", "neg", "clone", "_to_copy"


class Segmented(RowLayout):
    """`fixed` has the value of each symbol that is the same in all rounds.

    Only a trial refuses for lack of memory. `most_copied` limits what a round may look up.
    """

    sorts = False  # whether it sorts the rows by their round, which not every op needs
    may_give_up = False  # whether the loop goes back to rounds if its checks keep failing
    most_copied: int | None = None
    grouped = 0  # how many keys the last grouping has, in the example that is being compiled
    ROUND = "the number of the round"
    own_rules = indexing.RULES | ordered.RULES

    def __init__(self, scope: Scope, fixed: dict[sympy.Symbol, Any], is_trial: bool) -> None:
        self.is_trial = is_trial
        self.scope, self.fixed, self.faults = scope, fixed, list[Tensor]()
        self.values: dict[fx.Node, Any] = {}
        self.numbers: dict[sympy.Basic, Rounds] = {}  # of each symbol or size that is not
        self.ragged: list[tuple[sympy.Expr, Segments]] = []
        self._recomputed: dict[tuple[fx.Node, Scope], list[Any]] = {}
        self._aligned: dict[tuple[fx.Node, fx.Node], Rounds] = {}  # operands, for one call
        self.selections: dict[Any, Any] = {}
        self.lookups: dict[fx.Node, tuple[Tensor, Rounds]] = {}  # see products.read_in_place
        self.writes = writes.Writes(self)
        self.overwritten: fx.Node | None = None  # an operand whose values are not read

    # What `on_device` asks of a builder.

    origin = property(lambda self: self.node)
    call = staticmethod(lambda op, *args, **kwargs: op(*args, **kwargs))
    cast = staticmethod(Tensor.to)

    def full(self, shape: Any, number: Any, dtype: torch.dtype, like: Any = None) -> Tensor:
        return torch.full(shape, number, dtype=dtype, device=self.scope.device)

    def expression(self, number: sympy.Basic) -> Any:
        if not number.free_symbols <= self.fixed.keys():
            raise self.refuse("it takes a size that only one arm of an `if` has")
        return evaluated(number, self.fixed)

    # Numbers and sizes.

    def varies(self, number: Any) -> bool:
        return (
            isinstance(number, NUMBERS) and not number.node.expr.free_symbols <= self.fixed.keys()
        )

    def size(self, size: Size) -> Size:
        """A size that is the same in all rounds, or 1 for one that is not."""
        return 1 if self.varies(size) else self.expression(expression(size))

    def number(self, number: sympy.Basic) -> Rounds:
        known = {
            n: v for n, v in self.numbers.items() if number.has(n) and self.scope.within(v.scope)
        }
        if number in known:
            return self.scope.narrowed(known[number])
        tensors = {each: self.scope.narrowed(found).data for each, found in known.items()}
        data = on_device(self, number, tensors, self.scope.numbers)
        origin = number.xreplace({n: sympy.Symbol(str(self.identity(v))) for n, v in known.items()})
        return Rounds(data.expand(self.scope.size), self.scope, origin=origin)

    def identity(self, found: Rounds) -> Hashable:
        """A value that is equal for two values only if they are, and that narrowing keeps."""
        if found.origin is None:
            found.origin = sympy.Dummy().dummy_index
        return found.origin  # type: ignore[no-any-return]

    def segments(self, size: Size) -> Segments:
        """The rows of a size that differs from round to round."""
        wanted = size if isinstance(size, sympy.Basic) else expression(size)
        for other, found in self.ragged:
            if self.scope.within(found.scope) and equal_for_every_count(other, wanted):
                return self._narrowed(found, self.scope)
        self.ragged.append((wanted, found := Segments.of(self.scope, self.number(wanted).data)))
        return found

    def _narrowed(self, segments: Segments, scope: Scope) -> Segments:
        if segments.scope is scope:
            return segments
        return scope.segments(self._narrowed(segments, scope.parent))[0]  # type: ignore[arg-type]

    def bind(self, fake: Any, found: Any) -> None:
        """Learns what the symbols in the fake value of `found` stand for."""
        if isinstance(found, (tuple, list)):
            for pair in zip(fake, found, strict=True):
                self.bind(*pair)
        elif isinstance(found, Rounds) and isinstance(fake, NUMBERS):
            for symbol in {as_traced(fake), fake.node.expr}:
                if symbol.is_Symbol and not self.is_bound(symbol):
                    self.numbers[symbol] = found
        elif isinstance(found, Rounds) and found.segments:
            size, counts = fake.shape[found.dim], Rounds(found.segments.counts, found.scope)
            if not self.varies(size):
                raise self.refuse("the program fixes the size of a group")
            self.bind(size, counts)
            known = [
                s
                for other, s in self.ragged
                if other == expression(size) and self.scope.within(s.scope)
            ]
            if not known:
                self.ragged.append((expression(size), found.segments))
            elif (
                found.scope is self.scope
                and self._narrowed(known[0], self.scope) is not found.segments
            ):
                new = self.aligned(found, self._narrowed(known[0], self.scope))
                found.data, found.segments = new.data, new.segments

    def is_bound(self, symbol: sympy.Symbol) -> bool:
        return symbol in self.fixed or (
            symbol in self.numbers and self.scope.within(self.numbers[symbol].scope)
        )

    def aligned(self, found: Rounds, segments: Segments) -> Rounds:
        """The same rows, as those of other segments. The call fails unless the counts are equal."""
        assert found.segments is not None
        if found.segments is segments:
            return found
        found.segments.require_order()
        segments.require_order()
        self.require(found.segments.counts == segments.counts)
        rows = segments.rows.clamp(max=found.data.shape[0] - 1)
        return replace(found, data=found.data[rows], segments=segments, origin=None, is_shared=True)

    def _align_operands(self, node: fx.Node) -> None:
        """Two sizes that meet in an op are equal, or else eager raises or broadcasts."""
        flow, met = table.flow_of(node), dict[Hashable, Segments]()
        for fake, axes in zip(table.results_of(node), flow.results, strict=True) if flow else ():
            for dim in (d for d in self.dims(None, fake) if axes[d] not in flow.roles):  # type: ignore[union-attr]
                met.setdefault(axes[dim], self.segments(fake.shape[dim]))
        for operand, axes in (
            zip(table.operands_of(node), flow.operands, strict=True) if flow else ()
        ):
            if axes and isinstance(found := self.get(operand), Rounds) and found.segments:
                segments = met.setdefault(axes[found.dim], found.segments)  # type: ignore[index]
                self._aligned[node, operand] = self.aligned(found, segments)

    def require(self, holds: Tensor) -> None:
        """If this is false anywhere, the call fails, and eager runs the loop."""
        self.faults.append((~holds).sum().to(self.scope.device))

    def require_small(self, elements: Size, most: int = _LARGEST) -> None:
        """Unless the loop has to be flattened, a call with larger sizes compiles again."""
        if not self.is_trial or same_size(elements, 0):
            return
        most, typical = most if self.most_copied else _LARGEST, typical_size(elements)
        if typical is None or (elements if self.most_copied else typical) > most:
            raise self.refuse("its tensors for all rounds at once might not fit in memory")

    # Values.

    def get(self, argument: Any) -> Any:
        """What stands for an argument, which is narrowed to the current scope."""
        if isinstance(argument, (list, tuple)):
            return [self.get(each) for each in argument]
        if not isinstance(argument, fx.Node):
            return argument
        if isinstance(fake := value(argument), NUMBERS) and (
            self.varies(fake) or argument not in self.values
        ):
            return (
                self.number(fake.node.expr)
                if self.varies(fake)
                else self.expression(fake.node.expr)
            )
        found = self.values.get(argument, fake if isinstance(fake, (int, float)) else None)
        if isinstance(found, Rounds):
            if not self.scope.within(found.scope):
                raise self.refuse("it takes a value that only one arm of an `if` has")
            self.writes.require_current(found)
            self.identity(found)
            if found.scope is not self.scope and is_tracked(found) and not found.is_linear:
                found = self._again(found)
            return self._aligned.get((self.node, argument)) or self.scope.narrowed(found)
        return found

    def _again(self, found: Rounds) -> Rounds:
        """Computes a value anew for the rounds of an arm.

        A gather would send the others a gradient of zero, which their NaNs would turn into NaN.
        """
        if not found.source or found.source[2] != self.writes.updates:
            raise self.refuse(
                "a tensor that needs a gradient is merged or written to before an `if`"
            )
        node, place, _ = found.source
        if (key := (node, self.scope)) not in self._recomputed:
            state = self.node, vars(self).get("flow")
            self.node = node
            self._recomputed[key] = tree_leaves(self._computed(node))
            self.node, self.flow = state  # type: ignore[assignment]
        new = self._recomputed[key][place]
        new.is_shared = True
        return new  # type: ignore[no-any-return]

    def tensor(self, argument: Any) -> Any:
        """`get`, for an op that reads the values."""
        found = self.get(argument)
        unknown = getattr(found, "is_unknown", False) and argument is not self.overwritten
        if unknown or isinstance(found, (Target, writes.Pending)):
            raise self.refuse("it reads what another round may have written")
        if isinstance(found, Indicator):
            return indicators.dense(self, found)
        return grouping.dense(self, found) if isinstance(found, KeyMask) else found

    def arguments(self) -> dict[str, Any]:
        return named_arguments(self.node.target, self.node.args, self.node.kwargs)

    def shape(self, fake: Tensor, segments: Segments | None) -> list[Size]:
        """The shape of the data that stands for a tensor."""
        return [
            segments.groups.shape[0] if segments else self.scope.size,
            *map(self.size, fake.shape),
        ]

    def wrapped(self, data: Tensor, fake: Tensor, segments: Segments | None) -> Rounds:
        dims = self.dims(None, fake)
        if len(dims) != bool(segments):
            raise self.refuse("it pairs each row of a group with the others")
        return Rounds(data.to(fake.dtype), self.scope, segments, next(iter(dims), None))

    def lifted(self, found: Any, segments: Segments | None, rank: int | None = None) -> Tensor:
        """A value with a first dimension for the rows of `segments`, or else for the rounds."""
        if not isinstance(found, Rounds):
            lead = segments.groups.shape[0] if segments else self.scope.size
            data = found.expand(lead, *found.shape)
        elif segments and not found.segments:
            self.require_small(math.prod(found.data.shape[1:]))
            data = found.data[segments.groups]
        elif found.segments is not segments:
            raise self.refuse("it pairs the rows of two selections")
        else:
            data = found.data
        return data[(slice(None), *[None] * (0 if rank is None else rank + 1 - data.dim()))]

    def domain(self) -> Segments | None:
        """The rows of the current node's results."""
        sizes = [
            fake.shape[d] for fake in table.results_of(self.node) for d in self.dims(None, fake)
        ]
        return self.segments(sizes[0]) if sizes else None

    # The interpreter.

    def rewritten(self, node: fx.Node) -> Any:
        cuts = table.operation(node) in ("slice", "select", "topk")  # its count may be a new symbol
        if cuts and any(self.varies(value(each)) for each in node.all_input_nodes):
            return self.along()
        if node.target not in self.own_rules and node.target is not operator.getitem:
            self._align_operands(node)
        try:
            return super().rewritten(node)
        finally:
            self._aligned = {key: v for key, v in self._aligned.items() if key[0] is not node}

    def _computed(self, node: fx.Node) -> Any:
        found = indicators.counted(self, node) or self.writes.read(node) or self.rewritten(node)
        inputs = [self.values.get(each) for each in node.all_input_nodes]
        is_linear = (
            table.kind_of(node) in _MOVING
            or table.operation(node) in _LINEAR
            or node.target in self.own_rules
        )
        is_linear &= all(
            each.is_linear for each in inputs if isinstance(each, Rounds) and is_tracked(each)
        )
        for place, each in enumerate(
            tree_leaves(found) if node.target is not operator.getitem else ()
        ):
            if isinstance(each, Rounds):
                each.is_linear, each.source = is_linear, (node, place, self.writes.updates)
        return found

    def run(self, node: fx.Node) -> None:
        """Computes a node of the ATen graph of a call."""
        self.node, fake = node, value(node)
        if isinstance(fake, (*NUMBERS, int, float)) and node.target not in self.own_rules:
            return  # it is found from its expression
        inputs = [self.get(source) for source in node.all_input_nodes]
        varying = (Rounds, KeyMask, Indicator, Target, writes.Pending)
        if table.is_random(node):
            self.random()
        if may_mutate(node):
            found = self.writes.write(node)
        elif node.target is not operator.getitem and not any(
            isinstance(each, varying) for each in inputs
        ):
            args, kwargs = fx.map_arg((node.args, node.kwargs), self.get)
            op = aten.reshape.default if table.kind_of(node) is Kind.RESHAPE else node.target
            found = op(*args, **kwargs)  # type: ignore[operator, misc, arg-type]
        else:
            found = self._computed(node)
            self._require_no_growth(inputs, found)
            self.writes.note_views(node, found)
        self.bind(fake, found)
        self.values[node] = found

    def _require_no_growth(self, inputs: Sequence[Any], found: Any) -> None:
        def width(each: Rounds) -> int:
            return typical_size(math.prod(each.data.shape[1:])) or _LARGEST + 1

        widest = max((width(each) for each in inputs if isinstance(each, Rounds)), default=0)
        picks = table.operation(self.node) in ("select", "expand")
        for each in (each for each in tree_leaves(found) if isinstance(each, Rounds)):
            if width(each) > 4 * widest and not picks:
                self.require_small(math.prod(each.data.shape[1:]))

    def dims(self, node: Any, result: Tensor | None = None) -> list[int]:
        fake = value(node) if result is None else result
        return [dim for dim, size in enumerate(fake.shape) if self.varies(size)]

    def extent(self, size: Size) -> None:
        """`_align_operands` has made all that meet equal."""

    def random(self) -> Any:
        raise self.refuse("it draws random numbers")

    def part(self) -> Any:
        return self.values[self.node.all_input_nodes[0]][self.node.args[1]]

    def reshape(self) -> Rounds:
        source, fake = self.node.all_input_nodes[0], value(self.node)
        if isinstance(mask := self.get(source), KeyMask) and not self.dims(None, fake):
            return grouping.reshaped(mask, list(map(self.size, fake.shape)))  # type: ignore[return-value]
        found, segments = self.tensor(source), self.domain()
        before = [math.prod(t.shape[:d]) for t in (value(source), fake) for d in self.dims(None, t)]
        if found.segments is not segments or (before and not same_size(*before)):
            raise self.refuse("it reshapes the rows of a group")
        return self.wrapped(found.data.reshape(self.shape(fake, segments)), fake, segments)

    def expand(self) -> Rounds:
        fake, segments = value(self.node), self.domain()
        data = self.lifted(self.tensor(self.node.args[0]), segments, fake.dim())
        return self.wrapped(data.expand(self.shape(fake, segments)), fake, segments)

    def fill(self) -> Rounds:
        given, fake, segments = self.arguments(), value(self.node), self.domain()
        number = self.get(given.get("fill_value", given.get("s", int("ones" in label(self.node)))))
        shape = self.shape(fake, segments)
        if isinstance(number, Rounds):
            data = self.lifted(number, segments, fake.dim()).to(fake.device).expand(shape)
        else:
            data = torch.full(shape, number, dtype=fake.dtype, device=fake.device)
        return self.wrapped(data, fake, segments)

    def pointwise(self) -> Any:
        node, fakes = self.node, table.results_of(self.node)
        mask = grouping.key_mask(self, node) or indicators.combined(self, node)
        return mask or batching.elementwise(self, node.target, fakes)

    def batched(self) -> Any:
        return batching.batched(self)

    def reduce(self, dims: list[int]) -> Rounds:
        node, name, fake = self.node, table.operation(self.node), value(self.node)
        if name not in ("sum", "amax", "amin", "_largest"):
            return (
                ordered.ALONG[name](self, node) if name in ordered.ALONG else super().reduce(dims)
            )  # type: ignore[no-any-return]
        found, monoid = self.tensor(node.args[0]), table.TABLE[node.target].monoid
        data = found.data.to(fake.dtype)
        if others := [1 + dim for dim in dims if dim != found.dim]:
            data = getattr(torch, monoid)(data, others, keepdim=True)
        if name in ("amax", "amin"):
            self.require(found.segments.counts > 0)
        data = found.segments.reduced(data, monoid, identity(monoid, fake.dtype))
        return self.wrapped(data.reshape(self.shape(fake, None)), fake, None)

    def contract(self) -> Rounds:
        return products.product(self, self.node)

    def index(self, roles: set[Role]) -> Any:
        return indexing.gather(self, self.node)

    def along(self) -> Any:
        name = table.operation(self.node)
        return ordered.ALONG[name](self, self.node) if name in ordered.ALONG else super().along()

    def check(self) -> None:
        """Has the call fail if anything that was required is false."""
        self.writes.check()
        if self.faults:
            total = functools.reduce(operator.add, self.faults)
            aten._assert_scalar(
                total.item() == 0, "A round of this loop fails, or two share a row."
            )
