"""isin, for two tensors of one dtype."""

import torch
from torch import Tensor

from nzpass.ops.selection import require


@torch.library.custom_op("nzpass::isin", mutates_args=())
def isin(elements: Tensor, members: Tensor) -> Tensor:
    """Whether each element equals a member. NaN equals nothing, and -0.0 equals 0.0."""
    return _found(elements, members).copy_(torch.isin(elements, members.contiguous()))


@isin.register_fake
def _found(elements: Tensor, members: Tensor) -> Tensor:
    alike = (elements.dtype, elements.device) == (members.dtype, members.device)
    require(alike and elements.dtype != torch.bool, "isin takes numbers of one dtype and device")
    return elements.new_empty(elements.shape, dtype=torch.bool)
