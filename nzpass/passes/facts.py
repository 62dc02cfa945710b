"""Record what is known of each count: it lies between 0 and the number of elements scanned.

    n = count(scan(mask))  ->  the same, and assert 0 <= n <= mask.numel()

The bounds go to sympy, for the passes and for Inductor, and into the graph, where they survive
export and a retrace. They assume nothing about 0 or 1, so no count causes a recompile.
"""

import operator
from typing import Any

from torch import fx

from nzpass import ops
from nzpass._torch.nodes import assert_scalar, check
from nzpass._torch.symbols import suggest_size
from nzpass.graph.builder import Builder
from nzpass.graph.sizes import same_size, value
from nzpass.graph.values import count_reads
from nzpass.passes.context import Context


def size_facts(graph: fx.Graph, context: Context) -> None:
    for scan in [node for node in graph.nodes if node.target in (ops.SCAN, ops.SCAN_RUNS)]:
        mask = value(scan.args[0])
        for count in count_reads(scan):
            suggest_size(count, mask.numel() // 2)
            build = Builder(count, before=count.next)
            if not _asserted(count, operator.ge, 0):
                _assert(build, operator.ge, count, 0)
            if not _asserted(count, operator.le, mask.numel()):
                _assert(build, operator.le, count, build.product(mask.shape))


def _asserted(count: fx.Node, comparison: Any, bound: Any) -> bool:
    return any(
        user.target is comparison
        and user.args[0] is count
        and same_size(value(user.args[1]), bound)
        and any(reader.target is assert_scalar for reader in user.users)
        for user in count.users
    )


def _assert(build: Builder, comparison: Any, count: fx.Node, bound: Any) -> None:
    holds = build.call(comparison, count, bound)
    check(value(holds))
    build.call(assert_scalar, holds, "nzpass: a count is outside its bounds")
