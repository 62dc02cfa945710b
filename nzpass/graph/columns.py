"""Recognises indices that are columns of a `coordinates` result."""

from dataclasses import dataclass

import torch
from torch import fx

from nzpass import ops
from nzpass.graph.sizes import same_size, value
from nzpass.graph.values import is_view, strip_reshapes


@dataclass(frozen=True)
class Column:
    coordinates: fx.Node
    number: int | None  # None for a view that is not exactly one column


def column_of(index: fx.Node) -> Column | None:
    """The column that `index` holds, in order, or None if it is no view of coordinates."""
    view = root = strip_reshapes(index)[-1]
    while is_view(root):
        root = root.all_input_nodes[0]
    if root.target is not ops.COORDINATES:
        return None

    # Columns are contiguous, so a view's strides and offset tell which one it is.
    fake, (count, rank) = value(view), value(root).shape
    long = [d for d, size in enumerate(fake.shape) if not same_size(size, 1)]
    whole = len(long) == 1 and same_size(fake.shape[long[0]], count)
    if whole and fake.dtype == torch.int64 and same_size(fake.stride(long[0]), 1):
        for number in range(rank):
            if same_size(fake.storage_offset(), number * count):
                return Column(root, number)
    return Column(root, None)
