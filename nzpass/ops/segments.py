"""The primitives on rows that lie group after group. `ends` has the end of each group's rows.

These forms call ATen. On a GPU they read nothing on the host, and take as many launches for any
number of groups.
"""

from typing import Any

import torch
from torch import Tensor

_TORCHS_GROUPS = 1024  # on a GPU, its `grouped_mm` takes fewer


@torch.library.custom_op("nzpass::segment_cumsum", mutates_args=())
def segment_cumsum(values: Tensor, groups: Tensor) -> Tensor:
    """The running sum over the rows of each run of equal `groups`, by doubling.

    The difference of two running sums over all rows would carry one group's NaN into the next.
    """
    total, step = values.to(torch.promote_types(values.dtype, torch.float32), copy=True), 1
    groups = groups.view(-1, *[1] * (values.dim() - 1))
    while step < len(values):
        same = groups[step:] == groups[:-step]
        if same.is_cpu and not same.any():
            break
        total[step:] += total[:-step].where(same, 0)
        step *= 2
    return total.to(values.dtype).contiguous()


def _cumsum_backward(ctx: Any, grad: Tensor) -> tuple[Tensor, None]:
    return segment_cumsum(grad.flip(0), ctx.saved_tensors[0].flip(0)).flip(0), None


segment_cumsum.register_fake(lambda values, groups: values.new_empty(values.shape))
segment_cumsum.register_autograd(
    _cumsum_backward, setup_context=lambda ctx, inputs, output: ctx.save_for_backward(inputs[1])
)


def suits_torch(*matrices: Tensor) -> bool:
    """Whether `grouped_mm` takes them, and on a GPU has one kernel for all groups."""
    first = matrices[0]
    if first.is_cuda and first.dtype == torch.bfloat16:
        known = torch.cuda.get_device_capability(first.device)[0] in (9, 10)
        known = known and len(matrices[1]) < _TORCHS_GROUPS
    else:
        known = first.is_cpu and first.dtype in (torch.bfloat16, torch.float32)
    sizes = (n for t in matrices for n in t.shape[1:])
    aligned = all(n and n * first.itemsize % 16 == 0 for n in sizes)
    return known and aligned and all(t.numel() and t.data_ptr() % 16 == 0 for t in matrices)


def dense(matrices: Tensor) -> Tensor:
    return matrices if matrices.mT.is_contiguous() else matrices.contiguous()


def _tiles(ends: Tensor, length: int) -> tuple[Tensor, Tensor, int]:
    """Pads each group to whole tiles. Gives each row's place, each tile's group, and their size.

    Each tile has a copy of a matrix, so there are at most three tiles for each group.
    """
    size = length // max(2 * len(ends), 1) + 1
    counts = ends.diff(prepend=ends.new_zeros(1))
    tiles = (counts + size - 1) // size
    rows = torch.arange(length, device=ends.device)
    shifts = (tiles.cumsum(0) - tiles) * size - (ends - counts)
    every = torch.arange(length // size + len(ends), device=ends.device)
    groups = torch.searchsorted(tiles.cumsum(0), every, right=True).clamp(max=len(ends) - 1)
    return rows + shifts[torch.searchsorted(ends, rows, right=True)], groups, size


def _padded(rows: Tensor, places: Tensor, groups: Tensor, size: int) -> Tensor:
    padded = rows.new_zeros(len(groups) * size, rows.shape[1]).index_copy_(0, places, rows)
    return padded.view(len(groups), size, rows.shape[1])


def multiply(rows: Tensor, matrices: Tensor, ends: Tensor) -> Tensor:
    """Each row times the matrix of its group."""
    rows, matrices = rows.contiguous(), dense(matrices)
    if suits_torch(rows, matrices):
        return torch._grouped_mm(rows, matrices, ends.int())
    places, groups, size = _tiles(ends, len(rows))
    return torch.bmm(_padded(rows, places, groups, size), matrices[groups]).flatten(0, 1)[places]


def multiply_transposed(left: Tensor, right: Tensor, ends: Tensor) -> Tensor:
    """For each group, the transpose of its rows of `left` times its rows of `right`."""
    left, right = left.contiguous(), right.contiguous()
    if left.is_cpu and suits_torch(left, right):
        return torch._grouped_mm(left.T, right, ends.int())
    tiles = _tiles(ends, len(left))
    parts = torch.bmm(_padded(left, *tiles).mT, _padded(right, *tiles))
    wide = parts.to(torch.promote_types(parts.dtype, torch.float32))
    return wide.new_zeros(len(ends), *parts.shape[1:]).index_add_(0, tiles[1], wide).to(left.dtype)


grouped_mm = torch.library.custom_op("nzpass::grouped_mm", multiply, mutates_args=())
grouped_outer = torch.library.custom_op(
    "nzpass::grouped_outer", multiply_transposed, mutates_args=()
)


def _save(ctx: Any, inputs: tuple[Tensor, ...], output: Tensor) -> None:
    ctx.save_for_backward(*inputs)


def _mm_backward(ctx: Any, grad: Tensor) -> tuple[Tensor | None, ...]:
    rows, matrices, ends = ctx.saved_tensors
    return grouped_mm(grad, matrices.mT, ends), grouped_outer(grad, rows, ends).mT, None


def _outer_backward(ctx: Any, grad: Tensor) -> tuple[Tensor | None, ...]:
    left, right, ends = ctx.saved_tensors
    return grouped_mm(right, grad.mT, ends), grouped_mm(left, grad, ends), None


grouped_mm.register_fake(
    lambda rows, matrices, ends: rows.new_empty(rows.shape[0], matrices.shape[2])
)
grouped_mm.register_autograd(_mm_backward, setup_context=_save)
grouped_outer.register_fake(lambda a, b, ends: a.new_empty(ends.shape[0], a.shape[1], b.shape[1]))
grouped_outer.register_autograd(_outer_backward, setup_context=_save)
