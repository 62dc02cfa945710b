"""The part of a graph that depends on one count."""

from __future__ import annotations

from dataclasses import dataclass
from typing import Any

import sympy
import torch
from torch import fx

from nzpass._torch.fakes import tree_leaves
from nzpass._torch.nodes import assert_scalar
from nzpass._torch.symbols import expression, symbols_of
from nzpass.graph.sizes import value

aten = torch.ops.aten

_NUMBERS = (torch.SymInt, torch.SymFloat, torch.SymBool, bool, int)
_MEASURES = (
    *(aten.sym_size.int, aten.sym_numel.default),
    *(aten.sym_stride.int, aten.sym_storage_offset.default),
)


def _reads_elements(number: fx.Node, sized: set[fx.Node]) -> bool:
    """Whether a number is read from a tensor, as by `item`, and so is not one of its sizes."""
    return number.target not in _MEASURES and not sized.isdisjoint(number.all_input_nodes)


@dataclass
class CountRegion:
    symbol: sympy.Symbol
    tensors: list[fx.Node]  # those whose size depends on the count, and all that use them or it
    numbers: list[fx.Node]  # the sizes and conditions computed from it
    asserts: list[fx.Node]

    @staticmethod
    def of(count: fx.Node) -> CountRegion:
        region = CountRegion(expression(value(count)), [], [], [])
        sized, numbers = set[fx.Node](), {count}
        for node in count.graph.nodes:
            if node <= count:
                continue
            fake, inputs = value(node), node.all_input_nodes
            if node.target is assert_scalar:
                region.asserts += [node] * (inputs[0] in numbers) if inputs else []
            elif isinstance(fake, _NUMBERS) and not _reads_elements(node, sized):
                if not sized.union(numbers).isdisjoint(inputs):
                    numbers.add(node)
                    region.numbers.append(node)
            elif node.op != "output" and any(n in sized or n in numbers for n in inputs):
                region.tensors.append(node)
                if isinstance(fake, (tuple, list)) or region.is_sized(fake):
                    sized.add(node)
        return region

    def is_sized(self, fake: Any) -> bool:
        return any(self.dims(leaf) for leaf in tree_leaves(fake))

    def has(self, number: Any) -> bool:
        """Whether a size, or another number, depends on the count."""
        return not isinstance(number, torch.Tensor) and self.symbol in symbols_of(number)

    def dims(self, fake: Any) -> list[int]:
        """The dimensions of a tensor whose sizes depend on the count."""
        return [d for d, size in enumerate(getattr(fake, "shape", ())) if self.has(size)]
