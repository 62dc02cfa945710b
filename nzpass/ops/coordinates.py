"""coordinates: the positions of the selected elements."""

import math
from collections.abc import Sequence

import torch
from torch import Tensor

from nzpass.ops.selection import bits_of, check_count, require_selection


def unwritten(selection: Tensor, shape: Sequence[int], count: int) -> Tensor:
    require_selection(selection, shape)
    return selection.new_empty_strided((count, len(shape)), (1, count))


@torch.library.custom_op("nzpass::coordinates", mutates_args=())
def coordinates(selection: Tensor, shape: Sequence[int], count: int) -> Tensor:
    """What `nonzero` gives for a mask of `shape`: `count` rows, with contiguous columns."""
    found = bits_of(selection, math.prod(shape)).view(tuple(shape)).nonzero()
    check_count(len(found), count)
    return unwritten(selection, shape, count).copy_(found)


coordinates.register_fake(unwritten)
