"""How a kernel addresses a tensor: as few strided dimensions as its layout allows."""

from __future__ import annotations

from collections.abc import Sequence
from dataclasses import dataclass

import sympy
import torch


@dataclass(frozen=True)
class Dims:
    """Sizes and strides, outermost first. There is always at least one dimension."""

    sizes: tuple[sympy.Expr, ...]
    strides: tuple[sympy.Expr, ...]

    @staticmethod
    def merged(sizes: Sequence[sympy.Expr], strides: Sequence[sympy.Expr]) -> Dims:
        """Drops dimensions of size one, and joins neighbours that one stride can walk."""
        kept: list[tuple[sympy.Expr, sympy.Expr]] = []
        for size, stride in zip(sizes, strides, strict=True):
            if size == 1:
                continue
            if kept and _same_if_nonempty(kept[-1][1], size * stride):
                size *= kept.pop()[0]
            kept.append((size, stride))
        return Dims(*zip(*kept or [(sympy.S.One, sympy.S.Zero)], strict=True))

    @property
    def rank(self) -> int:
        return len(self.sizes)

    @property
    def numel(self) -> sympy.Expr:
        return sympy.Mul(*self.sizes)

    @property
    def last_offset(self) -> sympy.Expr:
        return sympy.Add(
            *((n - 1) * step for n, step in zip(self.sizes, self.strides, strict=True))
        )

    @property
    def uniform(self) -> bool:
        """Whether every position is the same element."""
        return self.strides == (0,)

    def scaled(self, factor: int) -> Dims:
        return Dims(self.sizes, tuple(stride * factor for stride in self.strides))


def _same_if_nonempty(a: sympy.Expr, b: sympy.Expr) -> bool:
    # Contiguous strides are products of max(1, size), which is the size unless nothing is read.
    def plain(stride: sympy.Expr) -> sympy.Expr:
        return stride.replace(
            lambda e: type(e).__name__ == "Max" and len(e.args) == 2 and e.args[0] == 1,
            lambda e: e.args[1],
        )

    return sympy.expand(plain(a) - plain(b)) == 0


@dataclass(frozen=True)
class Operand:
    dtype: torch.dtype
    dims: Dims


@dataclass(frozen=True)
class Rows:
    """A tensor as compress and expand see it: dimensions before, under and after the mask."""

    dtype: torch.dtype
    outer: Dims
    masked: Dims
    inner: Dims
