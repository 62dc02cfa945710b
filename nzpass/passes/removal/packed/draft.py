"""A region, written again with its rows in order at the front of a tensor of the largest size.

A size that depends on the count becomes its upper bound, and the true size is a number on the
device. The sizes of other counts are ordinary sizes here, until their own turn comes.
"""

import functools
import operator
from typing import Any

import sympy
import torch
from torch import fx

from nzpass._torch.fakes import fake_call
from nzpass._torch.symbols import expression, is_data_dependent
from nzpass.graph.regions import Region
from nzpass.graph.sizes import Size, equal_for_every_count, same_size, value
from nzpass.ops.move import packed_shape
from nzpass.passes.removal.draft import Draft

aten = torch.ops.aten


class Packed(Draft):
    """`count` reads a tensor that holds from 0 to `length`."""

    def __init__(self, region: Region, count: fx.Node, length: Size) -> None:
        super().__init__(region, count.all_input_nodes[0], length, shielded=False)
        self._bounds: dict[sympy.Expr, sympy.Expr] = {}

    def _extreme(self, size: sympy.Expr, largest: bool) -> sympy.Expr:
        """A bound on a size, or on a part of one, for every count."""
        if not size.has(self.region.symbol):
            return size
        if size.is_Symbol:
            return expression(self.length) if largest else sympy.S.Zero
        kind, (factor, rest) = type(size).__name__, size.as_coeff_Mul()
        if factor != 1:
            return factor * self._extreme(rest, largest == bool(factor > 0))
        rising = kind in ("Add", "Min", "Max") or (
            kind in ("FloorDiv", "CleanDiv", "Pow")
            and size.args[1].is_positive
            and size.args[1].is_number
        )
        if rising or (
            kind == "Mul" and all(part.is_Symbol or part.is_nonnegative for part in size.args)
        ):
            return size.func(*(self._extreme(part, largest) for part in size.args))
        raise self.refuse(f"nzpass knows no bound on the size {size}")

    def bound(self, size: sympy.Expr) -> sympy.Expr:
        """Sizes such as those of `s[1:]` and `s[:-1]` have two forms, and need one bound."""
        if size not in self._bounds:
            same = (b for s, b in self._bounds.items() if equal_for_every_count(s, size))
            self._bounds[size] = next(same, None) or self._extreme(size, True)
        if self._bounds[size] == 0:
            raise self.refuse("its selection is always empty")
        return self._bounds[size]

    def total(self) -> fx.Node:
        return self.counter

    def size(self, size: Any) -> fx.Node:
        """The true value of an old size or integer argument, as a 0-d tensor."""
        return self.number(expression(value(size)))

    def places(self, size: Any) -> fx.Node:
        """0, 1, ... up to the bound of an old size."""
        return self.build.numbers(self.get(size), self.counter)

    def inside(self, index: fx.Node, size: Any) -> fx.Node:
        """Where `index` lies within an old size."""
        call = self.build.call
        above, below = call(aten.ge.Scalar, index, 0), call(aten.lt.Tensor, index, self.size(size))
        return call(aten.logical_and.default, above, below)

    def along(self, vector: fx.Node, dim: int, rank: int) -> fx.Node:
        """`vector`, to broadcast along one dimension."""
        for _ in range(rank - 1 - dim):
            vector = self.build.call(aten.unsqueeze.default, vector, -1)
        return vector

    def valid(self, old: Any, dims: list[int] | None = None) -> fx.Node:
        call, shape = self.build.call, value(old).shape
        masks = (
            self.along(
                call(aten.lt.Tensor, self.places(shape[d]), self.size(shape[d])), d, len(shape)
            )
            for d in (self.dims(old) if dims is None else dims)
        )
        return functools.reduce(functools.partial(call, aten.logical_and.default), masks)

    def gathered(self, source: fx.Node, mask: fx.Node, indices: list[Any], fill: Any) -> fx.Node:
        """A new tensor at `indices` where `mask` holds, and `fill` elsewhere."""
        build, fake = self.build, value(source)
        sizes = [size for size, index in zip(fake.shape, indices, strict=False) if index]
        if any(
            map(is_data_dependent, sizes)
        ):  # it may be empty, which its own count's rule sees to
            shape = fake_call(aten._unsafe_index.Tensor, fake, list(map(value, indices))).shape
            return build.call(
                aten._unsafe_masked_index.default,
                source,
                build.broadcast(mask, shape),
                indices,
                fill,
            )

        # Inductor's C++ takes minutes to generate a masked gather from another.
        def clamped(index: fx.Node, size: Size) -> fx.Node:
            low = build.call(aten.clamp_min.default, index, 0)
            return build.call(
                aten.minimum.default,
                low,
                build.full([], build.arithmetic(operator.sub, size, 1), torch.int64, low),
            )

        safe = [
            i and build.stored(clamped(i, size))
            for i, size in zip(indices, fake.shape, strict=False)
        ]
        rows = build.call(aten._unsafe_index.Tensor, source, safe)
        return build.call(aten.where.self, mask, rows, build.full([], fill, fake.dtype, source))

    def taken(
        self, old: fx.Node, dim: int, index: fx.Node, fill: Any = 0, new: Any = None
    ) -> fx.Node:
        """An old tensor at a vector of places, with `fill` for those that it does not have.

        `new` is a tensor of its new shape to read in its place.
        """
        source, fake = new or self.get(old), value(old)
        if same_size(fake.shape[dim], 0):
            shape = packed_shape(value(source).shape, dim, 1, value(index).shape[0])
            return self.build.full(shape, fill, fake.dtype, source)
        mask = self.along(self.inside(index, fake.shape[dim]), dim, fake.dim())
        return self.gathered(source, mask, [*[None] * dim, index], fill)

    def is_prefix(self, shape: Any) -> bool:
        """Whether all the padding of an old shape comes last, in row-major order."""
        sizes = [size for size in map(value, shape) if not same_size(size, 1)]
        return not any(map(self.region.has, sizes[1:]))
