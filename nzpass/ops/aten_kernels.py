"""ATen's own kernels, for calls at which tracing or Inductor would have to know a size."""

import torch
import torch.nn.functional as F
from torch import Tensor
from torch.fx.experimental.symbolic_shapes import statically_known_true


def like_query(query: Tensor, value: Tensor) -> Tensor:
    """The fused kernels lay their result out as the query is, and code may view it as such."""
    same = statically_known_true(query.shape[-1] == value.shape[-1])
    return torch.empty_like(query) if same else query.new_empty(*query.shape[:-1], value.shape[-1])


@torch.library.custom_op("nzpass::_attention", mutates_args=())
def attention(
    query: Tensor,
    key: Tensor,
    value: Tensor,
    mask: Tensor | None,
    is_causal: bool,
    scale: float | None,
) -> Tensor:
    result = F.scaled_dot_product_attention(
        query, key, value, mask, is_causal=is_causal, scale=scale
    )
    wanted = like_query(query, value)
    return result if result.stride() == wanted.stride() else wanted.copy_(result)


attention.register_fake(lambda query, key, value, *rest: like_query(query, value))


@torch.library.custom_op("nzpass::_bmm", mutates_args=())
def bmm(a: Tensor, b: Tensor) -> Tensor:
    return torch.bmm(a, b)


bmm.register_fake(torch.bmm)
