"""A pointwise predicate as data, so that each kind of kernel can evaluate it inside its scan."""

import json
from collections.abc import Sequence
from typing import Any, NamedTuple

import torch
from torch.fx.experimental.symbolic_shapes import statically_known_true

from nzpass.ops.selection import require

COMPARISONS = ("lt", "le", "gt", "ge", "eq", "ne")
BITWISE = ("bitwise_and", "bitwise_or", "bitwise_xor")
ARITHMETIC = ("add", "sub", "mul", "div", "neg", "abs", "remainder")
FUNCTIONS = ("sqrt", "exp", "log", "sin", "cos", "tanh", "sigmoid")
CPP_FUNCTIONS = ("expm1", "erf")  # only in formulas, as are "where" and "pow"
HALF_DTYPES = (torch.float16, torch.bfloat16)


class Step(NamedTuple):
    """One value of a predicate, of type `dtype`.

    `op` is "load" (of operand `args[0]`), "constant" (`args[0]`), "cast", "logical_not", or the
    name of a torch function listed above. Those take the numbers of earlier steps, which all have
    one dtype. Nothing is promoted, and no arithmetic is done in a half-precision dtype.

    "isin" looks for step `args[0]` in operand `args[1]`, which is a set and does not broadcast.
    "lookup" takes that step as an index into such an operand.
    "previous" loads the element before, of a contiguous operand; before the first is a value that
    differs from it.
    """

    op: str
    dtype: torch.dtype
    args: tuple[Any, ...]


Predicate = Sequence[Step]  # its last step is the bool result


def is_nonzero(dtype: torch.dtype) -> Predicate:
    """The predicate that `scan` applies to its one operand."""
    load = Step("load", dtype, (0,))
    if dtype == torch.bool:
        return [load]
    return [load, Step("constant", dtype, (0,)), Step("ne", torch.bool, (0, 1))]


def starts_run(dtype: torch.dtype) -> Predicate:
    """The predicate of `scan_runs`, which takes its input as two operands."""
    differs = "bitwise_xor" if dtype == torch.bool else "ne"
    return [
        Step("load", dtype, (0,)),
        Step("previous", dtype, (1,)),
        Step(differs, torch.bool, (0, 1)),
    ]


def is_member(dtype: torch.dtype) -> Predicate:
    return [Step("load", dtype, (0,)), Step("isin", torch.bool, (0, 1))]


def sets_of(predicate: Predicate) -> list[int]:
    """The numbers of the operands that are sets or tables."""
    return [step.args[1] for step in predicate if step.op in ("isin", "lookup")]


def dtype_name(dtype: torch.dtype) -> str:
    return str(dtype).removeprefix("torch.")


def encode(predicate: Predicate) -> str:
    return json.dumps([[op, dtype_name(dtype), *args] for op, dtype, args in predicate])


def decode(text: str) -> Predicate:
    return [Step(op, getattr(torch, dtype), tuple(args)) for op, dtype, *args in json.loads(text)]


def evaluate(predicate: Predicate, operands: Sequence[torch.Tensor]) -> torch.Tensor:
    values: list[torch.Tensor] = []
    for op, dtype, args in predicate:
        if op == "load":
            value = operands[args[0]]
        elif op == "constant":
            value = operands[0].new_full((), args[0], dtype=dtype)
        elif op == "isin":
            value = torch.isin(values[args[0]], operands[args[1]].contiguous())
        elif op == "lookup":
            value = operands[args[1]][values[args[0]]]
        elif op == "cast":
            value = values[args[0]].to(dtype)
        else:
            value = getattr(torch, op)(*(values[i] for i in args))
        values.append(value)
    return values[-1]


def require_operands_fit(
    encoded: str, shapes: Sequence[Sequence[Any]], shape: Sequence[Any]
) -> None:
    """A kernel reads each operand at every place of `shape`, so it has to broadcast to that."""
    for step in decode(encoded):
        if step.op == "load":
            require_broadcast(shapes[step.args[0]], shape)


def require_broadcast(shape: Sequence[Any], target: Sequence[Any]) -> None:
    message = "an operand does not broadcast to the places at which it is read"
    require(len(shape) <= len(target), message)
    for size, wanted in zip(reversed(shape), reversed(target), strict=False):
        if not statically_known_true(size == 1):
            require(size == wanted, message)
