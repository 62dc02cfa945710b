"""Keeps arithmetic on Python's numbers in the graph only where C computes the same.

Inductor has 64-bit integers, and sympy, which simplifies its expressions, has real numbers with no
NaN and no rounding. A condition that cannot be proved is *speculated*: the graph checks it, and
where it fails the frame is replayed in eager.
"""

import math
import operator
from typing import Any, NoReturn, Protocol

import sympy
import torch
from torch import SymBool, SymFloat, SymInt, Tensor, fx
from torch.fx.experimental.symbolic_shapes import statically_known_true

from nzpass._torch import VERSION, dynamo
from nzpass._torch.nodes import check
from nzpass._torch.symbols import NUMBERS, hinted, is_size, magnitude, symbols_of, typical_size
from nzpass.graph.notes import fake_of, tensors_of
from nzpass.report import hints

_FITS = 2**62
_LARGEST_SIZE = 2**48  # more than any machine can address
_USUAL_INTEGER = 2**30  # an integer that is read from a tensor is seldom larger

_COMPARISONS = {"lt", "le", "gt", "ge", "eq", "ne"}
_TO_INTEGERS = {"sym_int", "floor", "ceil", "trunc", "round"}
_EXTREMES = {"sym_max", "sym_min"}
_EXACT = {"neg", "pos", "abs", "sym_float", *_EXTREMES}
_ROUNDING = {"add", "sub", "mul", "truediv", "sym_sqrt", "sym_sum", "pow"}
_OF_INTEGERS = {"floordiv", "mod", "lshift", "rshift"}
_OF_BOOLS = {"and_", "or_", "sym_not", "sym_ite"}


class Tracing(Protocol):
    @property
    def may_break(self) -> bool: ...
    def leave_to_python(self, reason: str, hint: str) -> NoReturn: ...
    def speculate(self, condition: Any) -> None: ...


def rounded(number: Any, digits: int) -> Any:
    """Python's round of an integer. Torch's ignores the digits."""
    unit = 10 ** max(-digits, 0)
    return (number + unit // 2 - 1 + number // unit % 2) // unit * unit if unit > 1 else number + 0


def floor_divided(number: Any, divisor: int) -> Any:
    """`//` by a negative divisor. Torch merges two divisions as if the second's were positive."""
    return -number // -divisor


def integer_of(*numbers: Any) -> Any:
    return next(number for number in numbers if not _is_float(number)) + 0


SUBSTITUTES = rounded, floor_divided, integer_of


def _is_float(number: object) -> bool:
    return isinstance(number, (float, SymFloat))


def _name(node: fx.Node) -> str:
    name = getattr(node.target, "__name__", str(node.target)).strip("_")
    plain = name[1:] if getattr(operator, name, None) is node.target and name[0] == "i" else name
    return {"and": "and_", "or": "or_", "sqrt": "sym_sqrt"}.get(plain, plain)


def is_arithmetic(call: dynamo.Call) -> bool:
    module = getattr(call.node.target, "__module__", None) or ""
    numeric = (
        call.node.op == "call_method"
        or module in ("_operator", "math", "builtins")
        or _name(call.node).startswith("sym_")
    )
    numbers = all(isinstance(each, (int, float, *NUMBERS)) for each in call.args)
    return numeric and numbers and any(isinstance(each, NUMBERS) for each in call.args)


class Numbers:
    """`typed` has the places of the calls of `max` and `min` whose result's type matters."""

    def __init__(self, tracing: Tracing, typed: frozenset[str]) -> None:
        self.tracing, self.typed = tracing, typed
        self.read = set[sympy.Symbol]()  # the numbers that `item` has given, other than counts
        self._roundings = dict[fx.Node, int]()  # how many a float has behind it
        self._mixed: list[fx.Node] = []  # an int or a float, which torch traces as a float

    def trace(self, call: dynamo.Call) -> Any:
        name, args = _name(call.node), call.args
        if name == "round" and len(args) > 1 and isinstance(args[0], SymInt):
            if type(args[1]) is not int:
                self._refuse("round to a number of digits that varies")
            return self._fitting(call, call.run_as(rounded))
        if any(map(symbols_of, args)):
            self._require_known(call, name)
        if name == "floordiv" and type(args[1]) is int and args[1] < 0 and not _is_float(args[0]):
            return self._fitting(call, call.run_as(floor_divided))
        if name in _EXTREMES and _is_float(args[0]) != _is_float(args[1]):
            if call.stack_trace in self.typed:
                return self._typed_extreme(call, name)
            self._mixed.append(call.node)
        return self._fitting(call, call.run())

    def _refuse(self, what: str) -> NoReturn:
        self.tracing.leave_to_python(
            f"compiled code would not compute {what} as Python does", hints.TENSOR_NUMBER
        )

    def _require_known(self, call: dynamo.Call, name: str) -> None:
        args, sources = call.args, call.node.all_input_nodes
        floats = any(map(_is_float, args))
        known = (
            name in _COMPARISONS | _TO_INTEGERS | _EXACT | _ROUNDING
            or (name in _OF_INTEGERS and not floats)
            or (name in _OF_BOOLS and isinstance(args[0], (bool, SymBool)))
        )
        by_constant = name not in ("pow", "lshift", "rshift") or not isinstance(args[1], NUMBERS)
        finite = all(math.isfinite(each) for each in args if isinstance(each, float))
        if not (known and by_constant and finite) or (name == "round" and len(args) > 1):
            self._refuse(f"{name.removeprefix('sym_')} of these numbers")

        roundings = max(self._roundings.get(node, 0) for node in sources)
        if roundings > 1 and name in _COMPARISONS | _TO_INTEGERS:
            self._refuse("an integer or a comparison from a float that is rounded several times")
        if name in _EXACT or (name in _ROUNDING and (floats or name in ("truediv", "sym_sqrt"))):
            self._roundings[call.node] = roundings + (name not in _EXACT)

        reals = [s for each in args for s in symbols_of(each) if not s.is_integer]
        plain = name in _COMPARISONS and not roundings and len(reals) == len(set(reals))
        if reals and (plain or name in ("and_", "or_", "sym_float")):
            return
        # Before torch 2.13 no condition on a float is checked, but these steps pass a NaN on.
        passes_on = name in ("add", "sub", "mul", "truediv", "neg") and len(reals) == len(
            set(reals)
        )
        if reals and (self.tracing.may_break or (VERSION < (2, 13) and not passes_on)):
            self._refuse("with a float from a tensor, which may be NaN or infinite,")
        for symbol in reals:
            number = dynamo.shape_env().create_symfloatnode(symbol, hint=None)
            self.tracing.speculate(number < float(_FITS))
            self.tracing.speculate(number > -float(_FITS))

        # Where one of these fails, Python raises.
        if name in ("truediv", "floordiv", "mod") and symbols_of(args[1]):
            check(args[1] != 0)
        if name == "floordiv" and symbols_of(args[1]) and not statically_known_true(args[1] >= 0):
            self.tracing.speculate(args[1] > 0)
        if name == "sym_sqrt":
            check(args[0] >= 0)
        if name == "pow" and args[1] < 0:
            check(args[0] != 0)

    def _typed_extreme(self, call: dynamo.Call, name: str) -> Any:
        first, second = call.args
        second_wins = second > first if name == "sym_max" else second < first
        integer_wins = second_wins if _is_float(first) else torch.sym_not(second_wins)
        if not symbols_of(integer_wins):
            return call.run_as(integer_of) if integer_wins else call.run()
        if statically_known_true(torch.sym_not(integer_wins)):
            return call.run()
        if self.tracing.may_break and not statically_known_true(integer_wins):
            self._refuse(f"{name[4:]} of an int and a float, whose type depends on the data,")
        self.tracing.speculate(integer_wins)
        return call.run_as(integer_of)

    def _fitting(self, call: dynamo.Call, result: Any) -> Any:
        """Returns `result`, if no integer of the call can leave 64 bits."""
        env = dynamo.shape_env()
        for number in (each for each in (*call.args, result) if isinstance(each, SymInt)):
            expression = number.node.expr
            if expression.is_Symbol and symbols_of(number):
                continue
            if magnitude(env, expression, self._proved_limit) <= _FITS:
                continue
            likely = magnitude(env, expression, self._likely_limit) <= _FITS
            if not likely and (self.tracing.may_break or not symbols_of(number)):
                self._refuse("an integer that may not fit in 64 bits")
            self.tracing.speculate(number <= _FITS)
            self.tracing.speculate(number >= -_FITS)
        return result

    def _proved_limit(self, symbol: sympy.Symbol) -> int | None:
        counts = (
            symbol not in self.read if symbols_of(symbol) else is_size(dynamo.shape_env(), symbol)
        )
        return _LARGEST_SIZE if counts else None

    def _likely_limit(self, symbol: sympy.Symbol) -> int:
        if symbol in self.read or not symbol.is_integer:
            return _USUAL_INTEGER
        if not symbols_of(symbol):
            return abs(hinted(dynamo.shape_env(), symbol) or 0)
        tensors = (fake for fake in dynamo.inputs() if isinstance(fake, Tensor))
        return max((typical_size(t.numel()) or 0 for t in tensors if not t.is_nested), default=0)

    def with_visible_types(self) -> frozenset[str]:
        """The places of the calls of `max` and `min` that must not be traced as floats."""
        return frozenset(n.meta.get("stack_trace") or "" for n in self._mixed if _shows_type(n))


def _shows_type(node: fx.Node) -> bool:
    """Whether it matters to a later node that this number is a float and not an int."""

    def to(user: fx.Node) -> bool:
        if user.op == "output":
            return True
        if _name(user) in {"truediv", "sym_float", "sym_sqrt"} | _COMPARISONS | _TO_INTEGERS:
            return False
        if isinstance(fake_of(user), NUMBERS):
            return _shows_type(user)
        operands = tensors_of(*user.all_input_nodes)
        return not operands or not all(t.is_floating_point() or t.is_complex() for t in operands)

    return any(map(to, node.users))
