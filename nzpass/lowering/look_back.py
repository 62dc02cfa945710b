"""Fuses a long scan with its compress, where the tuning table says that one pass is faster.

s = scan(predicate); compress(s, x, n)  ->  s, bounded = _select(predicate, x); _trim(bounded, n)
"""

from __future__ import annotations

import operator

import torch
from torch import fx

from nzpass import ops
from nzpass._torch.graphs import is_data_dependent, typical_size
from nzpass._torch.ir import python_wrapper
from nzpass.analysis.sizes import value
from nzpass.analysis.values import epochs, is_view
from nzpass.builder import Builder
from nzpass.kernels.triton import tuning
from nzpass.ops.predicate import encode, is_nonzero


def fuse_with_compress(scan: fx.Node) -> None:
    compresses = [user for user in scan.users if user.target is ops.COMPRESS]
    if tuning.SINGLE_PASS_FROM is None or len(compresses) != 1 or not python_wrapper():
        return
    (compress,) = compresses
    source, count = compress.all_input_nodes[1], compress.args[4]
    length, epoch = value(source).numel(), epochs(scan.graph)
    # The look-back kernel has to have a tile to run, so its length cannot depend on the data.
    long_enough = (
        not is_data_dependent(length) and (typical_size(length) or 0) >= tuning.SINGLE_PASS_FROM
    )
    early = source < scan or (is_view(source) and max(source.all_input_nodes) < scan)
    if not (
        long_enough and early and value(compress).dim() == 1 and epoch[scan] == epoch[compress]
    ):
        return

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
