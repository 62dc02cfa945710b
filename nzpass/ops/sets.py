"""isin, for two tensors of one dtype."""

import torch
from torch import Tensor


@torch.library.custom_op("nzpass::isin", mutates_args=())
def isin(elements: Tensor, members: Tensor) -> Tensor:
    """Whether each element equals a member. NaN equals nothing, and -0.0 equals 0.0."""
    return torch.isin(elements, members).contiguous()


@isin.register_fake
def _(elements: Tensor, members: Tensor) -> Tensor:
    if elements.dtype != members.dtype or elements.dtype == torch.bool:
        raise RuntimeError("nzpass: isin takes two tensors of one numeric dtype")
    return elements.new_empty(elements.shape, dtype=torch.bool)
