"""On the CPU, finds where an extreme lies with two plain reductions.

    x.argmin(d)  ->  where((x == x.amin(d)) | x.isnan(), arange(n), n).amin(d)

Inductor's own loop carries 64-bit places beside the values, and is slower than ATen's. Here they
are floats, which fill a vector as the values do.
"""

import operator

import torch
from torch import fx
from torch.fx.experimental.symbolic_shapes import guard_or_false

from nzpass._torch.symbols import bound_symbols, typical_size
from nzpass.graph.builder import Builder
from nzpass.graph.sizes import value
from nzpass.passes.context import Context

aten = torch.ops.aten

_EXTREMES = {
    **dict.fromkeys((aten.argmin.default, aten.min.dim), aten.amin.default),
    **dict.fromkeys((aten.argmax.default, aten.max.dim), aten.amax.default),
}
_SHORTEST, _EXACT = 16, 2**24  # float32 has every integer up to that


def split_arg_reductions(graph: fx.Graph, context: Context) -> None:
    if not (context.replaces_eager or any(map(bound_symbols, graph.nodes))):
        return
    for node in [node for node in graph.nodes if node.target in _EXTREMES]:
        build = Builder(node)
        source, dim, keepdim = build.arguments().values()
        fake = value(source)
        if dim is None or not (fake.is_cpu and fake.dim() and fake.dtype == torch.float32):
            continue
        dim, length = dim % fake.dim(), fake.shape[dim]
        if (typical_size(length) or 0) < _SHORTEST or not guard_or_false(length <= _EXACT):
            continue
        source = build.stored_as_traced(source)  # both reductions have to see the very same values
        extreme = build.call(_EXTREMES[node.target], source, [dim], True)
        equal = build.call(aten.eq.Tensor, source, extreme)
        nan = build.call(aten.ne.Tensor, source, source)  # Inductor's isnan is not vectorised
        places = build.cast(build.numbers(length, source), torch.float32)
        places = build.reshape(places, [length, *[1] * (fake.dim() - dim - 1)])
        found = build.call(aten.logical_or.default, equal, nan)
        none = build.full([], float(_EXACT), torch.float32, source)
        first = build.call(
            aten.amin.default, build.call(aten.where.self, found, places, none), [dim], keepdim
        )
        index = build.cast(first, torch.int64)
        context.applied(node, "two plain reductions find the extreme and its place")
        if any(user.target is operator.getitem for user in node.users):
            build.replace(
                [extreme if keepdim else build.call(aten.squeeze.dim, extreme, dim), index]
            )
        else:
            build.replace(index)
