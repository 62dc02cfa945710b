"""One piece of work to time."""

from collections.abc import Callable
from dataclasses import dataclass
from typing import Any

import torch


@dataclass
class Case:
    work: str
    density: float | None
    function: Callable[..., Any]
    inputs: tuple[Any, ...]
    others: dict[str, Callable[[], Any]]
    exact: bool = True  # False where a sum may be reordered
    alone: bool = False  # whether on several threads it also runs against nzpass on one

    def call(self, function: Callable[..., Any]) -> Callable[[], Any]:
        """A call of one form of the function; with its backward, if an input needs a gradient."""
        leaves = [tensor for tensor in self.inputs if tensor.requires_grad]
        if not leaves:
            return lambda: function(*self.inputs)
        gradient = torch.ones_like(self.function(*self.inputs))
        return lambda: torch.autograd.grad(function(*self.inputs), leaves, gradient)
