"""searchsorted(bounds, x)  ->  _search(bounds, x.flatten()), and the same for bucketize"""

from typing import Any

import torch

from nzpass import ops
from nzpass.graph.sizes import value
from nzpass.sites.declaration import Arguments, Op, Spelled, Spelling, real_obstacle

aten = torch.ops.aten

_DTYPES = (torch.float32, torch.float64, torch.int32, torch.int64)


def _bounds(given: dict[str, Any]) -> Any:
    return given["boundaries" if "boundaries" in given else "sorted_sequence"]


class Search(Op):
    """`searchsorted` and `bucketize` in one vector of the values' dtype, beside another site."""

    is_companion, overloads = True, (aten.searchsorted.Tensor, aten.bucketize.Tensor)

    def obstacle(self, given: Arguments) -> str | None:
        bounds, values = _bounds(given), given["self"]
        plain = given.get("sorter") is None and (given.get("side"), given["right"]) in (
            *((None, False), (None, True), ("left", False), ("right", False), ("right", True)),
        )
        if not (plain and bounds.dim() == 1 and bounds.dtype == values.dtype in _DTYPES):
            return "there is no kernel for its arguments"
        return real_obstacle(given)

    def spell(self, build: Spelling) -> Spelled:
        given, fake = build.arguments(), value(build.origin)
        right = given["right"] or given.get("side") == "right"
        found = build.call(ops.SEARCH, _bounds(given), build.flat(given["self"]), right)
        result = build.cast(build.reshape(found, fake.shape), fake.dtype)
        return Spelled(found, build.laid_out(result, fake.stride()), "as searches side by side")
