"""On the CPU, Inductor fills part of a vector of 8-bit integers, and then reduces all of it.

For bools that come from such integers, it writes C++ that does not compile.

amin(x)  ->  amin(x.to(int32)).to(x.dtype)
"""

import operator

import torch
from torch import fx

from nzpass.graph.builder import Builder
from nzpass.graph.sizes import value
from nzpass.passes.context import Context

aten = torch.ops.aten

# A sum of bools must not wrap around to 0.
_WIDER = {torch.int8: torch.int32, torch.uint8: torch.int32, torch.bool: torch.int64}
_EXTREMES = {
    *(op.default for op in (aten.amin, aten.amax, aten.min, aten.max, aten.argmin, aten.argmax)),
    *(aten.min.dim, aten.max.dim),
}
# These convert each element to the dtype of their result first.
_TOTALS = {aten.sum.default, aten.sum.dim_IntList, aten.prod.default, aten.prod.dim_int}
_REDUCTIONS = _EXTREMES | _TOTALS


def widen_byte_reductions(graph: fx.Graph, context: Context) -> None:
    for node in [node for node in graph.nodes if node.target in _REDUCTIONS]:
        source = node.all_input_nodes[0]
        dtype = value(node if node.target in _TOTALS else source).dtype
        if dtype not in _WIDER or not value(source).is_cpu:
            continue
        build = Builder(node)
        wide = build.cast(build.cast(source, dtype), _WIDER[dtype])
        keywords = {**node.kwargs, **({"dtype": _WIDER[dtype]} if node.target in _TOTALS else {})}
        result = build.call(node.target, wide, *node.args[1:], **keywords)
        context.applied(node, "a reduction of bytes runs in wider integers")
        if isinstance(value(node), torch.Tensor):
            build.replace(build.cast(result, value(node).dtype))
        else:
            extreme, place = (build.call(operator.getitem, result, n) for n in range(2))
            build.replace([build.cast(extreme, dtype), place])
