"""Let the backward take a mask from its selection, so that training saves bits, not bytes.

    backward:  where(mask, 0, grad)  ->  where(_unpack(scan(mask)), 0, grad)

It acts only on a joint graph, and only on a mask that has a scan already.
"""

import torch
from torch import fx

from nzpass import ops
from nzpass._torch.nodes import in_backward
from nzpass.graph.builder import Builder
from nzpass.graph.sizes import same_size, value
from nzpass.graph.values import is_view, strip_reshapes
from nzpass.passes.context import Context

aten = torch.ops.aten


def save_selections(graph: fx.Graph, context: Context) -> None:
    for scan in graph.find_nodes(op="call_function", target=ops.SCAN):
        if value(scan.args[0]).dtype != torch.bool:
            continue
        for mask in _same_bits(scan.all_input_nodes[0]):
            for user in [user for user in mask.users if in_backward(user) and scan < user]:
                if user.target not in (ops.SCAN, aten.sym_size.int) and not is_view(user):
                    build = Builder(user)
                    user.replace_input_with(mask, _rebuilt(build, scan, mask))
                    context.applied(scan, "the backward unpacks the mask from its selection")


def _same_bits(scanned: fx.Node) -> list[fx.Node]:
    """The masks that are reshapes of `scanned`, or repeat each of its elements along a row."""
    masks = strip_reshapes(scanned)
    while masks[-1].target is aten.select.int and masks[-1].args[1] == -1:
        wider = masks[-1].all_input_nodes[0]
        if not same_size(value(wider).stride(-1), 0):
            break
        masks += strip_reshapes(wider)[:1]
    if masks[-1].target is aten.expand.default:
        narrower = masks[-1].all_input_nodes[0]
        masks += strip_reshapes(narrower) * same_size(
            value(narrower).numel(), value(scanned).numel()
        )
    return masks


def _rebuilt(build: Builder, scan: fx.Node, mask: fx.Node) -> fx.Node:
    scanned, shape = value(scan.args[0]), value(mask).shape
    if same_size(value(mask).numel(), scanned.numel()):
        return build.saved_mask(scan, shape)
    rows = [*shape[: scanned.dim()], *[1] * (len(shape) - scanned.dim())]
    return build.broadcast(build.saved_mask(scan, rows), shape)
