"""Evaluate a pointwise mask inside its scan, so that no bool tensor is written.

    scan((x > t) & keep)  ->  _fused_scan([x, t, keep], "(a > b) & c")

Where the mask is also needed as a tensor, it is unpacked from the selection. That is faster than
Inductor's bool stores, and the mask cannot disagree with the selection by a rounding. So a long
mask that is only stored or counted gets a scan as well.
"""

from collections.abc import Mapping

import torch
from torch import fx

from nzpass import ops
from nzpass._torch import inductor
from nzpass._torch.nodes import in_backward
from nzpass._torch.symbols import typical_size
from nzpass.graph.builder import Builder, erase_unused
from nzpass.graph.expressions import Expression
from nzpass.graph.sizes import is_row_major, value
from nzpass.graph.values import epochs, strip_reshapes
from nzpass.kernels.choice import OPTIONS, back_end_for
from nzpass.ops.predicate import encode
from nzpass.passes.context import Context

aten = torch.ops.aten


def fuse_predicates(graph: fx.Graph, context: Context) -> None:
    if context.replaces_eager or graph.find_nodes(op="call_function", target=ops.SCAN):
        _count_masks(graph, context)
        _scan_stored_masks(graph, context)
    epoch = epochs(graph)
    # Later masks may be built from earlier ones: fusing them first frees those of a use.
    for scan in reversed(graph.find_nodes(op="call_function", target=ops.SCAN)):
        _fuse(scan, epoch, context)


@inductor.before_lowering(ops.SCAN)
def _under_stock_inductor(scan: fx.Node) -> None:
    """A stored program has plain scans, and AOTInductor compiles it without the backend."""
    if OPTIONS not in scan.meta:
        _fuse(scan, epochs(scan.graph), Context(compiling=True))


def _fuse(scan: fx.Node, epoch: Mapping[fx.Node, int], context: Context) -> None:
    chain = strip_reshapes(scan.all_input_nodes[0])
    mask = chain[-1]
    lookups = back_end_for(context.options, value(mask).device).lookups
    expression = Expression.predicate(mask, lambda node: epoch.get(node) == epoch[scan], lookups)
    if not expression.absorbed:
        if mask.op == "call_function" and value(mask).dtype == torch.bool:
            context.declined(scan, f"a scan cannot evaluate {mask.target}")
        return
    users = {user for node in chain for user in node.users} - {scan, *chain}
    if any(user.target is not aten.sym_size.int for user in users):
        if value(mask).dtype != torch.bool:
            return  # a number that is stored anyway is cheaper to read than to compute
        if not is_row_major(value(mask)):
            context.declined(scan, "the mask is also used as a tensor that is not contiguous")
            return

    build = Builder(scan, before=mask)
    operands = [_as_tensor(build, operand, mask) for operand in expression.operands]
    shape = list(value(mask).shape)
    selection = build.call(ops.FUSED_SCAN, operands, encode(expression.steps), shape)
    context.applied(scan, "the mask is evaluated inside its scan")
    if scan in context.sites:
        context.sites[selection] = context.sites.pop(scan)
    build.replace(selection)
    erase_unused(chain[:1])
    if mask.users and value(mask).dtype == torch.bool:
        unpack = Builder(mask)
        unpack.replace(unpack.call(ops.UNPACK, selection, selection.args[2]))
        erase_unused(expression.absorbed.intersection(mask.graph.nodes))


def _is_long_mask(node: fx.Node, context: Context) -> bool:
    if getattr(fake := value(node), "dtype", None) != torch.bool or in_backward(node):
        return False
    least = back_end_for(context.options, fake.device).tuning.PACKED_MASKS_FROM
    return least is not None and (typical_size(fake.numel()) or 0) >= least and is_row_major(fake)


def _count_masks(graph: fx.Graph, context: Context) -> None:
    """Takes `mask.any()` and `mask.sum()` from a scan."""
    for node in [
        node for node in graph.nodes if node.target in (aten.any.default, aten.sum.default)
    ]:
        mask, build = node.all_input_nodes[0], Builder(node)
        if _is_long_mask(mask, context) and not (node.kwargs or in_backward(node)):
            earlier = (
                u
                for u in mask.users
                if u.target is ops.SCAN and u < node and mask.op != "placeholder"
            )
            total = build.total(next(earlier, None) or build.call(ops.SCAN, mask))
            build.replace(
                total if node.target is aten.sum.default else build.call(aten.ne.Scalar, total, 0)
            )


def _scan_stored_masks(graph: fx.Graph, context: Context) -> None:
    """Gives a scan to each mask that is returned or written through another, and has none."""
    written = (node.args[1] for node in graph.find_nodes(op="call_function", target=ops.EXPAND))
    for mask in dict.fromkeys([*written, *graph.output_node().all_input_nodes]):
        if not _is_long_mask(mask, context):
            continue
        scanned = (user for alias in (mask, *mask.users) for user in alias.users)
        if (
            all(u.target is not ops.SCAN for u in scanned)
            and Expression.predicate(mask, lambda _: True).absorbed
        ):
            Builder(mask, before=mask.next).call(ops.SCAN, mask)


def _as_tensor(build: Builder, operand: fx.Node, mask: fx.Node) -> fx.Node:
    if isinstance(value(operand), torch.Tensor):
        return operand
    return build.full([], operand, torch.int64, mask)
