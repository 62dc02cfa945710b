"""Brings the counts and checks that are ready together to the host with one wait for the device.

    n = s[-1].item(); ...; check(t, -1, ...)  ->  both = cat([s[-1:], t[-1:]]).cpu(); n = both[0]...

A later number is ready if all that it still needs are scans, sums, views and pointwise operations,
which are moved up with it. Anything heavier stays where it is, so as not to hold its memory for
longer. Each check still raises in its own place.
"""

import operator

import torch
from torch import fx

from nzpass import ops
from nzpass._torch.nodes import OpOverload, read_scalar
from nzpass._torch.symbols import bound_symbols, typical_size
from nzpass.graph.builder import Builder, erase_unused
from nzpass.graph.sizes import same_size, value
from nzpass.graph.values import epochs, may_alias
from nzpass.kernels.choice import back_end_for
from nzpass.passes.context import Context

aten, prims = torch.ops.aten, torch.ops.prims

_MOVABLE = (
    *(*ops.SCANS, ops.SELECT, ops.TALLY, operator.getitem, aten.sym_size.int, aten.full.default),
    *(aten.sum.default, prims.convert_element_type.default),
)
_COPIED_WHOLE = 16  # numbers of one tensor, which then needs no kernel to gather them


def share_count_reads(graph: fx.Graph, context: Context) -> None:
    if not any(getattr(node.target, "namespace", "") == "nzpass" for node in graph.nodes):
        return
    epoch, waiting = epochs(graph), [node for node in graph.nodes if _waits(node, context)]
    while waiting:
        first, group = waiting[0], list[fx.Node]()
        for read in waiting:
            alike = value(read.args[0]).device == value(first.args[0]).device
            if alike and epoch[read] == epoch[first] and _move_up(read, first, group):
                group.append(read)
        waiting = [read for read in waiting if read not in group]
        if len(group) > 1:
            context.applied(first, f"{len(group)} numbers share one wait for the device")
            _read_together(group)


def _waits(node: fx.Node, context: Context) -> bool:
    checks = node.target is ops.CHECK and not context.options.sync_free
    if not (checks or (node.target is read_scalar and bound_symbols(node))):
        return False
    fake = value(node.args[0])
    queued = not fake.is_cpu or back_end_for(context.options, fake.device).asynchronous
    return queued and fake.dtype == torch.int64


def _move_up(read: fx.Node, first: fx.Node, group: list[fx.Node]) -> bool:
    """Moves all that `read` needs before `first` and the checks of its group, if it can."""
    needed, pending = set(), read.all_input_nodes[:1]
    while pending:
        node = pending.pop()
        if node in group and node.target is ops.CHECK:
            pending.append(node.all_input_nodes[0])
        elif node >= first and node not in needed:
            tags = node.target.tags if isinstance(node.target, OpOverload) else ()
            cheap = torch.Tag.pointwise in tags or may_alias(node) or node.target in _MOVABLE
            if not cheap or bound_symbols(node):
                return False
            needed.add(node)
            pending += node.all_input_nodes
    for node in sorted(needed):
        for source in node.all_input_nodes:
            node.replace_input_with(source, _unchecked(source, group))
        first.prepend(node)
    return True


def _unchecked(node: fx.Node, group: list[fx.Node]) -> fx.Node:
    return _unchecked(node.all_input_nodes[0], group) if node in group else node


def _number(read: fx.Node, group: list[fx.Node]) -> tuple[fx.Node, int | None]:
    """The vector and the place of the number that is read; or a tensor that holds it alone."""
    source = read.all_input_nodes[0]
    if read.target is ops.CHECK:
        return _unchecked(source, group), read.args[1]  # type: ignore[return-value]
    if source.target is aten.select.int and value(source.args[0]).dim() == 1:
        return source.all_input_nodes[0], source.args[2]  # type: ignore[return-value]
    return source, None


def _read_together(group: list[fx.Node]) -> None:
    build, numbers = Builder(group[0]), [_number(read, group) for read in group]
    distinct, (source, _) = list(dict.fromkeys(numbers)), numbers[0]
    length = typical_size(value(source).numel()) or _COPIED_WHOLE + 1
    short = length <= _COPIED_WHOLE and same_size(value(source).numel(), length)
    if short and all(other is source and place is not None for other, place in distinct):
        host, places = source, [place for _, place in numbers]
    else:
        parts = (n if at is None else build.call(aten.select.int, n, 0, at) for n, at in distinct)
        host, *others = (build.reshape(part, [1]) for part in parts)
        host = build.call(aten.cat.default, [host, *others]) if others else host
        places = list(map(distinct.index, numbers))
    if not value(host).is_cpu:
        host = build.call(prims.device_put.default, host, torch.device("cpu"))
    for read, place in zip(group, places, strict=True):
        build, source = Builder(read), read.all_input_nodes[0]
        if read.target is ops.CHECK:
            host = build.call(ops.CHECK, host, place, *read.args[2:])
            build.replace(build.call(ops.AFTER, source, host) if read.users else host)
        else:
            read.update_arg(0, build.call(aten.select.int, host, 0, place))
        erase_unused([source])
