"""Notices a loop whose parts are all too small to repay their calls, and has it run as written."""

import functools
from typing import Any

import torch

from nzpass._torch import bytecode

_PLAIN = (torch.Tensor, torch.nn.Parameter)
_EVIDENCE = 32  # calls of small graphs, or a quarter as many runs of the loop, with no large graph
_RECHECKS = {16**power for power in range(1, 9)}  # a later run may take a branch with more work

calls = [0, 0]  # of small and of large graphs, in all loops


def counted(graph: Any, large: bool) -> Any:
    @functools.wraps(graph)
    def call(*args: Any) -> Any:
        calls[large] += 1
        return graph(*args)

    return call


class Gauge:
    """Keeps its findings apart for inputs of different scales."""

    def __init__(self) -> None:
        self._runs, self._evidence = dict[int, int](), dict[int, float]()

    def start(self, *inputs: Any) -> tuple[int, int, int] | None:
        """None if the loop should run as written, and otherwise what `stop` takes."""
        elements, plain = 0, True
        for value in inputs:
            for each in value[:4] if type(value) in (list, tuple) else (value,):
                if isinstance(each, torch.Tensor):
                    plain &= type(each) in _PLAIN and not each.is_nested
                    elements += each.numel() if plain else 0
        scale = elements.bit_length() if plain else -1
        if plain and self._evidence.get(scale, 0) >= _EVIDENCE:
            self._runs[scale] = runs = self._runs.get(scale, 0) + 1
            if runs not in _RECHECKS:
                return None
        return scale, calls[0], calls[1]

    def stop(self, start: tuple[int, int, int]) -> None:
        scale, small, large = start
        found = calls[0] - small + 4 if calls[1] == large else -torch.inf
        self._evidence[scale] = self._evidence.get(scale, 0) + found


for _method in (Gauge.start, Gauge.stop):
    bytecode.never_compiled(_method.__code__)
