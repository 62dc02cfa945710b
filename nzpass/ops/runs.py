"""scan_runs and sort, of which the unique functions are made."""

import torch
from torch import Tensor

from nzpass.ops.selection import pack, selection_size


@torch.library.custom_op("nzpass::scan_runs", mutates_args=())
def scan_runs(values: Tensor) -> Tensor:
    """The selection of the first element, and of each that differs from the one before it."""
    flat = values.reshape(-1)
    return pack(torch.cat([torch.ones_like(flat[:1], dtype=torch.bool), flat[1:] != flat[:-1]]))


@scan_runs.register_fake
def _(values: Tensor) -> Tensor:
    return values.new_empty(selection_size(values.numel()), dtype=torch.int64)


@torch.library.custom_op("nzpass::sort", mutates_args=())
def sort(values: Tensor, positions: bool) -> Tensor:
    """All the values in rising order, or their flat `positions`. It is stable, with NaN last."""
    return values.reshape(-1).sort(stable=True)[positions]


@sort.register_fake
def _(values: Tensor, positions: bool) -> Tensor:
    return values.new_empty(values.numel(), dtype=torch.int64 if positions else None)
