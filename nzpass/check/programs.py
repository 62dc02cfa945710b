"""The programs of `python -m nzpass check`. Between them they run every kernel."""

from collections.abc import Callable
from typing import Any, NamedTuple

import torch
from torch import Tensor

from nzpass import ops


class Data(NamedTuple):
    """Every float is a small integer, so that a sum does not depend on its order."""

    x: Tensor
    threshold: Tensor
    mask: Tensor
    ids: Tensor
    repeats: Tensor
    rows: Tensor
    row_mask: Tensor


def sample(length: int, density: float, device: torch.device) -> Data:
    draw = torch.Generator().manual_seed(length)
    x, ids = (torch.randint(high, [length], generator=draw) for high in (100, 1000))
    threshold, rows = (
        torch.tensor(99.5 - 100 * density),
        torch.randint(9, [length // 24 + 2, 24], generator=draw),
    )
    row_mask = torch.rand(len(rows), generator=draw) < density
    parts = x.float(), threshold, x > threshold, ids, ids % 3, rows.float(), row_mask
    return Data(*(part.to(device) for part in parts))


class Program(NamedTuple):
    name: str
    function: Callable[[Data], Any]
    timed: bool = False
    options: dict[str, Any] = {}  # noqa: RUF012
    tracked: bool = False  # whether the gradient of x is compared too


def _written(d: Data) -> Tensor:
    result = d.x.clone()
    result[d.mask] = d.x[d.mask].flip(0)
    return result


def _masked_sums(d: Data) -> tuple[Tensor, ...]:
    return d.ids[d.mask].sum(), d.x.index_put((~d.mask,), d.x[~d.mask] * 2)


def _packed(d: Data) -> Tensor:
    return (d.ids[d.mask].cumsum(0) % 7).sum()


PROGRAMS = [
    Program("x[x > t]", lambda d: d.x[d.x > d.threshold], timed=True),
    Program("mask.nonzero()", lambda d: d.mask.nonzero(), timed=True),
    Program("rows[mask]", lambda d: d.rows[d.row_mask], timed=True),
    Program("x[x > t].sum()", lambda d: (d.x[d.x > d.threshold] - 50).sign().sum(), timed=True),
    Program("bincount", lambda d: d.ids.bincount(), timed=True),
    Program("repeat_interleave", lambda d: d.x.repeat_interleave(d.repeats), timed=True),
    Program("unique", lambda d: d.ids.unique(return_inverse=True, return_counts=True), timed=True),
    Program("x[mask], backward", lambda d: d.x[d.mask], tracked=True),
    Program("x[mask] * 2", lambda d: d.x[d.mask] * 2),
    Program("unique of floats", lambda d: d.x.unique(return_inverse=True)),
    Program("x[mask] = values", _written),
    Program("x[mask] *= 2, and a sum", _masked_sums),
    Program("masked_scatter", lambda d: d.rows.masked_scatter(d.row_mask[:, None], -d.rows)),
    Program(
        "other dtypes",
        lambda d: [d.x.to(t)[d.mask] for t in (torch.int8, torch.float16, torch.int64)],
    ),
    Program("transposed", lambda d: (d.rows.t()[:, d.row_mask], (d.rows.t() > 4).nonzero())),
    Program("isin", lambda d: (torch.isin(d.ids, d.ids[:2]), d.x[torch.isin(d.ids, d.ids[::3])])),
    Program("bincount with weights", lambda d: d.ids.bincount(d.x)),
    Program(
        "sort, median", lambda d: (d.x[d.mask].sort(stable=True), d.x[d.mask].median().nan_to_num())
    ),
    Program(
        "scatter_add",
        lambda d: d.ids.new_zeros(1000).scatter_add(0, d.ids[d.mask], d.repeats[d.mask]),
    ),
    Program("bucketize", lambda d: torch.bucketize(d.ids[d.mask], d.ids[:99].unique())),
    Program("cumsum in groups", lambda d: ops.SEGMENT_CUMSUM(d.x, d.repeats.cumsum(0) // 9)),
    Program("rows[mask].sum()", lambda d: d.rows[d.row_mask].sum(), options={"sync_free": True}),
    Program("sync_free", _packed, options={"sync_free": True}),
]
