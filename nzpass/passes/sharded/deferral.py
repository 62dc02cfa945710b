"""Keeps the result of `masked_scatter` sharded, which the program knows as replicated.

Pointwise work and sums give the same values in any layout, so DTensor does those on the shards.
"""

import torch
from torch import fx

from nzpass._torch.dtensors import FAKE
from nzpass._torch.dynamo import version
from nzpass._torch.nodes import may_mutate
from nzpass._torch.symbols import is_sized
from nzpass.passes.sharded.tracing import traced
from nzpass.rows.ragged import NeedsAllRows

aten = torch.ops.aten
_ANY_LAYOUT = aten.sum.default, aten.sum.dim_IntList, aten.mean.default, aten._to_copy.default


def _takes_any_layout(node: fx.Node) -> bool:
    fakes = [each.meta.get(FAKE) for each in (node, *node.all_input_nodes)]
    if not isinstance(fakes[0], torch.Tensor) or any(map(is_sized, fakes)):
        return False
    try:
        calls = [each for each in traced(node, ()).nodes if each.op == "call_function"]
    except NeedsAllRows:
        return False
    return bool(calls) and all(
        each.target in _ANY_LAYOUT
        or (torch.Tag.pointwise in getattr(each.target, "tags", ()) and not may_mutate(each))
        for each in calls
    )


def staying_sharded(result: fx.Node) -> set[fx.Node]:
    """`result` and what is computed from its shards. It is empty if it is needed whole at once."""
    staying = {result}
    for node in result.graph.nodes:
        if not staying.isdisjoint(node.all_input_nodes) and _takes_any_layout(node):
            staying.add(node)
    unwritten = all(version(node.meta[FAKE]) == 0 for node in staying)
    return staying if unwritten and staying.issuperset(result.users) else set()
