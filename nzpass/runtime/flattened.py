"""What wraps a graph that has flattened loops."""

import itertools
import math
from collections.abc import Callable, Sequence
from typing import Any

import torch
from torch import Tensor

from nzpass._torch import autograd
from nzpass.runtime.eager import ERRORS

_FAILURES = 4
# The loops, by file and line, whose checks fail in most calls. Their frames guard on this.
given_up: dict[str, bool] = {}


def watched(compiled: Callable[..., Any], loops: Sequence[str]) -> Callable[..., Any]:
    """A call that fails is replayed in eager, so a graph that mostly fails only costs time.

    A checkpoint's second run has to take the same way as its first.
    """
    calls, failures = 0, 0.0

    def call(*args: Any) -> Any:
        nonlocal calls, failures
        calls, failures = calls + 1, -math.inf if autograd.saving_through_hooks() else failures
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


def gated(
    compiled: Callable[..., Any], stacks: Sequence[list[int]], first: int
) -> Callable[..., Any]:
    """Gives None as the gradient of a weight in a ModuleList that no round has used.

    Each of `stacks` has the places of one weight of all modules among the inputs. From the result
    at `first`, the graph says of each stack which of them it has used.
    """
    every = [place for stack in stacks for place in stack]
    places = sorted(set(every))

    def call(*given: Any) -> Any:
        args, counts = list(given), list[Tensor]()

        def used() -> list[bool]:
            taken = set(itertools.compress(every, torch.cat(counts).tolist()))
            return [place in taken for place in places]

        weights = _Gate.apply(used, *(args[place] for place in places))
        for place, weight in zip(places, weights, strict=True):
            args[place] = weight
        results = list(compiled(*args))
        counts += results[first : first + len(stacks)]
        del results[first : first + len(stacks)]
        return results

    return call


def unless_overlapping(compiled: Callable[..., Any], overlap: Any) -> Callable[..., Any]:
    """A round would see the writes of earlier ones, so such a call is left to a replay."""

    def call(*args: Any) -> Any:
        if overlap(args):
            raise RuntimeError("A loop writes to an input that overlaps another.")
        return compiled(*args)

    return call
