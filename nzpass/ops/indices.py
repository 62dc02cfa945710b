"""_broadcast_indices: broadcasting between indices whose lengths depend on the data.

Tracing assumes that a data-dependent length is not 1, and so never broadcasts it. In
`x[mask, index]` eager does, and raises IndexError where it cannot; this op does both at run time.
"""

import itertools
from collections.abc import Sequence

import torch
from torch import Tensor
from torch.fx.experimental.symbolic_shapes import statically_known_true

from nzpass._torch.symbols import is_data_dependent


@torch.library.custom_op("nzpass::_broadcast_indices", mutates_args=())
def broadcast_indices(indices: Sequence[Tensor]) -> list[Tensor]:
    shapes = [list(index.shape) for index in indices]
    for sizes in itertools.zip_longest(*map(reversed, shapes), fillvalue=1):
        if len({*sizes} - {1}) > 1:
            raise IndexError(
                "shape mismatch: indexing tensors could not be broadcast together with shapes "
                + ", ".join(map(str, shapes))
            )
    broadcast = torch.broadcast_tensors(*indices)
    return [index.clone(memory_format=torch.contiguous_format) for index in broadcast]


@broadcast_indices.register_fake
def _(indices: Sequence[Tensor]) -> list[Tensor]:
    shape: list[int | torch.SymInt] = []
    for sizes in itertools.zip_longest(*(reversed(i.shape) for i in indices), fillvalue=1):
        longer = [size for size in sizes if not statically_known_true(size == 1)] or [1]
        known = [size for size in longer if not is_data_dependent(size)]
        if known or len(longer) == 1:
            shape.insert(0, (known or longer)[0])
        else:
            shape.insert(0, torch.library.get_ctx().new_dynamic_size())
    return [index.new_empty(shape) for index in indices]
