"""Runs all rounds of a loop at once, in the segmented layout.

    begin; ...the calls of one round...; end    ->    one call, on the rows of all groups

That call is opaque to the later passes over Dynamo's graph. AOTAutograd traces through it, and its
sorts, selections and sums become sites like any other.
"""

import operator
from typing import Any

import networkx
from torch import fx

from nzpass._torch import dynamo
from nzpass._torch.symbols import forget_asserts_on
from nzpass.graph import markers
from nzpass.graph.builder import Builder
from nzpass.graph.notes import (
    Notes,
    dependencies,
    fake_of,
    fakes_as_values,
    notes,
    set_notes,
    storages_of,
    tensors_of,
    written_by,
)
from nzpass.passes.context import Context
from nzpass.passes.flattening.program import run_rounds
from nzpass.passes.flattening.region import Region
from nzpass.report import Location
from nzpass.rows.interpreter import NoRule


class Unflattened(Exception):
    """The graph cannot be compiled, and has to be traced again with a loop as it is written."""

    def __init__(self, loop: Location, cause: NoRule) -> None:
        self.loop, self.cause = loop, cause


def flatten_loops(graph: fx.Graph, context: Context) -> None:
    begins = graph.find_nodes(op="call_function", target=markers.begin)
    uses: list[tuple[fx.Node, fx.Node]] = []
    with fakes_as_values(graph, bool(begins)):
        for begin in begins:
            body = markers.body_of(begin)
            try:
                uses += _flatten(Region(begin, context), context)
            except NoRule as cause:
                raise Unflattened(Location(body.file, body.line), cause) from None
    _return_activity(graph, uses, context)


def _flatten(region: Region, context: Context) -> list[tuple[fx.Node, fx.Node]]:
    """Gives each stack of the weights of a ModuleList, after a node that says which are used."""
    program, end, begin = region.program(), region.end, region.begin
    _require_one_backward(region)
    context.applied(begin, "all rounds of this loop run at once, on the rows of every group")
    found = notes(begin)
    set_notes(
        end,
        Notes(
            region.written,
            site=True,
            checks=True,
            is_loop=True,
            tracking=found.tracking,
            autocast=found.autocast,
        ),
    )
    fakes = [
        *fake_of(end),
        *program.try_on_fakes([fake_of(node) for node in region.inputs], found.tracking),
    ]
    end.target, end.args = run_rounds, (program.filed(), region.inputs)
    end.meta |= {"val": fakes, "example_value": fakes, "stack_trace": begin.meta.get("stack_trace")}
    for node in reversed(region.nodes):
        node.graph.erase_node(node)
    for symbol in region.symbols:
        forget_asserts_on(dynamo.shape_env(), symbol)
    build, first = Builder(end, before=end.next), len(fakes) - len(region.stacks)
    return [
        (build.insert(operator.getitem, (end, place), {}, fakes[place]), stack)
        for place, stack in enumerate(region.stacks, first)
    ]


def _require_one_backward(region: Region) -> None:
    """The loop is one node to autograd, so all that it computes has to feed the same results."""
    graph, end = region.end.graph, region.end
    writes = {s: n for n in region.nodes for s in written_by(n) & region.written}
    order, output = dependencies(graph), graph.output_node()
    inputs = storages_of(*graph.find_nodes(op="placeholder"))
    tracked = {
        node
        for node in graph.nodes
        if any(
            t.requires_grad
            for t in tensors_of(node, *[s for s in node.all_input_nodes if written_by(node)])
        )
    }
    flow = order.subgraph(node for node in tracked if node is not end)

    def fed(node: fx.Node) -> frozenset[fx.Node]:
        later = (node, *networkx.descendants(flow, node))
        return frozenset(n for n in later if order.has_edge(n, output) or written_by(n) & inputs)

    sets = {fed(node) for node in (*end.users, *writes.values()) if node in flow} - {frozenset()}
    if len(sets) > 1:
        raise NoRule(region.begin, "its results may each get a backward of their own")


def _return_activity(
    graph: fx.Graph, uses: list[tuple[fx.Node, fx.Node]], context: Context
) -> None:
    """Adds to the results which members have run, since the others' weights get no gradient."""
    output, inputs = graph.output_node(), graph.find_nodes(op="placeholder")
    stacks = {stack for _, stack in uses}
    for active, stack in uses if context.compiling else ():
        weights: Any = stack.args[0]
        own = (w in inputs and fake_of(w).requires_grad and stacks >= {*w.users} for w in weights)
        if all(own) and notes(stack).tracking:
            output.args = ((*output.args[0], active),)  # type: ignore[misc]
            context.members.append(list(map(inputs.index, weights)))
