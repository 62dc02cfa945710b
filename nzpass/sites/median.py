"""x.median(), x.kthvalue(k)  ->  _order(x, from that rank, 1)"""

import math
import operator

import torch
from torch.fx.experimental.symbolic_shapes import statically_known_true

from nzpass.graph.sizes import value
from nzpass.sites import ranks
from nzpass.sites.declaration import Arguments, Op, Spelled, Spelling

aten = torch.ops.aten


class Median(Op):
    """`median` of a whole tensor, and `kthvalue`, beside another site."""

    is_companion, overloads = True, (aten.median.default, aten.kthvalue.default)

    def obstacle(self, given: Arguments) -> str | None:
        source = given["self"]
        if source.dtype == torch.bool:
            return "eager refuses bool"
        if "k" in given:
            if source.dim() and not statically_known_true(
                (given["k"] >= 1) & (given["k"] <= source.shape[given["dim"]])
            ):
                return "its rank may be out of range"
        elif not (source.is_floating_point() or statically_known_true(source.numel() > 0)):
            return "integers have no median of nothing"
        return ranks.order_obstacle(given)

    def spell(self, build: Spelling) -> Spelled:
        given, how = build.arguments(), "as a selection of one rank"
        source = given["self"]
        if "k" in given:
            rank = build.arithmetic(operator.sub, given["k"], 1)
            results = ranks.ranked(
                build, source, given["dim"] % value(source).dim(), rank, 1, False, True
            )
            return Spelled(results[1], ranks.like_results(build, results), how)
        source, dtype = build.flat(source), value(source).dtype
        length = build.size(value(source).shape[0])
        rank = build.arithmetic(operator.floordiv, build.arithmetic(operator.sub, length, 1), 2)
        result = build.reshape(ranks.ranked(build, source, 0, rank, 1, False, False)[0], [])
        if dtype.is_floating_point:  # it is NaN if any value is, or if there is none
            missing = build.total(build.scan(build.call(aten.isnan.default, source)))
            some = build.call(aten.gt.Scalar, build.full([], length, torch.int64, source), 0)
            known = build.call(
                aten.logical_and.default, some, build.call(aten.eq.Scalar, missing, 0)
            )
            result = build.call(
                aten.where.self, known, result, build.full([], math.nan, dtype, source)
            )
        return Spelled(result, result, how)
