"""What can be proved about sizes, with no new guard or assumption."""

from collections.abc import Callable, Iterable, Sequence
from typing import Any

import sympy
import torch
from torch import fx
from torch.fx.experimental.symbolic_shapes import statically_known_true

from nzpass._torch.nodes import is_tangent
from nzpass._torch.symbols import expression

Size = Any  # an int or a SymInt

_MOST_TRIED = 4096
_COMBINING: dict[str, Callable[[Iterable[int]], int]] = {"Add": sum, "Min": min, "Max": max}


def value(node: Any) -> Any:
    """The fake value of a node; anything else is its own value."""
    return node.meta.get("val") if isinstance(node, fx.Node) else node


def same_size(a: Size, b: Size) -> bool:
    return statically_known_true(a == b)


def equal_for_every_count(a: sympy.Expr, b: sympy.Expr) -> bool:
    """Whether two sizes are equal, even as those of `s[1:]` and `s[:-1]`, which have two forms.

    Sums, minima and maxima of one count and of constants are straight lines past the sum of those
    constants, so two that agree up to there and a little further agree everywhere.
    """
    if a == b:
        return True
    constants, variables = [], set()

    def as_function(part: sympy.Expr) -> Callable[[int], int]:
        """Sympy's own substitution would take seconds over a thousand counts."""
        factor, rest = part.as_coeff_Mul()
        times = int(factor) if factor.is_Integer else 1
        if part.is_Integer:
            constants.append(abs(times))
            return lambda _: times
        if (combine := _COMBINING.get(type(rest).__name__)) and abs(factor) == 1:
            arguments = list(map(as_function, rest.args))
            return lambda count: times * combine(each(count) for each in arguments)
        variables.add(rest if factor.is_Integer else part)
        return lambda count: times * count

    left, right = as_function(a), as_function(b)
    last = sum(constants) + 2
    if len(variables) != 1 or last > _MOST_TRIED:
        return False
    return all(left(count) == right(count) for count in range(last + 1))


def same_shape(a: Sequence[Size], b: Sequence[Size]) -> bool:
    return len(a) == len(b) and all(map(same_size, a, b))


def broadcasts_to(shape: Sequence[Size], target: Sequence[Size]) -> bool:
    pairs = zip(reversed(shape), reversed(target), strict=False)
    return len(shape) <= len(target) and all(same_size(a, 1) or same_size(a, b) for a, b in pairs)


def broadcast_shape(a: Sequence[Size], b: Sequence[Size]) -> list[Size] | None:
    """The shape that `a` and `b` provably broadcast to, if any."""
    rank = max(len(a), len(b))
    padded = ([*[1] * (rank - len(shape)), *shape] for shape in (a, b))
    shape = [y if same_size(x, 1) else x for x, y in zip(*padded, strict=True)]
    return shape if broadcasts_to(b, shape) else None


def memory_order(strides: Sequence[Size]) -> list[int]:
    """The dimensions of a dense tensor, from the outermost in memory to the innermost."""

    def typical(stride: Size) -> sympy.Expr:
        # Dense strides are products of sizes, so any sizes above 1 give the same order.
        symbolic = expression(stride)
        return symbolic.xreplace(dict.fromkeys(symbolic.free_symbols, sympy.Integer(2)))

    return sorted(range(len(strides)), key=lambda d: -typical(strides[d]))


def is_row_major(tensor: torch.Tensor) -> bool:
    strides = [t for n, t in zip(tensor.shape, tensor.stride(), strict=True) if not same_size(n, 1)]
    return memory_order(strides) == list(range(len(strides)))


def is_contiguous(tensor: torch.Tensor) -> bool:
    """Whether it provably is, if it is not empty."""
    expected: Size = 1
    for size, stride in zip(reversed(tensor.shape), reversed(tensor.stride()), strict=True):
        if not (same_size(size, 1) or same_size(stride, expected)):
            return False
        expected = expected * torch.sym_max(size, 1)
    return True


def find_size(
    wanted: sympy.Expr, before: fx.Node, among: Callable[[fx.Node], bool] = bool
) -> tuple[fx.Node, int | None] | None:
    """The first node that is a size, or else the first tensor and dimension that have it.

    A tangent will not do, since the forward has none.
    """
    fallback = None
    for node in before.graph.nodes:
        if node is before:
            break
        fake = value(node) if among(node) else None
        if isinstance(fake, torch.SymInt) and expression(fake) == wanted:
            return node, None
        if fallback is None and isinstance(fake, torch.Tensor) and not is_tangent(node):
            dims = [d for d, extent in enumerate(fake.shape) if expression(extent) == wanted]
            fallback = (node, dims[0]) if dims else None
    return fallback


def is_number(argument: Any) -> bool:
    return isinstance(argument, (bool, int, float))
