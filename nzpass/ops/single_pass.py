"""_select is a scan and a compress in one sweep. It comes before the count, so its result is as
long as its source, and _trim then cuts that to the count."""

from collections.abc import Sequence
from typing import Any

import torch
from torch import Tensor

from nzpass.ops.scanning import fused_scan
from nzpass.ops.selection import bits_of, selection_size


@torch.library.custom_op("nzpass::_select", mutates_args=())
def select(
    operands: Sequence[Tensor], predicate: str, shape: Sequence[int], source: Tensor
) -> tuple[Tensor, Tensor]:
    """The selection, and a flat tensor that starts with the selected elements of `source`."""
    selection = fused_scan(operands, predicate, shape)
    kept = source.reshape(-1)[bits_of(selection, source.numel())]
    return selection, torch.cat([kept, kept.new_zeros(source.numel() - len(kept))])


@select.register_fake
def _(operands: Any, predicate: str, shape: Any, source: Tensor) -> tuple[Tensor, Tensor]:
    length = source.numel()
    return source.new_empty(selection_size(length), dtype=torch.int64), source.new_empty(length)


@torch.library.custom_op("nzpass::_trim", mutates_args=())
def trim(bounded: Tensor, count: int) -> Tensor:
    return bounded[:count].clone()


@trim.register_fake
def _(bounded: Tensor, count: int) -> Tensor:
    return bounded.new_empty(count)
