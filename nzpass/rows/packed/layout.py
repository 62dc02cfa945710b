"""The packed layout: the selected rows are in order at the front of a tensor of the largest size.

    x[mask].cumsum(0)[-1]  ->  compress_static(scan(mask), x, len(mask)).cumsum(0)[count - 1]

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
from nzpass._torch.nodes import in_backward
from nzpass._torch.symbols import expression, is_data_dependent
from nzpass.graph.regions import CountRegion
from nzpass.graph.sizes import Size, equal_for_every_count, same_size, value
from nzpass.ops.move import packed_shape
from nzpass.rows.packed import moves, orders, primitives
from nzpass.rows.padded.indexing import IN_RANGE, from_start, may_be_empty
from nzpass.rows.padded.layout import Padded
from nzpass.rows.table import operation

aten = torch.ops.aten
_ALONG = moves.ALONG | orders.ALONG


class Packed(Padded):
    """`count` reads a tensor that holds from 0 to `length`."""

    compares_counts, own_rules = True, primitives.RULES | moves.RULES

    def __init__(self, region: CountRegion, count: fx.Node, length: Size) -> None:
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

    def batched(self) -> Any:
        at_a_count = self.takes_count() and operation(self.node) in _ALONG
        return self.along() if at_a_count else super().batched()

    def along(self) -> Any:
        node, name = self.node, operation(self.node)
        if name in ("select", "slice") and primitives.is_selection(node.args[0]):
            return self.same_call(node)
        return _ALONG[name](self, node) if name in _ALONG else super().along()

    def reshape(self) -> fx.Node:
        return moves.reshaped(self, self.node.all_input_nodes[0], value(self.node).shape)

    def place(self, index: fx.Node, size: Size) -> fx.Node:
        build, room = self.build, self.build.size(self.get(size))
        place, in_range = self.cleaned(index), IN_RANGE in index.meta
        exposed = bool(self.dims(index)) and may_be_empty(value(room))
        if not in_range and (exposed or self.region.has(size)):
            wrapped = from_start(build, place, self.size(size), -1 if exposed else room)
            place = self.padded(wrapped, 0, index)
        if exposed and not in_range:
            # Place 0 may be padding of an outer count, whose rule must not take it for an error.
            if not in_backward(self.node):
                wrong = build.call(aten.sum.default, build.call(aten.lt.Scalar, place, 0))
                build.check(build.flat(wrong), 0, 0, 0, "An index is out of range for a selection.")
            place = build.call(aten.clamp_min.default, place, 0)
        if place is not self.get(index):
            place = build.stored(place)  # inlined, each further rule would double its code
        if exposed or in_range:
            place.meta[IN_RANGE] = True
        return place

    def placed_extreme(self, values: fx.Node, dims: list[int], keepdim: bool) -> Any:
        """Among equal values the first wins, and padding comes last."""
        if len(dims) > 1 and self.dims(self.node.args[0]) != [0]:
            return self.along()
        return self.build.call(self.node.target, values, *self.node.args[1:], **self.node.kwargs)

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

    def oriented(self, vector: fx.Node, dim: int, rank: int) -> fx.Node:
        """`vector`, to broadcast along one dimension."""
        for _ in range(rank - 1 - dim):
            vector = self.build.call(aten.unsqueeze.default, vector, -1)
        return vector

    def valid(self, old: Any, dims: list[int] | None = None) -> fx.Node:
        call, shape = self.build.call, value(old).shape
        masks = (
            self.oriented(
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
        mask = self.oriented(self.inside(index, fake.shape[dim]), dim, fake.dim())
        return self.gathered(source, mask, [*[None] * dim, index], fill)

    def is_prefix(self, shape: Any) -> bool:
        """Whether all the padding of an old shape comes last, in row-major order."""
        sizes = [size for size in map(value, shape) if not same_size(size, 1)]
        return not any(map(self.region.has, sizes[1:]))
