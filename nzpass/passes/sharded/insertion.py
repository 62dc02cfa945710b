"""Insert the redistributes and exchanges that the plans ask for.

sharded_nonzero(x)       ->  sharded_nonzero(redistribute(x, replicated)), or of gather_bitmap(x)
sharded_getitem(x, m)    ->  gather_kept(x, m)
sharded_getitem(x, m).sum()  ->  sum_selected(x, m)
"""

import math
import operator
from collections.abc import Callable
from typing import Any

from torch import fx

from nzpass._torch.dtensors import FAKE
from nzpass._torch.dynamo import version
from nzpass._torch.fakes import fake_call
from nzpass._torch.nodes import mark_local, may_mutate
from nzpass._torch.symbols import bind_symbol, bound_symbols, is_data_dependent
from nzpass.distributed import exchanges, shards
from nzpass.distributed.plans import Plan, Route
from nzpass.distributed.shards import layout_of
from nzpass.passes.context import Context
from nzpass.passes.sharded.totals import totals_of


def insert_redistributes(graph: fx.Graph, context: Context) -> None:
    arrived: dict[Route, fx.Node] = {}
    for node, plan in context.plans.items():
        mark_local(node)
        inputs = {}
        for role, route in plan.routes.items():
            # An assignment has to write to the very tensor, so it redistributes that itself.
            written = role == "input" and may_mutate(node)
            inputs[role] = route.value if written else _follow(route, node, arrived)

        masked = plan.operation.masked
        if plan.method == "reduced":
            _reduce(node, plan, inputs)
        elif plan.method == "kept" and masked:
            node.target, node.kwargs = exchanges.gather_kept, {}
            node.args = (inputs["input"], inputs["mask"], masked.start, len(masked))
        else:
            for role, route in plan.routes.items():
                node.replace_input_with(route.value, inputs[role])


def _insert(before: fx.Node, function: Callable[..., Any], *args: Any, fake: Any = None) -> fx.Node:
    with before.graph.inserting_before(before):
        node = before.graph.call_function(function, args)
    node.meta = {
        key: before.meta[key] for key in ("stack_trace", "nn_module_stack") if key in before.meta
    }
    if fake is None:
        fake = fake_call(function, *fx.map_arg(args, lambda argument: argument.meta[FAKE]))
    node.meta[FAKE] = fake
    mark_local(node)
    return node


def _follow(route: Route, user: fx.Node, arrived: dict[Route, fx.Node]) -> fx.Node:
    """The node that holds a value at the end of a route, which is inserted once."""
    fake = route.value.meta[FAKE]
    if route not in arrived or version(fake) != 0:
        if route.bitmap:
            reduced = _follow(route._replace(bitmap=False), user, arrived)
            arrived[route] = _insert(user, exchanges.gather_bitmap, reduced)
        elif layout_of(fake) == layout_of(fake).with_dims(route.dims):
            arrived[route] = route.value
        else:
            arrived[route] = _insert(user, shards.redistribute, route.value, route.dims)
    return arrived[route]


def _reduce(node: fx.Node, plan: Plan, inputs: dict[str, fx.Node]) -> None:
    """Replaces a selection by the sums and the count that are used of it."""
    source = plan.operation.operands["input"]
    masked = plan.operation.masked or range(source.dim())
    mask = inputs.get("mask", inputs["input"])
    totals = totals_of(node, math.prod(shards.shape_of(source)[d] for d in masked))
    assert totals is not None
    replacements = {}
    for total, mean in totals.sums.items():
        summed = [axis for axis, _ in layout_of(total.meta[FAKE]).partial]
        arguments = inputs["input"], mask, masked.start, len(masked), mean, summed
        replacements[total] = _insert(
            node, exchanges.sum_selected, *arguments, fake=total.meta[FAKE]
        )

    if totals.sizes:
        (size,) = filter(is_data_dependent, node.meta[FAKE].shape)
        count = _insert(node, exchanges.count_selected, mask, fake=size)
        if symbols := bound_symbols(node):
            bind_symbol(count, *symbols)
        for user, times in {**totals.sizes, **dict.fromkeys(totals.bounds, 1)}.items():
            replacements[user] = count if times == 1 else _insert(node, operator.mul, count, times)
    else:
        for bound in totals.bounds:
            _erase_with_users(bound)
    for old, new in replacements.items():
        old.replace_all_uses_with(new)
        node.graph.erase_node(old)
    for unused in (*totals.shards, node):
        node.graph.erase_node(unused)


def _erase_with_users(node: fx.Node) -> None:
    for user in list(node.users):
        _erase_with_users(user)
    node.graph.erase_node(node)
