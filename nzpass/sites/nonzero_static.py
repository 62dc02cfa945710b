"""mask.nonzero_static(size=n)  ->  coordinates_static(scan(mask), mask.shape, n, fill)"""

import torch

from nzpass import ops
from nzpass.distributed.description import replicated
from nzpass.graph.sizes import is_contiguous, value
from nzpass.sites.declaration import Op, Spelled, Spelling


class NonzeroStatic(Op):
    """`nonzero_static`. The host reads no count."""

    spellings, sized = ("nonzero_static",), False
    overloads = (torch.ops.aten.nonzero_static.default,)
    on_shards = {"nonzero_static": replicated("nonzero_static", "input", tested=["input"])}

    def spell(self, build: Spelling) -> Spelled:
        given = build.arguments()
        selection, shape = build.scan(given["self"]), list(value(given["self"]).shape)
        result = build.call(
            ops.COORDINATES_STATIC, selection, shape, given["size"], given["fill_value"]
        )
        if is_contiguous(value(build.origin)):
            result = build.contiguous(result)
        return Spelled(selection, result, "as scan and coordinates")
