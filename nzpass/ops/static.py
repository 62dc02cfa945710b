"""coordinates, compress and expand for a packed length that is not the count.

They take the first selected places that fit, and pad the rest, so the host reads no count.
"""

import math
from collections.abc import Sequence
from typing import Any

import torch
from torch import Tensor

from nzpass.ops.coordinates import unwritten
from nzpass.ops.move import compressed, expanded, mask_of, register_adjoints
from nzpass.ops.selection import bits_of


@torch.library.custom_op("nzpass::coordinates_static", mutates_args=())
def coordinates_static(selection: Tensor, shape: Sequence[int], size: int, fill: int) -> Tensor:
    """What `nonzero_static` gives, with contiguous columns."""
    found = bits_of(selection, math.prod(shape)).view(tuple(shape)).nonzero()[:size]
    result = unwritten(selection, shape, size).fill_(fill)
    result[: len(found)] = found
    return result


coordinates_static.register_fake(lambda *arguments: unwritten(*arguments[:3]))


def _first(selection: Tensor, full: Tensor, dim: int, ndim: int, size: int) -> tuple[Any, int]:
    """The subscript of `full` that picks up to `size` selected places, and their number."""
    mask = mask_of(selection, full, dim, ndim)
    mask = mask & (mask.flatten().cumsum(0).view_as(mask) <= size)
    return (*[slice(None)] * dim, mask), int(mask.count_nonzero())


@torch.library.custom_op("nzpass::compress_static", mutates_args=())
def compress_static(selection: Tensor, source: Tensor, dim: int, ndim: int, size: int) -> Tensor:
    """`size` elements or rows: the selected ones, and then zeros."""
    key, count = _first(selection, source, dim, ndim, size)
    result = compressed(selection, source, dim, ndim, size).zero_()
    result.narrow(dim, 0, count).copy_(source[key])
    return result


compress_static.register_fake(compressed)


@torch.library.custom_op("nzpass::expand_static", mutates_args=())
def expand_static(selection: Tensor, values: Tensor, base: Tensor, dim: int, ndim: int) -> Tensor:
    """A copy of `base` with `values` in the selected places, until either runs out."""
    result = expanded(selection, values, base, dim, ndim).copy_(base)
    key, count = _first(selection, base, dim, ndim, values.shape[dim])
    result[key] = values.narrow(dim, 0, count)
    return result


expand_static.register_fake(expanded)


register_adjoints(compress_static, expand_static)
