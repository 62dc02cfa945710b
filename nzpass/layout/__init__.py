"""How tensors are laid out on a device mesh, and which layouts each operation accepts.

This is plain data and pure functions: it needs no process group.
"""

from nzpass.layout.data import Layout
from nzpass.layout.rules import (
    SlicePlan,
    argwhere,
    index,
    index_put,
    isin,
    masked_select,
    nonzero,
    slice,
    where,
)

__all__ = [
    "Layout",
    "SlicePlan",
    "argwhere",
    "index",
    "index_put",
    "isin",
    "masked_select",
    "nonzero",
    "slice",
    "where",
]
