"""Learns what a call does for any count, by running it on fake tensors of definite sizes."""

import dataclasses
import functools
import itertools
from collections.abc import Iterable, Iterator, Mapping
from dataclasses import dataclass
from typing import Any

import sympy
import torch
from torch import Tensor, fx

from nzpass._torch import autograd, dynamo, fakes
from nzpass._torch.effects import Effects
from nzpass._torch.fakes import storage_of, tree_leaves, tree_map_only
from nzpass._torch.symbols import hinted, symbols_of
from nzpass.capture.calls import opaque
from nzpass.graph.sizes import memory_order
from nzpass.ops.eager import UNKNOWN, Recipe, Result, Slot, results_of

Values = dict[sympy.Symbol, sympy.Number]

_SMALL = (5, 0, 1, 2, 3, -1)  # a number that is read from a tensor may be negative
_LARGE = (24, 1031, 100_003, 10_000_019, 2**31 - 1)
_SYMBOLIC = (Tensor, torch.SymInt, torch.SymFloat)


@dataclass
class Outcome:
    """What a call gave for definite sizes."""

    recipe: Recipe
    sizes: list[int]
    measures: list[int]
    views: list[int]  # the places of the tensors that a result is a view of


class Probe:
    """A call, with its sizes as they are before it asserts anything of them.

    `equal` has, under each count that is known to equal an earlier one, that one.
    """

    def __init__(self, call: dynamo.Call, equal: Mapping[Any, Any]) -> None:
        self._equal = dict(equal)
        self.tensors: list[Any] = []  # and floats
        self.integers: list[Any] = []
        self.nodes: dict[str, list[fx.Node]] = {"tensor": [], "integer": []}
        self._written: set[int] = set()  # for any count
        self._slots: dict[fx.Node, Any] = {}
        arguments = fx.map_arg((call.node.args, call.node.kwargs), self._slot)
        self._recipe = Recipe(call.node.target, arguments, autocast=autograd.autocast_state())
        self._shapes = [list(map(self._expression, getattr(t, "shape", [t]))) for t in self.tensors]
        self._numbers = list(map(self._expression, self.integers))
        self._conditions, env = dynamo.conditions(), dynamo.shape_env()
        sizes = [*tree_leaves(self._shapes), *self._numbers]
        symbols = sorted({symbol for size in sizes for symbol in size.free_symbols}, key=str)
        self._counts = {s: env.var_to_range[s] for s in symbols if symbols_of(s)}
        self._hints = {s: _hint(env, s) for s in symbols if not symbols_of(s)}
        constants = [*sizes, *(n for n in tree_leaves(arguments) if type(n) is int)]
        self._constants = {abs(int(n)) for n in constants if getattr(n, "is_Integer", True)}

    def _expression(self, number: Any) -> sympy.Expr:
        plain = number.node.expr if hasattr(number, "node") else sympy.sympify(number)
        return plain.xreplace(self._equal)

    def _slot(self, node: fx.Node) -> Any:
        fake = node.meta.get("example_value")
        if node not in self._slots and isinstance(fake, _SYMBOLIC):
            kind = "integer" if isinstance(fake, torch.SymInt) else "tensor"
            self._slots[node] = Slot(
                "float" if isinstance(fake, torch.SymFloat) else kind, len(self.nodes[kind])
            )
            self.nodes[kind].append(node)
            (self.integers if kind == "integer" else self.tensors).append(fake)
        return self._slots.get(node, fake)

    def _examples(self) -> Iterator[Values]:
        """Counts that the program allows: all alike, and then each by itself."""
        near = sorted({n + step for n in self._constants if n < 2**31 for step in (0, 1)})
        bounds = [b for r in self._counts.values() for b in (r.lower, r.upper) if abs(b) < 2**31]
        numbers = list(map(sympy.Integer, dict.fromkeys([*_SMALL, *near, *bounds, *_LARGE])))
        alike = [dict.fromkeys(self._counts, number) for number in numbers]
        apart = [
            {**alike[0], **{s: r.upper for s, r in self._counts.items() if r.upper < 5}, one: n}
            for one in (self._counts if len(self._counts) > 1 else ())
            for n in numbers
        ]
        for counts in (*alike, *apart):
            inside = all(r.lower <= counts[s] <= r.upper for s, r in self._counts.items())
            if inside and not _breaks(self._conditions, counts):
                yield {**counts, **self._hints}

    def accepts_other_than(self, conditions: set[sympy.Basic]) -> bool:
        """Whether eager takes sizes that these conditions would refuse."""
        conditions = {condition.xreplace(self._equal) for condition in conditions} - {sympy.true}
        if not conditions:
            return False
        refused = (values for values in self._examples() if _breaks(conditions, values))
        return any(map(self._outcome, refused))

    def is_fixed_needlessly(self) -> bool:
        """Whether torch has made a constant of an integer argument, of which eager takes others."""
        pairs = zip(self.integers, self._numbers, strict=True)
        fixed = {s for now, was in pairs if now.node.expr.is_number for s in was.free_symbols}
        fixed &= self._hints.keys()
        examples = itertools.islice(self._examples(), 1 if fixed else 0)
        return any(self._outcome({**v, **{s: v[s] * 2 for s in fixed}}) for v in examples)

    def _outcome(self, values: Values) -> Outcome | None:
        """What the call gives for these sizes, or None where eager refuses them."""
        with fakes.scratch():
            try:
                tensors = list(map(functools.partial(_fake, values), self.tensors, self._shapes))
                integers = [int(number.xreplace(values)) for number in self._numbers]
                shapes = _layouts(tensors)
                with Effects() as effects:
                    returned = self._recipe.call(tensors, integers)
            except (
                RuntimeError,
                LookupError,
                ValueError,
                TypeError,
                ArithmeticError,
                AssertionError,
            ):
                return None
        if not all(t is None or isinstance(t, Tensor) for t in tree_leaves(returned)):
            return None
        if shapes != _layouts(tensors):
            return None  # it changes an argument's shape, which a copy would not
        places = {storage_of(t): place for place, t in enumerate(tensors) if storage_of(t)}
        self._written |= {places[s] for s in map(storage_of, effects.written) if s in places}
        written = sorted(self._written)
        results = results_of(returned, [tensors[place] for place in written])
        if any(result.layout != torch.strided for result in results):
            return None
        numbers = {id(result): number for number, result in enumerate(results)}
        recipe = dataclasses.replace(
            self._recipe,
            structure=tree_map_only(Tensor, lambda t: numbers[id(t)], returned),
            results=tuple(map(_described, results)),
            written=tuple(written),
            random=effects.random,
        )
        sizes = [n if isinstance(n, int) else UNKNOWN for t in results for n in t.shape]
        views = [places[s] for s in map(storage_of, results[len(written) :]) if s in places]
        return Outcome(recipe, sizes, opaque.measures(tensors, integers), views)

    def learn(self) -> Outcome | None:
        """The outcome for every count, with a rule for each size. None if the kind of result
        depends on the count, or eager takes no count at all."""
        found: list[tuple[Values, Outcome]] = []
        for values in self._examples():
            if outcome := self._outcome(values):
                if found and outcome.recipe.written != found[0][1].recipe.written:
                    return self.learn()
                if found and _kind(outcome) != _kind(found[0][1]):
                    return None
                found.append((values, outcome))
        if not found:
            return None
        values, typical = max(found, key=lambda pair: min(2, *pair[1].measures, 2))
        outcomes = [outcome for _, outcome in found]
        for symbol in (symbol for symbol in self._hints if symbol.is_integer):
            others = [self._outcome({**values, symbol: values[symbol] * n}) for n in (2, 7, 1009)]
            if all(other and _kind(other) == _kind(typical) for other in others):
                outcomes += filter(None, others)
            else:
                dynamo.shape_env().evaluate_expr(symbol)  # another size compiles again
        sizes = [_rule(outcomes, place) for place in range(len(typical.sizes))]
        return dataclasses.replace(typical, sizes=sizes)


def _hint(env: Any, symbol: sympy.Symbol) -> sympy.Number:
    return (
        sympy.Integer(hinted(env, symbol)) if symbol.is_integer else env.backed_var_to_val[symbol]
    )


def _breaks(conditions: Iterable[sympy.Basic], values: Values) -> bool:
    def fails(condition: sympy.Basic) -> bool:
        try:
            return condition.xreplace(values) in (sympy.false, False)
        except ZeroDivisionError:
            return True

    return any(fails(c) for c in conditions if c.free_symbols <= values.keys())


def _fake(values: Values, like: Any, shape: list[sympy.Expr]) -> Any:
    if not isinstance(like, Tensor):
        return float(shape[0].xreplace(values))
    sizes = [int(size.xreplace(values)) for size in shape]
    order = memory_order(like.stride())
    fake = torch.empty_permuted(sizes, order, dtype=like.dtype, device=like.device)
    return fake.requires_grad_().clone() if like.requires_grad else fake


def _layouts(tensors: list[Any]) -> list[Any]:
    return [(t.shape, t.stride()) for t in tensors if isinstance(t, Tensor)]


def _described(result: Tensor) -> Result:
    order = tuple(memory_order(result.stride()))
    return Result(result.dtype, result.device, order, result.requires_grad)


def _kind(outcome: Outcome) -> Any:
    results = [(result.dtype, len(result.order)) for result in outcome.recipe.results]
    return outcome.recipe.structure, results


def _rule(outcomes: list[Outcome], place: int) -> Any:
    """A constant, or a measure with a factor and an offset, that fits every outcome."""
    sizes = [outcome.sizes[place] for outcome in outcomes]
    if UNKNOWN in sizes:
        return UNKNOWN
    lines = []
    for number, measures in enumerate(zip(*(o.measures for o in outcomes), strict=True)):
        points = sorted(set(zip(measures, sizes, strict=True)))
        (x0, y0), (x1, y1) = points[max(len(points) - 2, 0)], points[-1]
        factor = (y1 - y0) // (x1 - x0) if x1 != x0 else 1
        offset = y1 - factor * x1
        if all(y == max(factor * x + offset, 0) for x, y in points):
            exact = (factor, offset) == (1, 0) and len(points) > 1
            if exact or (factor > 0 and len(points) > 2):
                lines.append((not exact, offset != 0, (number, factor, offset)))
    return sizes[0] if len(set(sizes)) == 1 else min(lines)[-1] if lines else UNKNOWN
