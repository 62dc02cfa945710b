"""Takes DTensors that AOTAutograd cannot return out of a compiled graph.

Those are slices, and ones of a data-dependent size that need a gradient. The graph returns the
shard, and the DTensor is made again outside.
"""

from __future__ import annotations

from collections.abc import Callable
from typing import Any

from torch import fx

from nzpass._torch.dtensors import FAKE, from_local, is_dtensor, is_view
from nzpass._torch.graphs import is_data_dependent
from nzpass.distributed import operations


def return_shards(module: fx.GraphModule) -> Callable[[Callable[..., Any]], Callable[..., Any]]:
    """Edits the outputs of `module`. Returns what gives its compiled form the old outputs."""
    output = module.graph.output_node()
    results: list[Any] = list(output.args[0])  # type: ignore[arg-type]
    unwrapped, counted = {}, {}
    for place, node in enumerate(results):
        fake: Any = node.meta.get(FAKE) if isinstance(node, fx.Node) else None
        if not is_dtensor(fake):
            continue
        selected = any(map(is_data_dependent, fake.shape))
        if selected or (operations.name_of(node) in ("getitem", "narrow") and is_view(fake)):
            # The size of a dimension that is not sharded is read off the shard.
            sharded = [p.dim for p in fake.placements if p.is_shard()]
            constant = all(isinstance(stride, int) for stride in fake.stride()) and not selected
            stride = fake.stride() if constant else None
            unwrapped[place] = fake.device_mesh, fake.placements, sorted({*sharded}), stride
            counted[place] = next((d for d, n in enumerate(fake.shape) if is_data_dependent(n)), 0)
    if not unwrapped:
        return lambda compiled: compiled

    count = len(results)
    with module.graph.inserting_before(output):
        for place, (_, _, sharded, _) in unwrapped.items():
            results += [module.graph.call_method("size", (results[place], d)) for d in sharded]
            if counted[place]:  # the backward of to_local cannot compare data-dependent strides
                swap = results[place], 0, counted[place]
                results[place] = module.graph.call_method("transpose", swap)
            results[place] = module.graph.call_method("to_local", (results[place],))
    output.args = (tuple(results),)
    module.recompile()

    def restoring(compiled: Callable[..., Any]) -> Callable[..., Any]:
        def call(*args: Any) -> list[Any]:
            results = list(compiled(*args))
            sizes = iter(results[count:])
            for place, (mesh, placements, sharded, stride) in unwrapped.items():
                if counted[place]:
                    results[place] = results[place].transpose(0, counted[place]).contiguous()
                shape = [
                    next(sizes) if d in sharded else n for d, n in enumerate(results[place].shape)
                ]
                results[place] = from_local(results[place], mesh, placements, shape, stride)
            return results[:count]

        return call

    return restoring
