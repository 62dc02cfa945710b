"""x.index_add(0, index, rows)  ->  _accumulate(x, index, rows), and the same for scatter_reduce"""

import torch
from torch import fx

from nzpass import ops
from nzpass._torch import ir
from nzpass._torch.symbols import is_data_dependent
from nzpass.graph.sizes import broadcasts_to, same_shape, same_size, value
from nzpass.sites.declaration import Arguments, Op, Spelled, Spelling, real_obstacle

aten = torch.ops.aten

_DTYPES = (torch.float32, torch.float64, torch.int32, torch.int64)
_PUTS = (aten.index_put.default, aten._unsafe_index_put.default)  # as which index_add is traced


class Scatter(Op):
    """`index_add`, `scatter_add` and `scatter_reduce` of whole rows, beside another site."""

    is_companion, overloads = True, (*_PUTS, aten.scatter_add.default, aten.scatter_reduce.two)

    def is_site(self, given: Arguments) -> bool:
        base = given["self"]
        if given.node.target in _PUTS:
            index, *others = given["indices"]
            vector = (
                not others and getattr(index, "dtype", None) in _DTYPES[2:] and index.dim() == 1
            )
            # On one thread Inductor's own loop needs no atomics, and computes the rows as it goes.
            fits = vector and broadcasts_to(given["values"].shape, [*index.shape, *base.shape[1:]])
            return fits and given["accumulate"] and not ir.one_thread()
        index, source = given["index"], given["src"]
        of_rows = base.dim() > 0 and given["dim"] % base.dim() == 0 and index.dtype == torch.int64
        alike = same_shape(index.shape, source.shape) and same_shape(
            index.shape[1:], base.shape[1:]
        )
        inner = zip(index.shape[1:], index.stride()[1:], strict=True)
        repeated = all(
            same_size(n, 1) or (same_size(step, 0) and not same_size(n, 0)) for n, step in inner
        )
        return (
            of_rows
            and alike
            and repeated
            and index.dim() == base.dim()
            and given.get("reduce") != "prod"
        )

    def obstacle(self, given: Arguments) -> str | None:
        base, rows = given["self"], given["src" if "src" in given else "values"]
        if (
            base.dtype not in _DTYPES
            or rows.dtype != base.dtype
            or any(map(is_data_dependent, base.shape[1:]))
        ):
            return "there is no kernel for its rows"
        if given.get("reduce") == "mean" and not base.is_floating_point():
            return "it rounds a mean of integers"
        return real_obstacle(given)

    def spell(self, build: Spelling) -> Spelled:
        given, puts = build.arguments(), build.origin.target in _PUTS
        base, index = given["self"], given["indices"][0] if puts else given["index"]
        while value(index).dim() > 1:
            index = build.call(aten.select.int, index, -1, 0)
        shape, length = value(base).shape, value(index).shape[0]
        rows = build.broadcast(given["values" if puts else "src"], [length, *shape[1:]])
        reduction, keeps = given.get("reduce", "sum"), given.get("include_self", True)

        def combined(base: fx.Node, rows: fx.Node, width: object, how: str) -> fx.Node:
            matrices = build.reshape(base, [shape[0], width]), build.reshape(rows, [length, width])
            return build.call(ops.ACCUMULATE, matrices[0], index, matrices[1], how, keeps, puts)

        result = first = combined(
            base, rows, build.product(shape[1:]), reduction.replace("mean", "sum")
        )
        if reduction == "mean":
            own, each = (build.full([n], 1, value(base).dtype, base) for n in (shape[0], length))
            result = build.call(aten.div.Tensor, result, combined(own, each, 1, "sum"))
        result = build.laid_out(build.reshape(result, shape), value(build.origin).stride())
        return Spelled(first, result, "as rows that are combined in order")
