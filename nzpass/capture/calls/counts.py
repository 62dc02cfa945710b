"""Tells the trace that masks computed alike have equal counts.

`F.mse_loss(a[x > 0], b[x > 0])` compares two sizes in Python, before any pass can see that they
are one. The equality is recorded as a check, which `share_scans` drops once it has proved it.
"""

from collections import Counter
from collections.abc import Hashable
from typing import Any

import torch
from torch import SymInt, Tensor, fx
from torch.fx.experimental.symbolic_shapes import guard_or_false

from nzpass._torch import dynamo
from nzpass._torch.fakes import storage_of
from nzpass._torch.nodes import check
from nzpass._torch.symbols import expression, is_data_dependent
from nzpass.graph.sizes import equal_for_every_count

# Torch functions, methods and operators that are pure, and that masks are commonly made of.
_PURE = {
    *("lt", "le", "gt", "ge", "eq", "ne", "isnan", "isinf", "isfinite", "bool"),
    *("and_", "or_", "xor", "invert", "logical_and", "logical_or", "logical_not"),
    *("add", "sub", "mul", "truediv", "neg", "abs", "sigmoid", "any", "all"),
    *("getitem", "view", "reshape", "flatten", "squeeze", "unsqueeze"),
    *("isin", "where", "to", "float", "long", "sum", "amax", "amin", "argmax", "softmax", "norm"),
    *("mod", "floordiv", "pow", "exp", "log", "t", "transpose", "permute", "expand", "expand_as"),
}


class EqualCounts:
    def __init__(self) -> None:
        # A node's number stands for how it was computed, until something writes to its memory.
        self._numbers: dict[Hashable, int] = {}
        self._computed: dict[tuple[fx.Node, int], int] = {}
        self._writes = Counter[int | None]()
        self._counts: dict[Hashable, Any] = {}
        self.firsts: dict[Any, Any] = {}  # under each count, the first one that it equals
        self._sums: dict[tuple[fx.Node, int], Any] = {}  # of masks, with the most that each can be
        self.facts: set[Any] = set()  # those of the trace's conditions that cannot fail

    def _state(self, node: fx.Node, fake: object = None) -> tuple[fx.Node, int]:
        if node.target is torch.ops.aten.alias.default:
            (node,) = node.all_input_nodes
        return node, self._writes[storage_of(node.meta.get("example_value", fake))]

    def note(self, call: dynamo.Call, result: object) -> bool:
        """Records how a call's result was computed. Says whether it has read a mask's sum."""
        node = call.node
        self._writes.update(map(storage_of, call.written))
        module = getattr(node.target, "__module__", None)
        builtin = node.op == "call_method" or module in ("torch", "_operator")
        name = getattr(node.target, "__name__", node.target)
        is_count = builtin and "out" not in node.kwargs and self._bound_sum(node, name, result)
        if builtin and name in _PURE and isinstance(result, Tensor) and "out" not in node.kwargs:
            key = node.target, repr(fx.map_arg((node.args, node.kwargs), self.identity))
            number = self._numbers.setdefault(key, len(self._numbers))
            self._computed[self._state(node, result)] = number
        return is_count

    def state(self, fact: Any) -> None:
        """Tells the trace what is true of every count."""
        before = dynamo.conditions()
        check(fact)
        self.facts |= dynamo.conditions() - before

    def _bound_sum(self, node: fx.Node, name: Any, result: object) -> bool:
        """Bounds `mask.sum().item()` as it is read, before any slice is traced without that."""
        source = next(iter(node.all_input_nodes), None)
        mask = source and source.meta.get("example_value")
        if isinstance(mask, Tensor) and getattr(result, "dtype", None) == torch.int64:
            if name == "count_nonzero" or (name == "sum" and mask.dtype == torch.bool):
                self._sums[self._state(node, result)] = mask.numel()
        elif name == "item" and source and self._state(source) in self._sums:
            if isinstance(result, SymInt) and is_data_dependent(result):
                self.state(result >= 0)
                self.state(result <= self._sums[self._state(source)])
            return True
        return False

    def identity(self, node: fx.Node) -> Any:
        """What is equal for two nodes only if their values are."""
        if isinstance(number := node.meta.get("example_value"), SymInt):
            return "number", expression(number)
        state = self._state(node)
        return "value", self._computed.get(state, (id(node), state[1]))

    def of(self, mask: fx.Node) -> Any:
        """The count that a mask like this has been given, if any."""
        return self._counts.get((mask.graph, self.identity(mask)))

    def equate(self, mask: fx.Node, count: Any) -> None:
        """Declares `count` equal to the first count of a mask like `mask` in its graph."""
        first = self._counts.setdefault((mask.graph, self.identity(mask)), count)
        self.firsts[expression(count)] = expression(first)
        self.state(first == count)

    def equal(self, a: Any, b: Any) -> bool:
        """Torch does not conclude that two sizes are equal from each being equal to a third."""
        if expression(a) == expression(b):
            return True
        left, right = (expression(size).xreplace(self.firsts) for size in (a, b))
        return equal_for_every_count(left, right) or guard_or_false(a == b)
