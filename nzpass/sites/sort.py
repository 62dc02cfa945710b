"""x.sort()  ->  _order(x, from rank 0, len(x)), or only as many ranks as its users take"""

import torch
from torch import fx

from nzpass._torch.symbols import bound_symbols
from nzpass.graph.builder import Builder, erase_unused
from nzpass.graph.sizes import same_size, value
from nzpass.sites import ranks
from nzpass.sites.declaration import Op, Spelled, Spelling

aten = torch.ops.aten


def _prefixes(sort: fx.Node, dim: int) -> list[fx.Node]:
    """The uses of its results, if all are slices of one length from their start."""
    uses = [user for item in sort.users for user in item.users]

    def is_prefix(use: fx.Node) -> bool:
        if use.target is not aten.slice.Tensor or bound_symbols(use):
            return False
        given, shape = Builder(use).arguments(), value(use).shape
        plain = (given["dim"] % len(shape), given["start"] or 0, given["step"]) == (dim, 0, 1)
        return plain and same_size(shape[dim], value(uses[0]).shape[dim])

    return uses if all(map(is_prefix, uses)) else []


class Sort(Op):
    """`sort` and `argsort`, beside another site. Ties keep their order."""

    is_companion, overloads = True, (aten.sort.default, aten.sort.stable)
    obstacle = staticmethod(ranks.order_obstacle)

    def spell(self, build: Spelling) -> Spelled:
        node, given = build.origin, build.arguments()
        source, dim = given["self"], given["dim"] % value(given["self"]).dim()
        uses, how = _prefixes(node, dim), (given["descending"], ranks.is_used(node, 1))
        if not uses:
            results = ranks.ranked(
                build, source, dim, 0, build.size(value(source).shape[dim]), *how
            )
            results = results if how[1] else (results[0], build.cast(results[0], torch.int64))
            return Spelled(results[0], ranks.like_results(build, results), "as a radix sort")
        # The length may be known only where it is first used.
        build.before = min(uses)
        results = ranks.ranked(build, source, dim, 0, build.size(value(uses[0]).shape[dim]), *how)
        for use in uses:
            Builder(use).replace(results[use.all_input_nodes[0].args[1] == 1])
        erase_unused(list(node.users))
        return Spelled(results[0], (), "as a selection of the first ranks")
