"""x.topk(k)  ->  _order(x, from rank 0, k)"""

import torch

from nzpass.graph.sizes import value
from nzpass.sites import ranks
from nzpass.sites.declaration import Arguments, Op, Spelled, Spelling


class TopK(Op):
    """`topk`, beside another site. Among equal values it takes the first."""

    is_companion, overloads = True, (torch.ops.aten.topk.default,)

    def obstacle(self, given: Arguments) -> str | None:
        if not given["sorted"]:
            return "the order of its results is whatever eager's algorithm leaves"
        return ranks.order_obstacle(given)

    def spell(self, build: Spelling) -> Spelled:
        source, k, dim, largest, _ = build.arguments().values()
        results = ranks.ranked(build, source, dim % value(source).dim(), 0, k, largest, True)
        return Spelled(
            results[1], ranks.like_results(build, results), "as a selection of the first ranks"
        )
