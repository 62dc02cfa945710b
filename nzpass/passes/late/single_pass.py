"""Fuses a long scan with a compress, where the tuning table says that one pass is faster.

s = scan(predicate); compress(s, x, n)  ->  s, bounded = _select(predicate, x); _trim(bounded, n)
"""

import math
import operator
from typing import Any

from torch import fx

from nzpass import ops
from nzpass._torch.ir import python_wrapper
from nzpass._torch.symbols import is_data_dependent, typical_size
from nzpass.graph.builder import Builder, erase_unused
from nzpass.graph.sizes import value
from nzpass.graph.values import Values
from nzpass.kernels.choice import back_end_for
from nzpass.ops.predicate import decode, encode, is_nonzero, sets_of
from nzpass.passes.context import Context


def fuse_single_pass(graph: fx.Graph, context: Context) -> None:
    for scan in [node for node in graph.nodes if node.target in (ops.SCAN, ops.FUSED_SCAN)]:
        arguments: Any = scan.args
        if scan.target is ops.SCAN:
            mask = value(scan.args[0])
            arguments = [scan.args[0]], encode(is_nonzero(mask.dtype)), list(mask.shape)
        least = back_end_for(context.options, value(scan).device).tuning.SINGLE_PASS_FROM
        length = math.prod(map(value, arguments[2]))
        # A kernel has to have a tile to run, so its length cannot depend on the data.
        long = least and not is_data_dependent(length) and (typical_size(length) or 0) >= least
        if long and python_wrapper() and not sets_of(decode(arguments[1])):
            _fuse(scan, arguments, context)


def _packed_by(user: fx.Node) -> tuple[fx.Node, str] | None:
    """The tensor whose elements `user` packs, and any formula that it applies to them alone."""
    if user.target not in (ops.COMPRESS, ops.COMPRESS_MAP) or value(user).dim() != 1:
        return None
    source = user.all_input_nodes[1]
    if user.target is ops.COMPRESS:
        return source, ""
    alone = user.args[1] == [source] and value(source).itemsize == value(user).itemsize
    return (source, str(user.args[3])) if alone else None


def _fuse(scan: fx.Node, arguments: Any, context: Context) -> None:
    back_end, values = back_end_for(context.options, value(scan).device), Values(scan.graph)
    tested = [values.mask(operand, scan) for operand in arguments[0]]
    for compress in list(scan.users):
        if not (packed := _packed_by(compress)) or values.epoch[scan] != values.epoch[compress]:
            continue
        if (key := values.mask(packed[0], compress)) not in tested:
            continue
        source, formula = arguments[0][tested.index(key)], packed[1]
        if not back_end.packs(list(map(value, arguments[0])), tested.index(key)):
            continue
        context.applied(scan, "one kernel scans the mask and packs the values")
        build, count = Builder(scan), compress.args[-1]
        both = build.call(ops.SELECT, *arguments, source, formula)
        selection, bounded = (build.call(operator.getitem, both, i) for i in (0, 1))
        build.replace(selection)
        build = Builder(compress)
        build.replace(build.call(ops.TRIM, bounded, selection, source, formula, count))
        erase_unused(packed[:1])
        return
