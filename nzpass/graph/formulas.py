"""Reads a pointwise expression of any type as steps, for the C++ kernels that walk a bitmap."""

from collections.abc import Callable, Collection
from typing import Any

import torch
from torch import fx

from nzpass import ops
from nzpass.graph.limits import REAL_DTYPES
from nzpass.graph.overloads import operation
from nzpass.graph.predicates import Expression, is_number
from nzpass.graph.sizes import value
from nzpass.ops.predicate import CPP_FUNCTIONS, HALF_DTYPES


class Formula(Expression):
    """The steps that compute `root`, from whatever is not among the nodes `inside`."""

    def __init__(self, root: fx.Node, inside: Collection[fx.Node], reshapes: bool = False) -> None:
        """With `reshapes` it looks through those, so its operands need to have one shape."""
        self._unchanged = ("alias", "clone", "detach", *["view"] * reshapes)
        super().__init__(root, inside.__contains__)

    def _grow(self, root: fx.Node, current: Callable[[fx.Node], bool]) -> set[fx.Node]:
        absorbed, pending = set(), [root]
        while pending:
            node = pending.pop()
            if node not in absorbed and current(node) and self._rule(node):
                absorbed.add(node)
                pending += node.all_input_nodes[: {"full": 0, "view": 1}.get(operation(node))]
        return absorbed

    def _finish(self, root: fx.Node) -> None:
        if (step := self._read(root)) != len(self.steps) - 1:
            self.steps.append(self.steps[step])

    def _rule(self, node: fx.Node) -> Callable[[fx.Node], int] | None:
        result, name = value(node), operation(node)
        if getattr(result, "dtype", None) not in REAL_DTYPES or node.target is ops.ISIN:
            return None
        if name in self._unchanged:
            return self._same
        if name == "full" and is_number(node.args[1]) and result.dtype != torch.bool:
            return lambda node: self._as(node.args[1], result.dtype)
        if rule := super()._rule(node):
            return rule
        fitting = all(a is None or self._accepts(a, result) for a in node.args)
        if (
            result.dtype == torch.bool
            or node.kwargs
            or not (fitting or name == "convert_element_type")
        ):
            return None
        if name == "convert_element_type":
            return self._conversion if value(node.args[0]).dtype == torch.bool else None
        binary = name in ("add", "sub", "mul", "div") and len(node.args) == 2
        if binary or name in CPP_FUNCTIONS:  # also with a bool operand
            return self._arithmetic
        if name in ("relu", "sign", "maximum", "minimum", "clamp_min", "clamp_max", "where"):
            return self._choice
        if name in ("reciprocal", "rsqrt") or (name == "pow" and result.is_floating_point()):
            return self._power
        return None

    def _cast(self, step: int, dtype: torch.dtype) -> int:
        if self.steps[step].dtype == torch.bool != dtype:
            return self._step("where", dtype, step, self._as(1, dtype), self._as(0, dtype))
        return super()._cast(step, dtype)

    def _choice(self, node: fx.Node) -> int:
        name, dtype = operation(node), value(node).dtype
        if name == "where":
            branches = (self._as(argument, dtype) for argument in node.args[1:])
            return self._step("where", dtype, self._truth(node.args[0]), *branches)
        a, b = (self._as(argument, dtype) for argument in (*node.args, 0)[:2])
        if name == "sign":
            sides = (self._step(op, torch.bool, a, b) for op in ("gt", "lt"))
            return self._step("sub", dtype, *[self._cast(side, dtype) for side in sides])
        # Between zeros of both signs, ATen's clamps keep the first and its extremes the second.
        test = {"minimum": "lt", "maximum": "gt", "clamp_max": "le"}.get(name, "ge")
        beats = self._step(test, torch.bool, a, b)
        keep = self._step("bitwise_or", torch.bool, beats, self._step("ne", torch.bool, a, a))
        return self._step("where", dtype, keep, a, b)

    def _power(self, node: fx.Node) -> int:
        dtype = value(node).dtype
        wide = torch.float32 if dtype in HALF_DTYPES else dtype
        exponent: Any = {"reciprocal": -1, "rsqrt": -0.5}.get(operation(node), node.args[-1])
        step = base = self._cast(self._as(node.args[0], dtype), wide)
        if not is_number(exponent) or exponent not in (1, 3, 0.5, -0.5, -1, -2):
            return self._cast(self._step("pow", wide, base, self._as(exponent, wide)), dtype)
        if abs(exponent) == 0.5:
            step = self._step("sqrt", wide, base)
        for _ in range(int(abs(exponent)) - 1):
            step = self._step("mul", wide, step, base)
        if exponent < 0:
            step = self._step("div", wide, self._as(1, wide), step)
        return self._cast(step, dtype)
