"""Reads pointwise nodes as steps that a kernel can evaluate, with eager's type rules.

A *predicate* gives a mask, and every back end's scan evaluates it. A *formula* gives any type, and
has more operations, for the kernels that walk a bitmap. Both are read by one set of rules.
"""

import math
from collections.abc import Callable, Collection
from typing import Any

import torch
from torch import fx

from nzpass import ops
from nzpass._torch.fakes import fake_call, real_tensors
from nzpass.graph.indices import indices_of
from nzpass.graph.limits import REAL_DTYPES
from nzpass.graph.sizes import is_number, value
from nzpass.ops.predicate import BITWISE, COMPARISONS, CPP_FUNCTIONS, FUNCTIONS, HALF_DTYPES, Step
from nzpass.rows.table import operation

aten = torch.ops.aten

# Past these, the rest of an expression is left to Inductor and becomes an operand.
MAX_OPERATIONS = 32

# On these devices, eager divides by a scalar as a product with its reciprocal. It computes that in
# this dtype, or else in the product's. Other devices divide.
_INVERTS_IN = {"cuda": torch.float64, "xpu": None}

_LOGICAL = {f"logical_{op}": f"bitwise_{op}" for op in ("and", "or", "xor")}
_ON_BOOLS = (*BITWISE, "bitwise_not", "mul", "eq", "ne")
_ARITHMETIC = ("add", "sub", "mul", "div")
_CHOICES = ("relu", "sign", "maximum", "minimum", "clamp_min", "clamp_max", "where")


def _is_scalar(argument: Any) -> bool:
    return not isinstance(value(argument), torch.Tensor)


def _rounded(number: Any, dtype: torch.dtype) -> Any:
    """`number` as eager converts it to `dtype`: integers wrap, and floats round."""
    with real_tensors():
        exact = torch.float64 if isinstance(number, float) else torch.int64
        return torch.tensor(number, dtype=exact, device="cpu").to(dtype).item()


def _reciprocal(number: Any) -> float:
    return 1 / number if number else math.copysign(math.inf, number)


def _searched(node: fx.Node) -> list[fx.Node]:
    """For an isin or a gather from a vector of bools: what is looked for, and where."""
    inputs = node.all_input_nodes
    if node.target is ops.ISIN:
        return [inputs[0], inputs[-1]]
    if node.target is not aten.index.Tensor or len(inputs) != 2 or len(indices_of(node)) != 1:
        return []
    table, index = map(value, inputs)
    fits = (table.dtype, table.dim(), index.device) == (torch.bool, 1, table.device)
    return inputs[::-1] if fits and index.dtype in (torch.int32, torch.int64) else []


class Expression:
    """The `steps` that compute `root` from its `operands`, and the nodes `absorbed`."""

    def __init__(self, root: fx.Node, is_formula: bool, unchanged: Collection[str] = ()) -> None:
        self._is_formula, self._unchanged, self._lookups = is_formula, unchanged, False
        self._device, self._numbers = value(root).device, dict[fx.Node, int]()
        self.steps: list[Step] = []
        self.operands: list[fx.Node] = []
        self.absorbed = set[fx.Node]()

    @classmethod
    def predicate(
        cls, root: fx.Node, current: Callable[[fx.Node], bool], lookups: bool = False
    ) -> "Expression":
        """`current(node)` says whether a node's inputs still hold what they held when it ran.

        With `lookups`, it also gathers from a vector of bools. A number that is needed elsewhere
        is read, and not computed again.
        """
        self, frontier = cls(root, False), {root}
        self._lookups = lookups
        while frontier and len(self.absorbed) < MAX_OPERATIONS:
            frontier.remove(node := max(frontier))  # the latest, so that its users are settled
            if not current(node) or self._rule(node) is None:
                continue
            readers = (user for user in node.users if user.target is not aten.sym_size.int)
            if node is root or value(node).dtype == torch.bool or self.absorbed.issuperset(readers):
                self.absorbed.add(node)
                frontier.update(_searched(node)[:1] or node.all_input_nodes)
        self._truth(root)
        return self

    @classmethod
    def formula(
        cls, root: fx.Node, inside: Collection[fx.Node], reshapes: bool = False
    ) -> "Expression":
        """A formula of the nodes `inside`. With `reshapes`, its operands need one shape."""
        self, pending = cls(root, True, ("alias", "clone", "detach", *["view"] * reshapes)), [root]
        while pending:
            if (node := pending.pop()) not in self.absorbed and node in inside and self._rule(node):
                self.absorbed.add(node)
                pending += node.all_input_nodes[: {"full": 0, "view": 1}.get(operation(node))]
        if (step := self._read(root)) != len(self.steps) - 1:
            self.steps.append(self.steps[step])
        return self

    def _rule(self, node: fx.Node) -> Callable[[fx.Node], int] | None:
        """The method that translates `node`, if there is one."""
        result, name, args = value(node), operation(node), node.args
        if getattr(result, "dtype", None) not in REAL_DTYPES:
            return None
        numeric = self._is_formula and result.dtype != torch.bool
        if _searched(node):
            known = not self._is_formula if node.target is ops.ISIN else self._lookups
            return self._search if known else None
        if name in (*self._unchanged, "expand"):
            return self._same if value(args[0]).dtype in REAL_DTYPES else None
        if name == "full" and numeric and is_number(args[1]):
            return lambda node: self._as(args[1], result.dtype)
        if name == "_to_copy" and self._accepts(args[0], result):
            if result.dtype == torch.bool:
                return lambda node: self._truth(args[0])
            # Out of range, a conversion from float to integer depends on the instruction used.
            defined = result.is_floating_point() or not value(args[0]).is_floating_point()
            taken = defined and (numeric or value(args[0]).dtype != torch.bool)
            return (lambda node: self._as(args[0], result.dtype)) if taken else None
        if node.kwargs or not args or not all(self._accepts(a, result) for a in args):
            return None
        bools = [getattr(value(a), "dtype", None) == torch.bool for a in args]
        binary = len(args) == 2
        if name in (*_LOGICAL, "logical_not") or (all(bools) and name in _ON_BOOLS):
            return self._logical
        if numeric and (name in CPP_FUNCTIONS or (binary and name in _ARITHMETIC)):
            return self._arithmetic
        if numeric and name in _CHOICES:
            return self._choice
        if not any(bools):
            if name in COMPARISONS:
                return self._comparison
            if name in ("isnan", "isinf"):
                return self._classification
            by = args[1] if binary and is_number(args[1]) else None
            wraps = by and not result.is_floating_point() and name == "remainder"
            if (
                name in ((*_ARITHMETIC, *BITWISE) if binary else ("neg", "abs", *FUNCTIONS))
                or (name, by) == ("pow", 2)
                or (wraps and 0 < by <= torch.iinfo(result.dtype).max)  # type: ignore[operator]
            ):
                return self._arithmetic
        powers = numeric and result.is_floating_point() and name in ("reciprocal", "rsqrt", "pow")
        return self._power if powers else None

    @staticmethod
    def _accepts(argument: Any, result: torch.Tensor) -> bool:
        fake = value(argument)
        if isinstance(fake, torch.Tensor):
            return fake.dtype in REAL_DTYPES and fake.device == result.device
        if isinstance(argument, fx.Node):
            return isinstance(fake, torch.SymInt)
        return isinstance(fake, float) or (is_number(fake) and -(2**63) <= fake < 2**63)

    def _step(self, op: str, dtype: torch.dtype, *args: Any) -> int:
        self.steps.append(Step(op, dtype, args))
        return len(self.steps) - 1

    def _read(self, node: fx.Node) -> int:
        if node not in self._numbers:
            if node in self.absorbed:
                rule = self._rule(node)
                assert rule is not None
                self._numbers[node] = rule(node)
            else:
                self.operands.append(node)
                dtype = getattr(value(node), "dtype", torch.int64)
                self._numbers[node] = self._step("load", dtype, len(self.operands) - 1)
        return self._numbers[node]

    def _cast(self, step: int, dtype: torch.dtype) -> int:
        if self.steps[step].dtype == dtype:
            return step
        if self._is_formula and self.steps[step].dtype == torch.bool:
            return self._step("where", dtype, step, self._as(1, dtype), self._as(0, dtype))
        ends = {dtype, self.steps[step].dtype}
        if ends.intersection(HALF_DTYPES) and torch.float32 not in ends:
            step = self._step("cast", torch.float32, step)
        return self._step("cast", dtype, step)

    def _as(self, argument: Any, dtype: torch.dtype) -> int:
        if isinstance(argument, fx.Node):
            return self._cast(self._read(argument), dtype)
        return self._step("constant", dtype, _rounded(argument, dtype))

    def _truth(self, node: Any) -> int:
        step = self._read(node)
        dtype = self.steps[step].dtype
        return (
            step if dtype == torch.bool else self._step("ne", torch.bool, step, self._as(0, dtype))
        )

    def _same(self, node: fx.Node) -> int:
        return self._read(node.all_input_nodes[0])

    def _search(self, node: fx.Node) -> int:
        wanted, where = _searched(node)
        step = self._read(wanted)
        self.operands.append(where)
        op = "isin" if node.target is ops.ISIN else "lookup"
        return self._step(op, torch.bool, step, len(self.operands) - 1)

    def _logical(self, node: fx.Node) -> int:
        name, truths = operation(node), [self._truth(argument) for argument in node.args]
        if len(truths) == 1:
            return self._step("logical_not", torch.bool, *truths)
        on_bools = {**_LOGICAL, "mul": "bitwise_and", "ne": "bitwise_xor", "eq": "bitwise_xor"}
        step = self._step(on_bools.get(name, name), torch.bool, *truths)
        return self._step("logical_not", torch.bool, step) if name == "eq" else step

    def _comparison(self, node: fx.Node) -> int:
        # A size promotes as any Python int does.
        fakes = [0 if isinstance(v, torch.SymInt) else v for v in map(value, node.args)]
        dtype = fake_call(torch.result_type, *fakes)
        return self._step(operation(node), torch.bool, *(self._as(a, dtype) for a in node.args))

    def _classification(self, node: fx.Node) -> int:
        dtype = torch.promote_types(value(node.args[0]).dtype, torch.float32)
        number = self._as(node.args[0], dtype)
        if operation(node) == "isnan":
            return self._step("ne", torch.bool, number, number)
        magnitude = self._step("abs", dtype, number)
        return self._step("eq", torch.bool, magnitude, self._as(math.inf, dtype))

    def _arithmetic(self, node: fx.Node) -> int:
        name, dtype, arguments = operation(node), value(node).dtype, node.args
        if name == "pow":
            name, arguments = "mul", (arguments[0], arguments[0])
        wide = torch.float32 if dtype in HALF_DTYPES else dtype
        if name == "div" and self._device.type in _INVERTS_IN and _is_scalar(arguments[1]):
            exact = _INVERTS_IN[self._device.type] or wide
            inverse = self._inverse(arguments[1], exact, wide)
            dividend = self._cast(self._as(arguments[0], dtype), wide)
            return self._cast(self._step("mul", wide, dividend, inverse), dtype)
        steps = [
            self._cast(self._as(a, wide if self._stays_wide(name, place, a) else dtype), wide)
            for place, a in enumerate(arguments)
        ]
        return self._cast(self._step(name, wide, *steps), dtype)

    def _inverse(self, scalar: Any, exact: torch.dtype, dtype: torch.dtype) -> int:
        """The reciprocal of a number or a size, computed in `exact` and then rounded."""
        if is_number(scalar):
            return self._as(_reciprocal(_rounded(scalar, exact)), dtype)
        return self._cast(
            self._step("div", exact, self._as(1, exact), self._as(scalar, exact)), dtype
        )

    def _stays_wide(self, name: str, place: int, argument: Any) -> bool:
        """Whether eager uses a scalar as it is, without rounding it to half precision first."""
        fake = value(argument)
        if self._device.type != "cpu":
            return not isinstance(fake, torch.Tensor)
        return name in ("mul", "div") and place == 1 and getattr(fake, "ndim", 0) == 0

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
