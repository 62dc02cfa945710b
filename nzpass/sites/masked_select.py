"""x.masked_select(mask)  ->  compress(scan(mask), x, count), once both are broadcast"""

import math
from collections.abc import Mapping, Sequence
from typing import Any

import torch
from torch import Tensor, fx

from nzpass._torch.dynamo import Call
from nzpass.distributed.description import Operation, on_every_rank
from nzpass.graph.limits import DTYPES
from nzpass.graph.sizes import Size, broadcast_shape, broadcasts_to, same_shape, value
from nzpass.layout import rules
from nzpass.sites.declaration import Op, Spelled, Spelling, Tracing, masked_obstacle


def masked_select(input: Tensor, mask: Tensor) -> Tensor:
    """torch gives each masked_select its own count, and bounds it as if nothing broadcast."""
    shape = torch.broadcast_shapes(input.shape, mask.shape, (1,))
    # A mask keeps its count only while it stays the same tensor.
    return input.expand(shape)[mask if same_shape(mask.shape, shape) else mask.expand(shape)]


def _on_shards(input: Any, mask: Any) -> Operation:
    if mask.dtype != torch.bool:
        raise RuntimeError("masked_select: expected BoolTensor for mask")
    shape = torch.broadcast_shapes(input.shape, mask.shape, (1,))
    return on_every_rank(
        "masked_select",
        rules.masked_select,
        masked_select,
        {"input": input, "mask": mask},
        tested=["mask"],
        masked=range(input.dim()) if same_shape(input.shape, shape) else None,
    )


class MaskedSelect(Op):
    """`masked_select`, whose source and mask may broadcast."""

    spellings, substitutes = ("masked_select",), (masked_select,)
    overloads = (torch.ops.aten.masked_select.default,)
    on_shards = {"masked_select": _on_shards}
    obstacle = staticmethod(masked_obstacle)

    def applies(self, spelling: str, args: Sequence[Any], kwargs: Mapping[str, Any]) -> bool:
        return [isinstance(each, Tensor) for each in (*args, *kwargs.values())] == [True] * 2

    def trace(self, tracing: Tracing, call: Call) -> Any:
        given = call.named("input", "mask")
        input, mask = given["input"], given["mask"]
        with tracing.site(input, mask):
            if mask.dtype != torch.bool or mask.device != input.device or input.dtype not in DTYPES:
                return call.run()  # ATen's own kernel runs, or raises
            result = call.run_as(masked_select)
            length = math.prod(torch.broadcast_shapes(input.shape, mask.shape))
            return tracing.counted(result, mask, length)

    def selects(self, node: fx.Node) -> tuple[fx.Node, Size | None] | None:
        source, mask = node.all_input_nodes[0], node.all_input_nodes[-1]
        unchanged = broadcasts_to(value(source).shape, value(mask).shape)
        return (mask, value(node).shape[0]) if unchanged else None

    def spell(self, build: Spelling) -> Spelled:
        node = build.origin
        shape = broadcast_shape(*(value(argument).shape for argument in node.args)) or [1]
        source, mask = (build.broadcast(argument, shape) for argument in node.args)
        selection = build.scan(mask)
        count = build.count(selection, value(node).shape[0])
        result = build.compress(selection, source, 0, len(shape), count, [1])
        return Spelled(selection, result, "as scan and compress")
