"""mask.nonzero()  ->  coordinates(scan(mask), mask.shape, count)"""

from collections.abc import Mapping, Sequence
from typing import Any

import torch
from torch import fx

from nzpass import ops
from nzpass._torch.dynamo import Call
from nzpass._torch.fakes import tree_leaves
from nzpass.distributed.description import replicated
from nzpass.graph.sizes import Size, value
from nzpass.report import hints
from nzpass.sites.declaration import Op, Spelled, Spelling, Tracing

aten = torch.ops.aten


_AS_TUPLE = (aten.nonzero_numpy.default, aten.where.default)


class Nonzero(Op):
    """`nonzero`, with or without `as_tuple`, `argwhere` and `where(condition)`."""

    spellings = ("nonzero", "argwhere", "where")
    overloads = (aten.nonzero.default, aten.argwhere.default, *_AS_TUPLE)
    on_shards = {
        name: replicated(name, "input", tested=["input"], counts=name != "where")
        for name in spellings
    }

    def applies(self, spelling: str, args: Sequence[Any], kwargs: Mapping[str, Any]) -> bool:
        return spelling != "where" or len(args) + len(kwargs) == 1

    def trace(self, tracing: Tracing, call: Call) -> Any:
        mask = call.tensors[0]
        if call.kwargs.get("out") is not None:
            with tracing.site():
                tracing.leave_to_eager("it resizes its out=", hints.NO_OUT)
        with tracing.site(mask):
            return tracing.counted(call.run(), mask, mask.numel())

    def selects(self, node: fx.Node) -> tuple[fx.Node, Size]:
        return node.all_input_nodes[0], tree_leaves(value(node))[0].shape[0]

    def spell(self, build: Spelling) -> Spelled:
        (mask, size), as_tuple = self.selects(build.origin), build.origin.target in _AS_TUPLE
        selection = build.scan(mask)
        count = build.count(selection, size)
        # As a tuple, a 0-d tensor counts as 1-d.
        shape = list(value(mask).shape) or [1] * as_tuple
        result = build.call(ops.COORDINATES, selection, shape, count)
        result = build.call(aten.unbind.int, result, 1) if as_tuple else result
        return Spelled(selection, result, "as scan and coordinates")
