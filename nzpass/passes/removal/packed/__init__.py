"""The rules for packed rows, which `sync_free` uses where the order of the rows matters.

    x[mask].cumsum(0)[-1]  ->  compress_static(scan(mask), x, len(mask)).cumsum(0)[count - 1]

An operation that has no rule here has the one that it has for rows in their own places.
"""

from typing import Any

import torch
from torch import fx

from nzpass._torch.fakes import tree_leaves
from nzpass._torch.symbols import expression
from nzpass.graph.overloads import is_pointwise, operation
from nzpass.graph.sizes import value
from nzpass.passes.removal import reductions, rules
from nzpass.passes.removal.packed import moves, orders, primitives
from nzpass.passes.removal.packed.draft import Packed

_ALONG = moves.ALONG | orders.ALONG


def rewritten(draft: Packed, node: fx.Node) -> Any:
    build, name = draft.at(node), operation(node)
    rules.require_plain(draft, node)
    if node.target in primitives.RULES:
        return primitives.RULES[node.target](draft, node)
    if name in ("select", "slice") and primitives.is_selection(node.args[0]):
        return draft.same_call(node)
    if name == "iota" and not any(draft.region.has(value(n)) for n in node.kwargs.values()):
        return draft.same_call(node)
    if name in moves.RULES:
        return moves.RULES[name](draft, node)
    if name in _ALONG:
        inputs = list(map(value, node.all_input_nodes))
        tensors = [t for t in tree_leaves([inputs, value(node)]) if isinstance(t, torch.Tensor)]
        alike = [t for t in tensors if t.dim() == max(each.dim() for each in tensors)]
        along = reductions.acted_on(build.arguments(), alike[0].dim())
        if any(map(draft.region.has, inputs)) or any(
            d in draft.region.dims(t) for t in alike for d in along
        ):
            return _ALONG[name](draft, node)
        return draft.same_call(node)
    if is_pointwise(node):
        _require_one_bound(draft, node)
    return rules.rewritten(draft, node)


def _require_one_bound(draft: Packed, node: fx.Node) -> None:
    """The program may have asserted that two sizes are equal, whose bounds are not."""
    shapes = [getattr(value(n), "shape", ()) for n in (node, *node.all_input_nodes)]
    for back in range(1, len(shapes[0]) + 1):
        sizes = {expression(shape[-back]) for shape in shapes if len(shape) >= back} - {1}
        if len({draft.bound(size) if draft.region.has(size) else size for size in sizes}) > 1:
            raise draft.refuse("its count is compared with another")
