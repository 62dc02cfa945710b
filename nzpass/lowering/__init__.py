"""Takes the selection primitives through Inductor. Importing this registers their lowerings."""

from torch import fx

from nzpass import ops
from nzpass.analysis.sizes import value
from nzpass.analysis.values import count_reads
from nzpass.config import Options
from nzpass.kernels.choice import kernels_for
from nzpass.lowering import bitmap, counting, primitives  # noqa: F401
from nzpass.lowering.host_reads import share_count_reads
from nzpass.lowering.kinds import OPTIONS
from nzpass.lowering.reshapes import store_before_reshapes
from nzpass.lowering.single_pass import fuse_with_compress


def prepare(graph: fx.Graph, options: Options) -> None:
    """The last edits of a forward or backward graph before Inductor lowers it."""
    store_before_reshapes(graph)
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
