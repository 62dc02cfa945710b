"""Leaves long rows to Inductor where it can fuse their move with the work on them.

    f(compress(s, x))       ->  f(x[coordinates(s)])
    expand(s, f(v), base)   ->  index_put(base, coordinates(s), f(v))

One index for each row costs little beside a packed copy of it, written and read again.
"""

import math

import torch
from torch import fx

from nzpass import ops
from nzpass._torch.symbols import is_data_dependent, typical_size
from nzpass.graph.builder import Builder
from nzpass.graph.sizes import value
from nzpass.kernels.choice import back_end_for
from nzpass.passes.context import Context
from nzpass.rows.table import is_pointwise, operation

aten = torch.ops.aten

_FUSED_REDUCTIONS = ("sum", "mean", "amax", "amin", "var", "var_mean")


def fuse_long_rows(graph: fx.Graph, context: Context) -> None:
    for node in [node for node in graph.nodes if node.target in (ops.COMPRESS, ops.EXPAND)]:
        build, reads = Builder(node), node.target is ops.COMPRESS
        given = build.arguments()
        full, ndim = given["source" if reads else "base"], given["ndim"]
        fake = value(full)
        row = typical_size(math.prod(fake.shape[ndim:])) or 0
        least = back_end_for(context.options, fake.device).tuning.LONG_ROW_BYTES
        if given["dim"] or least is None or row * fake.dtype.itemsize < least:
            continue
        if is_data_dependent(fake.numel()) or 0 in map(typical_size, fake.shape):
            continue
        if reads and all(
            is_pointwise(user) or operation(user) in _FUSED_REDUCTIONS for user in node.users
        ):
            context.applied(node, "its rows are long, so the work on them reads them in place")
            build.replace(build.call(aten.index.Tensor, full, _columns(build, given["count"])))
        elif not reads and is_pointwise(values := given["values"]) and len(values.users) == 1:
            context.applied(node, "its rows are long, so the work on them writes them in place")
            columns = _columns(build, value(values).shape[0])
            build.replace(build.call(aten.index_put.default, full, columns, values))


def _columns(build: Builder, count: object) -> list[fx.Node]:
    given = build.arguments()
    shape = value(given.get("source", given.get("base"))).shape[: given["ndim"]]
    return build.columns(build.call(ops.COORDINATES, given["selection"], list(shape), count))
