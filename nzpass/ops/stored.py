"""_stored has Inductor keep a tensor in memory, with its dimensions in a given order.

Inductor's `force_stride_order` takes an order for strides, and so misleads whatever is traced next.
"""

from collections.abc import Sequence

import torch
from torch import Tensor


def _empty(input: Tensor, order: Sequence[int]) -> Tensor:
    return torch.empty_permuted(input.shape, [*order], dtype=input.dtype, device=input.device)


@torch.library.custom_op("nzpass::_stored", mutates_args=())
def stored(input: Tensor, order: Sequence[int]) -> Tensor:
    """`order` lists the dimensions from the outermost in memory to the innermost."""
    return _empty(input, order).copy_(input)


stored.register_fake(_empty)
