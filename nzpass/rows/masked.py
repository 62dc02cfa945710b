"""The masked layout: each selected row is in its own place among all the rows."""

import math
import operator
from typing import Any

import sympy
import torch
from torch import fx

from nzpass import ops
from nzpass._torch.nodes import in_backward
from nzpass._torch.symbols import expression
from nzpass.graph.expressions import Expression
from nzpass.graph.indices import INDEX
from nzpass.graph.regions import CountRegion
from nzpass.graph.sizes import Size, value
from nzpass.graph.values import strip_reshapes
from nzpass.ops.predicate import FUNCTIONS, HALF_DTYPES
from nzpass.rows.padded import conditions
from nzpass.rows.padded.indexing import IN_RANGE, from_start, may_be_empty
from nzpass.rows.padded.layout import Padded
from nzpass.rows.padded.reductions import Exit
from nzpass.rows.table import TABLE, operation

aten = torch.ops.aten


class Masked(Padded):
    """`direct` says to use the mask itself, and otherwise it is unpacked from the selection."""

    def __init__(
        self, region: CountRegion, selection: fx.Node, direct: bool, shielded: bool
    ) -> None:
        self.selection, self.mask, self.direct = selection, selection.all_input_nodes[0], direct
        super().__init__(region, selection, value(self.mask).numel(), shielded)
        self.predicate = Expression.predicate(strip_reshapes(self.mask)[-1], lambda _: True)
        self.sources: dict[fx.Node, tuple[fx.Node, int]] = {}  # of each entry, and its mask's rank
        # A size may be a multiple of the count. This is how many neighbours share a row.
        self.inner: dict[sympy.Expr, sympy.Expr] = {region.symbol: sympy.S.One}
        self._flat_masks: dict[bool, fx.Node] = {}
        self.own_rules = {
            ops.COMPRESS: Masked._compress,
            ops.EXPAND: Masked._expand,
            ops.COORDINATES: Masked._coordinates,
            torch.ops.prims.iota.default: Masked._iota,
        }

    def needs_no_scan(self, formulas: bool) -> bool:
        """Whether the mask will do. With `formulas`, a count and a backward prefer a selection."""
        prefers = self.counted or any(map(in_backward, self.region.tensors))
        return self.selection.target is ops.SCAN and not (formulas and prefers)

    def is_exact(self) -> bool:
        """Whether Inductor would compute the mask as eager does: it does not round in between."""
        steps, operands = self.predicate.steps, self.predicate.operands
        # A sum would be fused with a product that Inductor computes for its operand.
        given = all(strip_reshapes(operand)[-1].op == "placeholder" for operand in operands)
        inexact = ("mul", "div", *FUNCTIONS, *([] if given else ["add", "sub"]))
        rounds = any(step.dtype.is_floating_point and step.op in inexact for step in steps)
        return not (rounds or any(s.dtype in HALF_DTYPES or s.op == "isin" for s in steps))

    def bound(self, size: sympy.Expr) -> sympy.Expr:
        if (size / self.region.symbol).has(self.region.symbol):
            raise self.refuse("a size is not a multiple of the count")
        return size.xreplace({self.region.symbol: expression(self.length)})

    def total(self) -> fx.Node:
        if self.direct:
            return self.build.call(aten.sum.default, self.flat_mask())
        return self.build.call(aten.select.int, self.selection, 0, -1)

    def flat_mask(self) -> fx.Node:
        build, backward = self.build, in_backward(self.node)
        if backward not in self._flat_masks:
            if self.direct:
                mask = build.flat(build.cast(self.mask, torch.bool))
            elif backward:
                mask = build.saved_mask(self.selection, [self.length])
            else:
                mask = build.call(ops.UNPACK, self.selection, [self.length])
            self._flat_masks[backward] = mask
        return self._flat_masks[backward]

    def valid(self, old: Any, dims: list[int] | None = None) -> fx.Node:
        build, shape, result = self.build, value(old).shape, None
        for d in self.dims(old) if dims is None else dims:
            size, mask = expression(shape[d]), self.flat_mask()
            if size not in self.inner:
                raise self.refuse("it is not known which row each place belongs to")
            if size != self.region.symbol:
                outer = build.expression(size / self.region.symbol / self.inner[size])
                mask = build.call(aten.unsqueeze.default, mask, 1)
                spread = [outer, self.length, build.expression(self.inner[size])]
                mask = build.flat(build.call(aten.expand.default, mask, spread))
            for _ in shape[d + 1 :]:
                mask = build.call(aten.unsqueeze.default, mask, -1)
            result = build.call(aten.logical_and.default, result, mask) if result else mask
        assert result is not None
        return result

    def require_any(self) -> None:
        conditions.require_any(self)

    def reshape(self) -> fx.Node:
        """Each element stays with its row if as many elements follow a row before and after."""
        node, source, symbol = self.node, self.node.all_input_nodes[0], self.region.symbol
        before, after = ([expression(size) for size in value(n).shape] for n in (source, node))
        if len(self.dims(source)) != len(self.dims(node)) or 0 in after:
            raise self.refuse("it reshapes one count into another")
        for old, new in zip(self.dims(source), self.dims(node), strict=True):
            following = self.inner.get(before[old], symbol) * math.prod(before[old + 1 :])
            inner = following / math.prod(after[new + 1 :])
            whole = inner.is_integer and (after[new] / symbol / inner).is_integer
            if not whole or inner.has(symbol) or self.inner.setdefault(after[new], inner) != inner:
                raise self.refuse("its reshape mixes the selected rows")
        return self.build.reshape(self.get(source), self.get(list(value(node).shape)))

    def place(self, index: fx.Node, size: Size) -> fx.Node:
        build, counted = self.build, self.region.has(size)
        if IN_RANGE in index.meta or (self.dims(index) and not counted and may_be_empty(size)):
            raise self.refuse("it indexes another selection, which may be empty")
        if not counted:
            return self.cleaned(index)
        if value(index).dtype not in (torch.int64, torch.int32):
            raise self.refuse("its index has a type that eager takes only for an empty one")
        if expression(size) != self.region.symbol:
            raise self.refuse("it indexes a reshape of the selected rows")
        # The positions of the selected rows, and then one that is out of range.
        length = build.size(self.length)
        room = build.arithmetic(operator.add, length, 1)
        positions = build.call(ops.COORDINATES_STATIC, self.selection, [length], room, length)
        wanted = from_start(build, self.cleaned(index), self.number(self.region.symbol), length)
        return self.padded(build.call(INDEX, build.columns(positions)[0], [wanted]), 0, index)

    def placed_extreme(self, values: fx.Node, dims: list[int], keepdim: bool) -> Any:
        build, node = self.build, self.node
        if [expression(value(node.args[0]).shape[d]) for d in dims] != [self.region.symbol]:
            return self.along()
        op = aten.max.dim if TABLE[node.target].monoid == "amax" else aten.min.dim
        both = build.call(op, values, dims[0], keepdim)
        extreme, place = (build.call(operator.getitem, both, i) for i in (0, 1))
        # Padding wins only where every selected value is the identity; then the first is wanted.
        rank = build.call(aten.clamp_min.default, build.call(INDEX, self._ranks(), [place]), 0)
        return rank if operation(node).startswith("arg") else (extreme, rank)

    def _ranks(self) -> fx.Node:
        """A row's number among the selected ones is how many come before it."""
        self.other_exits += 1
        bits = self.build.cast(self.flat_mask(), torch.int64)
        return self.build.call(aten.sub.Tensor, self.build.call(aten.cumsum.default, bits, 0), 1)

    def _iota(self, node: fx.Node) -> fx.Node:
        given, length = self.build.arguments(), expression(value(node).shape[0])
        if (length, given["start"], given["step"]) != (self.region.symbol, 0, 1):
            raise self.refuse("it counts in steps of the selection")
        return self.build.cast(self._ranks(), value(node).dtype)

    def _arguments(self) -> list[Any]:
        """The arguments of the current primitive, after its selection."""
        selection, *others = self.build.arguments().values()
        if selection is not self.selection:
            raise self.refuse("it meets the selection of another mask")
        return others

    def _compress(self, node: fx.Node) -> fx.Node:
        source, dim, ndim, _ = self._arguments()
        source = self.get(source)
        for entry, known in self.sources.items():
            if known == (source, ndim) and value(entry).dim() == value(node).dim() and dim == 0:
                return self.entered(entry, node)
        shape = self.get(list(value(node).shape))
        entry = self.build.reshape(source, shape) if ndim > 1 else source
        entry = self.build.call(aten.alias.default, entry)
        self.sources[entry] = source, ndim if dim == 0 else -1
        return self.entered(entry, node)

    def _expand(self, node: fx.Node) -> fx.Node:
        build, (values, base, dim, ndim) = self.build, self._arguments()
        values, base = self.get(values), self.get(base)
        shape = value(base).shape
        covered = [*shape[dim : dim + ndim], *[1] * len(shape[dim + ndim :])]
        mask = build.reshape(self.flat_mask(), covered)
        result = build.call(aten.where.self, mask, build.reshape(values, shape), base)
        result = build.laid_out(result, value(node).stride())
        if dim == 0 and not self.dims(node):
            self.exits.append(Exit(values, result, base=base, ndim=ndim))
        else:
            self.other_exits += 1
        return result

    def _coordinates(self, node: fx.Node) -> fx.Node:
        build, (shape, _), columns = self.build, self._arguments(), []
        if not shape:
            raise self.refuse("its mask has no dimensions")
        position = build.numbers(self.length, self.selection)
        for size in reversed(shape[1:]):
            columns.append(build.call(aten.remainder.Scalar, position, size))
            position = build.call(aten.div.Tensor_mode, position, size, rounding_mode="trunc")
        columns = [build.call(aten.unsqueeze.default, c, 1) for c in (position, *reversed(columns))]
        return build.call(aten.cat.default, columns, 1)
