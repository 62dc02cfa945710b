"""Mends what torch's shape environment assumes of a size that depends on the data."""

from __future__ import annotations

import contextlib
from collections.abc import Iterator
from typing import Any
from unittest import mock

import sympy
import torch
from torch._inductor.sizevars import SizeVarAllocator
from torch._library.fake_impl import FakeImplCtx
from torch.fx.experimental.symbolic_shapes import GuardOnDataDependentSymNode, ShapeEnv
from torch.fx.passes.fake_tensor_prop import FakeTensorProp
from torch.utils._sympy.functions import Max, Min

from nzpass._torch.graphs import MEMOS, bound_symbols, symbols_of

HOOKED = [(ShapeEnv, "_update_var_to_range", "_evaluate_expr"), (FakeImplCtx, "new_dynamic_size")]

_PRODUCTS = ("MmBackward0", "AddmmBackward0")


@contextlib.contextmanager
def small_counts() -> Iterator[None]:
    """Lets a count be 0 or 1, like any other number.

    Torch never replaces a size by 0 or 1, even where the program asserts that, and then takes it
    for 1 in some places and not in others. And the older way to write an op's fake rule, which
    torchvision's nms has, promises a size of at least 2.
    """
    update = ShapeEnv._update_var_to_range

    def update_exactly(env: Any, symbol: Any, bounds: Any, *args: Any, **kwargs: Any) -> None:
        if bounds.is_singleton() and bounds.upper < 2:
            env.size_like.discard(symbol)
        update(env, symbol, bounds, *args, **kwargs)

    with (
        mock.patch.object(ShapeEnv, "_update_var_to_range", update_exactly),
        mock.patch.object(FakeImplCtx, "create_unbacked_symint", FakeImplCtx.new_dynamic_size),
    ):
        yield


@contextlib.contextmanager
def deciding_strides(shape_env: Any) -> Iterator[None]:
    """Lets the backward of a matrix product compare strides that hold a count.

    It does so only to choose between a product and its transpose, which are equal for any count.
    """
    evaluate = shape_env._evaluate_expr

    def decide(condition: sympy.Basic, *args: Any, **kwargs: Any) -> Any:
        try:
            return evaluate(condition, *args, **kwargs)
        except GuardOnDataDependentSymNode:
            running = torch._C._current_autograd_node()
            if not isinstance(condition, sympy.Eq) or type(running).__name__ not in _PRODUCTS:
                raise
            return evaluate(
                condition.xreplace(dict.fromkeys(symbols_of(condition), sympy.Integer(2)))
            )

    with mock.patch.object(shape_env, "_evaluate_expr", decide):
        yield


@contextlib.contextmanager
def exact_extremes() -> Iterator[None]:
    """Inductor guesses which of two sizes is the smaller, and so takes max(count, 0) for 0."""

    def exactly(name: str, extreme: Any) -> Any:
        stock = getattr(SizeVarAllocator, name)

        def evaluate(sizes: Any, *pair: Any) -> Any:
            return extreme(*pair) if any(map(symbols_of, pair)) else stock(sizes, *pair)

        return mock.patch.object(SizeVarAllocator, name, evaluate)

    with exactly("evaluate_min", Min), exactly("evaluate_max", Max):
        yield


def reading_afresh() -> contextlib.AbstractContextManager[Any]:
    """Inductor drops the copy in `a.item() + a.clone().item()`, and then misses the second symbol.

    A fake tensor remembers the symbol of its first read.
    """
    stock = FakeTensorProp.run_node

    def run_node(interpreter: Any, node: torch.fx.Node) -> Any:
        for source in node.all_input_nodes if bound_symbols(node) else ():
            if isinstance(fake := interpreter.env.get(source), torch.Tensor):
                for memo in MEMOS:
                    setattr(fake, memo, None)
        return stock(interpreter, node)

    return mock.patch.object(FakeTensorProp, "run_node", run_node)
