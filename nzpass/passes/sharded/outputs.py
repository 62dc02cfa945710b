"""Takes DTensors that AOTAutograd cannot return out of a compiled graph.

Those are slices, and ones of a data-dependent size that need a gradient. The graph returns the
shard, and the DTensor is made again outside.
"""

import functools
from collections.abc import Sequence
from dataclasses import dataclass
from typing import Any

from torch import fx

from nzpass._torch.dtensors import FAKE, from_local, is_dtensor, is_view
from nzpass._torch.symbols import is_data_dependent
from nzpass.passes.context import Context
from nzpass.sites import dtensor_dispatch


@dataclass(frozen=True)
class _Unwrapped:
    """What it takes to make a DTensor of its shard again."""

    mesh: Any
    placements: Sequence[Any]
    sharded: list[int]  # the size of any other dimension is read off the shard
    stride: Sequence[int] | None
    counted: int  # the first dimension of a data-dependent size, or 0


def _unwrapped(node: Any) -> _Unwrapped | None:
    fake: Any = node.meta.get(FAKE) if isinstance(node, fx.Node) else None
    if not is_dtensor(fake):
        return None
    counted = [d for d, size in enumerate(fake.shape) if is_data_dependent(size)]
    if not (counted or (dtensor_dispatch.may_be_view(node) and is_view(fake))):
        return None
    sharded = sorted({p.dim for p in fake.placements if p.is_shard()})
    constant = all(isinstance(stride, int) for stride in fake.stride()) and not counted
    stride = fake.stride() if constant else None
    return _Unwrapped(fake.device_mesh, fake.placements, sharded, stride, min(counted, default=0))


def return_shards(graph: fx.Graph, context: Context) -> None:
    output = graph.output_node()
    results: list[Any] = list(output.args[0])  # type: ignore[arg-type]
    unwrapped = {place: each for place, node in enumerate(results) if (each := _unwrapped(node))}
    if not unwrapped:
        return
    context.restore = functools.partial(_restored, unwrapped, len(results))
    with graph.inserting_before(output):
        for place, each in unwrapped.items():
            results += [graph.call_method("size", (results[place], d)) for d in each.sharded]
            if each.counted:  # the backward of to_local cannot compare data-dependent strides
                results[place] = graph.call_method("transpose", (results[place], 0, each.counted))
            results[place] = graph.call_method("to_local", (results[place],))
    output.args = (tuple(results),)


def _restored(unwrapped: dict[int, _Unwrapped], count: int, given: Sequence[Any]) -> list[Any]:
    results, sizes = list(given[:count]), iter(given[count:])
    for place, each in unwrapped.items():
        shard = results[place]
        if each.counted:
            shard = shard.transpose(0, each.counted).contiguous()
        shape = [next(sizes) if d in each.sharded else n for d, n in enumerate(shard.shape)]
        results[place] = from_local(shard, each.mesh, each.placements, shape, each.stride)
    return results
