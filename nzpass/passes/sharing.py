"""Give all uses of one mask one scan and one count.

    a[x > 0] + b[x > 0]  ->  s = scan(x > 0); compress(s, a, n) + compress(s, b, n)

Masks are the same if they are computed alike from the same values. Nothing is shared across a
mutation, which may have changed a mask or what it is computed from.
"""

import torch
from torch import fx

from nzpass import ops
from nzpass._torch.nodes import in_backward
from nzpass._torch.symbols import merge_counts
from nzpass.graph.builder import Builder, erase_unused
from nzpass.graph.sizes import same_shape, value
from nzpass.graph.values import Values, count_reads, may_alias
from nzpass.passes.context import Context


def share_scans(graph: fx.Graph, context: Context) -> None:
    values = Values(graph)
    scans = [node for node in graph.nodes if node.target in (ops.SCAN, ops.SCAN_RUNS)]
    counts = [count for scan in scans for count in count_reads(scan)]
    replaced = []
    for count in counts:
        first = values.first(count)
        if first is not count and merge_counts(first, count):
            count.replace_all_uses_with(first)
            replaced += count.all_input_nodes
            graph.erase_node(count)

    last_scan_of: dict[fx.Node, fx.Node] = {}
    for scan in scans:
        first, mask = values.first(scan), scan.all_input_nodes[0]
        if first is not scan:
            scan.replace_all_uses_with(first)
            replaced.append(scan)
            if site := context.sites.pop(scan, None):
                context.sharers.setdefault(first, []).append(site)
                site.action = "shared"
                site.reason += ", with the scan of an earlier use of its mask"
        elif mask in last_scan_of:
            context.declined(scan, "a mutation since its last scan may have changed the mask")
        last_scan_of[mask] = scan
    erase_unused(replaced)
    if context.compiling:
        _share_uses(graph)


def _share_uses(graph: fx.Graph) -> None:
    """In a functional graph, a second compress is the first, a compress gives back what an expand
    has just written, and a mask's sum is its count."""
    values = Values(graph)
    for node in graph.find_nodes(op="call_function", target=ops.COMPRESS):
        first = values.first(node)
        # Two results must not be one tensor, and what a backward repeats is the partitioner's.
        private = not any(user.op == "output" or may_alias(user) for user in node.users)
        if first is not node and private and in_backward(first) == in_backward(node):
            Builder(node).replace(first)
    for node in graph.find_nodes(op="call_function", target=ops.COMPRESS):
        source = node.all_input_nodes[1]
        rereads = source.target is ops.EXPAND and (source.args[0], *source.args[3:]) == (
            node.args[0],
            *node.args[2:4],
        )
        rereads = rereads and same_shape(value(source.args[1]).shape, value(node).shape)
        if (
            rereads
            and values.epoch[source] == values.epoch[node]
            and in_backward(source) == in_backward(node)
        ):
            build = Builder(node)
            written = source.args[1]
            build.replace(
                build.call(
                    torch.ops.aten.clone.default, written, memory_format=torch.contiguous_format
                )
            )
    for scan in graph.find_nodes(op="call_function", target=ops.SCAN):
        mask = scan.all_input_nodes[0]
        for total in [user for user in mask.users if user.target is torch.ops.aten.sum.default]:
            same = values.epoch.get(total) == values.epoch[scan] and value(mask).dtype == torch.bool
            if same and value(total).dtype == torch.int64:
                if total < scan:
                    total.prepend(scan)
                build = Builder(total)
                build.replace(build.total(scan))
