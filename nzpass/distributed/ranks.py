"""Collectives on plain tensors, with their gradients.

A tensor that all the ranks hold alike has its whole gradient on each of them.
"""

import math
from collections.abc import Callable, Sequence
from typing import Any

import torch
from torch import Tensor

from nzpass import ops
from nzpass._torch import dtensors
from nzpass._torch.nodes import check
from nzpass.distributed.shards import coordinate_of, layout_of


class _Linear(torch.autograd.Function):
    @staticmethod
    def forward(ctx: Any, local: Tensor, forward: Callable[..., Any], backward: Any) -> Tensor:
        ctx.transposed = backward
        return forward(local)

    @staticmethod
    def backward(ctx: Any, grad: Tensor) -> tuple[Tensor, None, None]:  # type: ignore[override]
        return ctx.transposed(grad), None, None


class Ranks:
    """The ranks that differ from this one only along some axes of the mesh of `like`."""

    def __init__(self, like: Any, axes: Sequence[str]) -> None:
        self.like, self.axes = like, tuple(axes)
        self._numbers = [layout_of(like).axis_names.index(axis) for axis in axes]
        self.shape = [layout_of(like).axis_size(axis) for axis in axes]
        self.place = tuple(coordinate_of(like)[axis] for axis in axes)

    def gather(self, local: Tensor) -> Tensor:
        """Every rank's `local`, behind one new dimension for each axis."""

        def gathered(local: Tensor) -> Tensor:
            for axis in reversed(self._numbers):
                local = dtensors.all_gather(local, self.like.device_mesh, axis)
            return local

        return _Linear.apply(local, gathered, lambda grad: grad[self.place]) if self.axes else local

    def stack(self, local: Tensor) -> Tensor:
        """Every rank's `local`, behind one new dimension."""
        return self.gather(local).reshape(math.prod(self.shape), *local.shape)

    def _all_reduce(self, local: Tensor) -> Tensor:
        for axis in self._numbers:
            local = dtensors.all_reduce(local, self.like.device_mesh, axis)
        return local

    def sum(self, local: Tensor) -> Tensor:
        return _Linear.apply(local, self._all_reduce, lambda grad: grad) if self.axes else local

    def shared(self, whole: Tensor) -> Tensor:
        """A tensor that all the ranks hold alike, for work that each does on its own part."""
        if not (self.axes and whole.requires_grad):
            return whole
        return _Linear.apply(whole, torch.clone, self._all_reduce)

    def padded(self, local: Tensor, lengths: Tensor) -> Tensor:
        """Every rank's `local`, each padded to the longest of their `lengths`, and stacked."""
        most: Any = lengths.max().item()
        check(most >= local.shape[0])
        padding = local.new_zeros(most - local.shape[0], *local.shape[1:])
        return self.stack(torch.cat([local, padding]))

    def lengths(self, local: Tensor) -> Tensor:
        return self.stack(local.new_full((), local.shape[0], dtype=torch.int64))

    def cat(self, local: Tensor, lengths: Tensor) -> Tensor:
        """Every rank's `local`, one after another."""
        padded = self.padded(local, lengths)
        return padded[torch.arange(padded.shape[1], device=local.device) < lengths[:, None]]

    def uniform(self, like: Tensor, dtype: torch.dtype) -> Tensor:
        """Random numbers from [0, 1), other ones on each rank. They are hashed from a few that
        every rank draws, so that the generators stay in step whatever the shape of `like`."""
        keys = torch.randint(2**32, (*self.shape, 4), device=like.device)[self.place]
        bits = torch.arange(like.numel(), device=like.device).view(like.shape)
        for key in keys.unbind():
            bits = ((bits ^ key) & 0xFFFFFFFF) * 0x45D9F3B & 0xFFFFFFFF
            bits = bits ^ (bits >> 16)
        digits = min(24, 1 - round(math.log2(torch.finfo(dtype).eps)))
        return ((bits >> (32 - digits)) * 2.0**-digits).to(dtype)

    def inside(self, index: Tensor, least: int, end: Any, ignored: Any, message: str) -> Tensor:
        """`index`, once no rank has a value out of range. Otherwise every rank raises."""
        outside = (index < least) | (index >= end)
        outside = outside if ignored is None else outside & (index != ignored)
        return index + none_of(self.sum(outside.sum()), message)


def none_of(faults: Tensor, message: str) -> Tensor:
    """A zero that is there only once `faults` has been found to be zero."""
    return ops.CHECK(faults.reshape(1), 0, 0, 0, message)[0]
