"""The places of a dimension that a selection picks, as formulas of the selection's coordinates.

A place is a number in mixed radix, so that a reshape only regroups its digits. Two paths through
a graph then pick the same rows of a tensor exactly if they arrive with equal digits.
"""

from __future__ import annotations

import math
from collections.abc import Sequence
from dataclasses import dataclass

import sympy


@dataclass(frozen=True)
class Shifted:
    """`start + step * place`, in a dimension of `size`."""

    place: Place
    start: sympy.Expr
    step: sympy.Expr
    size: sympy.Expr


@dataclass(frozen=True)
class Column:
    """One coordinate of each selected row, which is less than `size`."""

    number: int
    size: sympy.Expr


@dataclass(frozen=True)
class Digit:
    """`base // stride % size`. With no base, it stands for every number below `size`."""

    base: Column | Shifted | None
    stride: sympy.Expr
    size: sympy.Expr


Place = tuple[Digit, ...]  # the most significant first; none for a dimension that is taken whole


def free(size: sympy.Expr) -> Digit:
    return Digit(None, sympy.S.One, size)


def is_mixed(place: Place) -> bool:
    """Whether each selected row takes several places, as in a batch that has been flattened."""
    return any(not digit.base for digit in place)


@dataclass(frozen=True)
class Demand:
    """The rows of a tensor that are needed: a place for each of its dimensions."""

    places: tuple[Place, ...]
    repeats: bool = False  # whether a broadcast picks some of them several times

    @property
    def dims(self) -> list[int]:
        return [dim for dim, place in enumerate(self.places) if place]


def whole(base: Column | Shifted) -> Place:
    return (Digit(base, sympy.S.One, base.size),) if base.size != 1 else ()


def joined(digits: Sequence[Digit]) -> Place:
    """The same number, with each pair of neighbouring digits of one base as one."""
    result: list[Digit] = []
    for digit in digits:
        last = result[-1] if result else None
        if (
            last
            and last.base == digit.base
            and (not last.base or last.stride == digit.stride * digit.size)
        ):
            digit = Digit(digit.base, digit.stride, result.pop().size * digit.size)
        result += [digit] * (digit.size != 1)
    return tuple(result)


def regrouped(
    places: Sequence[Place], shape: Sequence[sympy.Expr], other: Sequence[sympy.Expr]
) -> tuple[Place, ...] | None:
    """The places in the shape `other` of the same elements, if its sizes cut the digits evenly."""
    pairs = zip(places, shape, strict=True)
    digits = list(joined([digit for place, size in pairs for digit in place or [free(size)]]))
    found: list[Place] = []
    for size in reversed(other):
        own: list[Digit] = []
        while (left := size / math.prod(digit.size for digit in own)) != 1:
            if not digits:
                return None
            if not (left / (digit := digits.pop()).size).is_integer:
                if not (rest := digit.size / left).is_integer:
                    return None
                digits.append(
                    Digit(digit.base, digit.stride * left, rest) if digit.base else free(rest)
                )
                digit = Digit(digit.base, digit.stride, left)
            own.insert(0, digit)
        found.insert(0, tuple(own) if any(digit.base for digit in own) else ())
    return tuple(found)
