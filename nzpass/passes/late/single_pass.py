"""Fuses a long scan with its compress, where the tuning table says that one pass is faster.

s = scan(predicate); compress(s, x, n)  ->  s, bounded = _select(predicate, x); _trim(bounded, n)
"""

import operator

import torch
from torch import fx

from nzpass import ops
from nzpass._torch.ir import python_wrapper
from nzpass._torch.symbols import is_data_dependent, typical_size
from nzpass.graph.builder import Builder
from nzpass.graph.sizes import value
from nzpass.graph.values import epochs, is_view
from nzpass.kernels.choice import back_end_for
from nzpass.ops.predicate import encode, is_nonzero
from nzpass.passes.context import Context


def fuse_single_pass(graph: fx.Graph, context: Context) -> None:
    for scan in [node for node in graph.nodes if node.target in (ops.SCAN, ops.FUSED_SCAN)]:
        least = back_end_for(context.options, value(scan).device).tuning.SINGLE_PASS_FROM
        if least is not None and python_wrapper():
            _fuse(scan, least, context)


def _fuse(scan: fx.Node, least: int, context: Context) -> None:
    compresses = [user for user in scan.users if user.target is ops.COMPRESS]
    if len(compresses) != 1:
        return
    (compress,) = compresses
    source, count = compress.all_input_nodes[1], compress.args[4]
    length, epoch = value(source).numel(), epochs(scan.graph)
    # The look-back kernel has to have a tile to run, so its length cannot depend on the data.
    long_enough = not is_data_dependent(length) and (typical_size(length) or 0) >= least
    early = source < scan or (is_view(source) and max(source.all_input_nodes) < scan)
    if not (
        long_enough and early and value(compress).dim() == 1 and epoch[scan] == epoch[compress]
    ):
        return

    context.applied(scan, "one kernel scans the mask and packs the values")
    if scan < source:
        scan.prepend(source)
    arguments = scan.args
    if scan.target is ops.SCAN:
        mask: torch.Tensor = value(scan.args[0])
        arguments = ([scan.args[0]], encode(is_nonzero(mask.dtype)), list(mask.shape))
    build = Builder(scan)
    both = build.call(ops.SELECT, *arguments, source)
    selection, bounded = (build.call(operator.getitem, both, i) for i in (0, 1))
    build.replace(selection)
    build = Builder(compress)
    build.replace(build.call(ops.TRIM, bounded, count))
