"""_largest is amax with keepdim that gives -inf for nothing, where torch's asserts a size."""

from collections.abc import Sequence

import torch
from torch import Tensor


@torch.library.custom_op("nzpass::_largest", mutates_args=())
def largest(input: Tensor, dim: Sequence[int]) -> Tensor:
    if input.numel() == 0:
        return input.sum(list(dim), keepdim=True).fill_(-torch.inf)
    return input.amax(list(dim), keepdim=True)


@largest.register_fake
def _(input: Tensor, dim: Sequence[int]) -> Tensor:
    return input.sum(list(dim), keepdim=True)
