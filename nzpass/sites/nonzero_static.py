"""mask.nonzero_static(size=n)  ->  coordinates_static(scan(mask), mask.shape, n, fill)"""

import functools
from typing import Any

import torch

from nzpass import ops
from nzpass.distributed.description import Operation, on_every_rank
from nzpass.graph.sizes import is_contiguous, value
from nzpass.layout import rules
from nzpass.sites.declaration import Op, Spelled, Spelling


def _on_shards(input: Any, **kwargs: Any) -> Operation:
    run, operands = functools.partial(torch.nonzero_static, **kwargs), {"input": input}
    return on_every_rank("nonzero_static", rules.nonzero_static, run, operands, tested=["input"])


class NonzeroStatic(Op):
    """`nonzero_static`. The host reads no count."""

    spellings, sized = ("nonzero_static",), False
    overloads = (torch.ops.aten.nonzero_static.default,)
    on_shards = {"nonzero_static": _on_shards}

    def spell(self, build: Spelling) -> Spelled:
        given = build.arguments()
        selection, shape = build.scan(given["self"]), list(value(given["self"]).shape)
        result = build.call(
            ops.COORDINATES_STATIC, selection, shape, given["size"], given["fill_value"]
        )
        if is_contiguous(value(build.origin)):
            result = build.contiguous(result)
        return Spelled(selection, result, "as scan and coordinates")
