"""Takes the selection primitives through Inductor. Importing this registers their lowerings."""

import torch
from torch import fx

from nzpass import ops
from nzpass._torch.graphs import is_data_dependent
from nzpass.analysis.sizes import value
from nzpass.analysis.values import count_reads
from nzpass.config import Options
from nzpass.kernels.choice import kernels_for
from nzpass.lowering import bitmap, counting, primitives  # noqa: F401
from nzpass.lowering.host_reads import share_count_reads
from nzpass.lowering.kinds import OPTIONS
from nzpass.lowering.long_rows import fuse_long_rows
from nzpass.lowering.look_back import fuse_with_compress
from nzpass.lowering.reshapes import store_before_reshapes


def prepare(graph: fx.Graph, options: Options) -> None:
    """The last edits of a forward or backward graph before Inductor lowers it."""
    fuse_long_rows(graph)
    store_before_reshapes(graph)
    for node in graph.find_nodes(op="call_function", target=torch.ops.aten.bmm.default):
        # On the CPU, Inductor's choice of their layout asks whether a size is 1.
        if value(node).is_cpu and any(is_data_dependent(value(a).numel()) for a in node.args):
            node.target = ops.BMM
    counts = []
    for scan in [node for node in graph.nodes if node.target in ops.SCANS]:
        device = value(scan).device
        kind = kernels_for(options.kernels, device)
        if kind == "triton" or device.type != "cpu":
            counts += count_reads(scan)
        if kind == "triton" and scan.target is not ops.SCAN_RUNS:
            fuse_with_compress(scan)
    share_count_reads(graph, counts)
    for node in graph.nodes:
        if getattr(node.target, "namespace", None) == "nzpass":
            node.meta[OPTIONS] = options
