"""Reads the counts of scans that are ready together with one wait for the device.

    n = s[-1].item(); ...; m = t[-1].item()  ->  both = cat([s[-1:], t[-1:]]).cpu(); n, m = both

A later scan is ready if all that it still needs are views and pointwise operations, which are
moved up with it. Anything heavier stays where it is, so as not to hold its memory for longer.
"""

import operator

import torch
from torch import fx

from nzpass import ops
from nzpass._torch.nodes import OpOverload
from nzpass.graph.builder import Builder, erase_unused
from nzpass.graph.sizes import value
from nzpass.graph.values import count_reads, epochs, is_view
from nzpass.kernels.choice import back_end_for
from nzpass.passes.context import Context

aten = torch.ops.aten

_MOVABLE = (*ops.SCANS, ops.SELECT, aten.sym_size.int, aten.full.default)


def share_count_reads(graph: fx.Graph, context: Context) -> None:
    epoch, waiting = epochs(graph), []
    for node in graph.nodes:
        selected = node.target is operator.getitem and node.args[0].target is ops.SELECT
        if node.target in ops.SCANS or (selected and node.args[1] == 0):
            device = value(node).device
            if device.type != "cpu" or back_end_for(context.options, device).asynchronous:
                waiting += count_reads(node)
    waiting.sort()
    while waiting:
        first, group = waiting[0], []
        device = value(first.args[0]).device
        for count in waiting:
            needed = _still_needed(_selection(count), first)
            if needed is not None and (epoch[count], value(count.args[0]).device) == (
                epoch[first],
                device,
            ):
                for node in sorted(needed):
                    first.prepend(node)
                group.append(count)
        waiting = [count for count in waiting if count not in group]
        if len(group) > 1:
            context.applied(first, f"{len(group)} counts share one wait for the device")
            _read_together(group)


def _selection(count: fx.Node) -> fx.Node:
    return count.all_input_nodes[0].all_input_nodes[0]


def _still_needed(selection: fx.Node, before: fx.Node) -> set[fx.Node] | None:
    """The nodes to move up so that `selection` comes `before`; None if one of them cannot move."""
    needed, pending = set(), [selection]
    while pending:
        node = pending.pop()
        if node < before or node in needed:
            continue
        tags = node.target.tags if isinstance(node.target, OpOverload) else ()
        cheap = torch.Tag.pointwise in tags or is_view(node) or node.target is operator.getitem
        if not (cheap or node.target in _MOVABLE) or node.meta.get("unbacked_bindings"):
            return None
        needed.add(node)
        pending += node.all_input_nodes
    return needed


def _read_together(counts: list[fx.Node]) -> None:
    build = Builder(counts[0])
    totals = [build.call(aten.select.int, _selection(count), 0, -1) for count in counts]
    together = build.call(
        aten.cat.default, [build.call(aten.unsqueeze.default, t, 0) for t in totals]
    )
    if value(together).device.type != "cpu":
        together = build.call(torch.ops.prims.device_put.default, together, torch.device("cpu"))
    for number, count in enumerate(counts):
        own_read = count.all_input_nodes
        count.update_arg(0, Builder(count).call(aten.select.int, together, 0, number))
        erase_unused(own_read)
