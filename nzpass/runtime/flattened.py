"""What wraps a graph that has flattened loops."""

from collections.abc import Callable, Sequence
from typing import Any

import torch
from torch import Tensor

from nzpass.runtime.eager import ERRORS

Members = list[list[int]]  # for each module, the places of its weights among a graph's inputs

_FAILURES = 4
# The loops, by file and line, whose checks fail in most calls. Their frames guard on this.
given_up: dict[str, bool] = {}


def watched(compiled: Callable[..., Any], loops: Sequence[str]) -> Callable[..., Any]:
    """A call that fails is replayed in eager, so a graph that mostly fails only costs time."""
    calls = failures = 0

    def call(*args: Any) -> Any:
        nonlocal calls, failures
        calls += 1
        try:
            return compiled(*args)
        except ERRORS:
            failures += 1
            if failures >= _FAILURES and 2 * failures > calls:
                given_up.update(dict.fromkeys(loops, True))
            raise

    return call


class _Gate(torch.autograd.Function):
    """`used` is called in the backward, and says of each weight whether it has a gradient."""

    @staticmethod
    def forward(ctx: Any, used: Callable[[], list[bool]], *weights: Tensor) -> tuple[Tensor, ...]:
        ctx.used = used
        ctx.set_materialize_grads(False)
        return tuple(map(Tensor.detach, weights))

    @staticmethod
    def backward(ctx: Any, *gradients: Any) -> tuple[Tensor | None, ...]:
        return None, *(
            each if used else None for each, used in zip(gradients, ctx.used(), strict=True)
        )


def gated(compiled: Callable[..., Any], calls: Sequence[Members], first: int) -> Callable[..., Any]:
    """Gives None as the gradient of a module in a ModuleList that no round has called.

    From the result at `first`, the graph says for each of `calls` how often each module ran.
    """
    places = sorted({place for members in calls for weights in members for place in weights})

    def call(*given: Any) -> Any:
        args, counts = list(given), list[Tensor]()

        def used() -> list[bool]:
            runs = (
                pair
                for c, members in zip(counts, calls, strict=True)
                for pair in zip(c.tolist(), members, strict=True)
            )
            taken = {place for count, weights in runs if count for place in weights}
            return [place in taken for place in places]

        for place, weight in zip(
            places, _Gate.apply(used, *(args[p] for p in places)), strict=True
        ):
            args[place] = weight
        results = list(compiled(*args))
        counts += results[first : first + len(calls)]
        del results[first : first + len(calls)]
        return results

    return call
