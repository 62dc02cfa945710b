"""A region, written again with room for all the rows, so that no size depends on its count.

The spare rows are padding. They may hold anything, NaN included, so every operation that combines
rows, or that could trap, first replaces them with something harmless. The new nodes stand beside
the old ones until the draft is committed or discarded.
"""

from abc import ABC, abstractmethod
from dataclasses import dataclass
from typing import Any

import sympy
import torch
from torch import fx

from nzpass import ops
from nzpass._torch.nodes import in_backward
from nzpass._torch.symbols import expression
from nzpass.graph.builder import Builder
from nzpass.graph.predicates import Expression
from nzpass.graph.regions import Region
from nzpass.graph.sizes import Size, value
from nzpass.graph.values import strip_reshapes
from nzpass.ops.predicate import FUNCTIONS, HALF_DTYPES
from nzpass.passes.removal.numbers import NoRule, on_device

aten = torch.ops.aten


@dataclass
class Exit:
    """Where values leave the region: `result` is their reduction, or their write to `base`."""

    origin: fx.Node
    values: fx.Node
    result: fx.Node
    reduction: str = ""
    base: fx.Node | None = None
    ndim: int = 1


class Draft(ABC):
    """What every layout of padded rows shares. `counter` is a tensor near the count's definition.

    `shielded` is for a graph that autograd has yet to differentiate. There, padding is also cut
    off wherever values enter, so that its gradients go nowhere.
    """

    def __init__(self, region: Region, counter: fx.Node, length: Size, shielded: bool) -> None:
        self.region, self.counter, self.length, self.shielded = region, counter, length, shielded
        self.before = set(counter.graph.nodes)
        self.new: dict[fx.Node, Any] = {}  # what stands for each old node
        self.exits: list[Exit] = []
        self.counted = False
        self.other_exits = 0  # those that the bitmap kernels cannot do
        self.build = Builder(counter)

    @abstractmethod
    def bound(self, size: sympy.Expr) -> sympy.Expr:
        """The size, with its padding, that stands for one that depends on the count."""

    @abstractmethod
    def total(self) -> fx.Node:
        """The count, as a 0-d tensor."""

    @abstractmethod
    def valid(self, old: Any, dims: list[int] | None = None) -> fx.Node:
        """Which places of an old node's new form are not padding, along `dims` or all."""

    def at(self, node: fx.Node) -> Builder:
        self.build = Builder(node)
        return self.build

    def refuse(self, reason: str) -> NoRule:
        return NoRule(self.build.origin, reason)

    def added(self) -> list[fx.Node]:
        return [node for node in self.counter.graph.nodes if node not in self.before]

    def require_independence(self, count: fx.Node) -> None:
        """Refuses a draft in which some rule has left a use of the old nodes."""
        old = {count, *self.region.tensors, *self.region.numbers}
        for node in self.added():
            if stale := old.intersection(node.all_input_nodes):
                raise NoRule(min(stale), "one of its uses needs the count on the host")

    def discard(self) -> None:
        for node in reversed(self.added()):
            node.graph.erase_node(node)

    def dims(self, node: Any) -> list[int]:
        return self.region.dims(value(node))

    def get(self, argument: Any) -> Any:
        """The new form of an old argument. A size is taken with its padding."""
        if isinstance(argument, (list, tuple)):
            return [self.get(part) for part in argument]
        if self.region.has(value(argument)):
            return self.build.expression(self.bound(expression(value(argument))))
        if (
            isinstance(argument, fx.Node)
            and isinstance(value(argument), (int, torch.SymInt))
            and argument in self.region.numbers
        ):
            return self.build.expression(expression(value(argument)))  # the count has cancelled
        return self.new.get(argument, argument) if isinstance(argument, fx.Node) else argument

    def number(self, number: Any) -> fx.Node:
        """A number computed from the count, as a 0-d tensor."""
        self.counted = True
        return on_device(self.build, number, self.region.symbol, self.total())

    def padded(
        self, new: fx.Node, filler: Any, like: Any, dims: list[int] | None = None
    ) -> fx.Node:
        """`new`, with `filler` in the padding of the old node `like`, to which it broadcasts."""
        if not self.dims(like):
            return new
        fill = self.build.full([], filler, value(new).dtype, new)
        return self.build.call(aten.where.self, self.valid(like, dims), new, fill)

    def cleaned(self, old: Any, filler: Any = 0, dims: list[int] | None = None) -> Any:
        """The new form of an old argument, with `filler` in any padding that it has."""
        return self.padded(self.get(old), filler, old, dims) if self.dims(old) else self.get(old)

    def same_call(self, node: fx.Node) -> fx.Node:
        """The node's own operation, on the new forms of its arguments."""
        kwargs = {key: self.get(argument) for key, argument in node.kwargs.items()}
        return self.build.call(node.target, *self.get(node.args), **kwargs)

    def entered(self, new: fx.Node, like: fx.Node) -> fx.Node:
        """`new`, which brings values from outside into the padding of `like`."""
        shield = self.shielded and value(new).is_floating_point()
        return self.padded(new, 0, like) if shield else new


class Spread(Draft):
    """Each selected row is in its own place among all the rows.

    `direct` says to use the mask itself, and otherwise it is unpacked from the selection.
    """

    def __init__(self, region: Region, selection: fx.Node, direct: bool, shielded: bool) -> None:
        self.selection, self.mask, self.direct = selection, selection.all_input_nodes[0], direct
        super().__init__(region, selection, value(self.mask).numel(), shielded)
        self.predicate = Expression(strip_reshapes(self.mask)[-1], lambda _: True)
        self.sources: dict[fx.Node, tuple[fx.Node, int]] = {}  # of each entry, and its mask's rank
        # A size may be a multiple of the count. This is how many neighbours share a row.
        self.inner: dict[sympy.Expr, sympy.Expr] = {region.symbol: sympy.S.One}
        self._flat_masks: dict[bool, fx.Node] = {}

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
        build, backward = self.build, in_backward(self.build.origin)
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
