"""Give all uses of one mask one scan and one count.

    a[x > 0] + b[x > 0]  ->  s = scan(x > 0); compress(s, a, n) + compress(s, b, n)

Masks are the same if they are computed alike from the same values. Nothing is shared across a
mutation, which may have changed a mask or what it is computed from.
"""

from __future__ import annotations

from torch import fx

from nzpass import ops
from nzpass._torch.graphs import merge_counts
from nzpass.analysis.values import Values, count_reads
from nzpass.builder import erase_unused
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
