"""How tensors are laid out on a device mesh, and which layouts each operation accepts.

This is plain data and pure functions: it needs no process group.
"""

from nzpass.layout.data import Layout
from nzpass.layout.rules import (
    SlicePlan,
    argwhere,
    bincount,
    count_nonzero,
    index,
    index_put,
    isin,
    masked_scatter,
    masked_select,
    nonzero,
    nonzero_static,
    repeat_interleave,
    slice,
    unique,
    unique_consecutive,
    where,
)

__all__ = [
    "Layout",
    "SlicePlan",
    "argwhere",
    "bincount",
    "count_nonzero",
    "index",
    "index_put",
    "isin",
    "masked_scatter",
    "masked_select",
    "nonzero",
    "nonzero_static",
    "repeat_interleave",
    "slice",
    "unique",
    "unique_consecutive",
    "where",
]
