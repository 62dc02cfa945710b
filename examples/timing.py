"""Interleaved timing, shared by the examples and the benchmarks."""

import functools
import random
import statistics
import time
import types
from collections.abc import Callable, Mapping
from typing import Any

import torch


def compiled(function: Any, **arguments: Any) -> Callable[..., Any]:
    """Compiles a copy of `function`, so that contenders do not share Dynamo's cache entries."""
    code = function.__code__.replace()
    copy = types.FunctionType(code, function.__globals__, closure=function.__closure__)
    return torch.compile(copy, **{"dynamic": False, **arguments})


def race(
    contenders: Mapping[str, Callable[[], Any]],
    rounds: int = 15,
    burst_seconds: float = 0.01,
    finish: Callable[[], None] = lambda: None,
) -> dict[str, float]:
    """Each contender's median seconds a call.

    A round runs every contender in a shuffled order: one call to warm the caches, then a timed
    burst. `finish` waits for a device.
    """
    bursts = {
        name: functools.partial(burst, call, finish=finish) for name, call in contenders.items()
    }
    return interleaved(bursts, rounds, burst_seconds)


def burst(call: Callable[[], Any], calls: int, finish: Callable[[], None] = lambda: None) -> float:
    call()
    finish()
    start = time.perf_counter()
    for _ in range(calls):
        call()
    finish()
    return (time.perf_counter() - start) / calls


def interleaved(
    bursts: Mapping[str, Callable[[int], float]], rounds: int = 15, seconds: float = 0.01
) -> dict[str, float]:
    """`race`, for functions that each time a number of calls, perhaps in another process."""
    calls = {name: max(2, int(seconds / timed(3))) for name, timed in bursts.items()}
    times: dict[str, list[float]] = {name: [] for name in bursts}
    order, shuffler = list(bursts), random.Random(0)
    for _ in range(rounds):
        shuffler.shuffle(order)
        for name in order:
            times[name].append(bursts[name](calls[name]))
    return {name: statistics.median(values) for name, values in times.items()}
