"""What a graph has to do so that its frame can be replayed in eager, once the graph has failed."""

import functools
import operator
from collections.abc import Collection
from dataclasses import dataclass, field
from typing import Any

import networkx
import sympy
from torch import Tensor, fx

from nzpass._torch import dynamo
from nzpass._torch.nodes import all_nodes
from nzpass._torch.symbols import bound_symbols, is_sized, symbols_of, typical_size
from nzpass.graph.notes import (
    dependencies,
    fake_of,
    inner_nodes,
    notes,
    storages_of,
    tensors_of,
    written_by,
    written_inputs,
)
from nzpass.runtime.eager import has_plain_inputs

_SMALL = 2**16  # elements, whose copy takes less time than a compiled call


@dataclass
class Recovery:
    """What it takes to run a frame again, once its graph has failed."""

    may_fail: bool = False
    written: list[int] = field(default_factory=list)  # the places of the inputs that it writes to
    # Those that it may have written to by then, and has to restore.
    saved: list[int] = field(default_factory=list)
    # Those that take longer to copy than the graph takes, each with the nodes that write to it.
    large: dict[int, list[fx.Node]] = field(default_factory=dict)
    # The nodes that may have run by then, and whose effects cannot be undone.
    unrepeatable: list[fx.Node] = field(default_factory=list)
    on_counts: bool = False  # whether a condition on a count is among what may fail


def recovery_of(module: fx.GraphModule, conditions: Collection[sympy.Basic], own: bool) -> Recovery:
    """`conditions` are what the graph asserts of its counts, unless that is true of any.

    `own` says that stock torch.compile would have left some of it to eager.
    """
    graph, order = module.graph, dependencies(module.graph)
    asserted = {symbol for condition in conditions for symbol in symbols_of(condition)}

    def may_fail(node: fx.Node) -> bool:
        return notes(node).checks or not asserted.isdisjoint(bound_symbols(node))

    failing = [node for node in graph.nodes if any(map(may_fail, inner_nodes(node)))]
    found = Recovery(bool(failing), written_inputs(module), on_counts=bool(asserted))

    @functools.cache
    def unordered(node: fx.Node) -> set[fx.Node]:
        """What may fail after it, since Inductor keeps only the order of dependent nodes."""
        done = {node} if not notes(node).is_loop else set()
        return set(failing) - networkx.ancestors(order, node) - done if failing else set()

    unknown = (node for node in graph.nodes if any(notes(n).unknown for n in inner_nodes(node)))
    found.unrepeatable = list(filter(unordered, unknown))

    inputs, steps = graph.find_nodes(op="placeholder"), [n for n in graph.nodes if _is_call(n)]
    work = sum(_elements(t) for n in steps if not _is_view(n) for t in tensors_of(n)) * own
    for place in found.written:
        storages = storages_of(inputs[place])
        writes = [node for node in steps if written_by(node) & storages]
        if not (early := list(filter(unordered, writes))):
            continue
        if (fake := fake_of(inputs[place])).requires_grad and not fake.is_leaf:
            # They also add to the tensor's history, unless their own graph fails.
            found.unrepeatable += [node for node in early if not notes(node).is_loop]
            found.saved += [place] * any(notes(node).is_loop for node in early)
            continue
        reads = (n for n in steps if storages_of(*n.all_input_nodes) & storages and tensors_of(n))
        repeatable = all(notes(node).overwrites for node in writes) and all(
            node in writes or _is_view(node) or node > writes[-1] for node in reads
        )
        if repeatable and all(other > node for node in early for other in unordered(node)):
            continue  # eager too has done these writes, and doing them again changes nothing
        if _elements(fake_of(inputs[place])) <= max(_SMALL, work) or any(
            notes(n).is_loop for n in early
        ):
            found.saved.append(place)
        elif not repeatable:
            found.large[place] = early
    return found


def may_fail_late(module: fx.GraphModule) -> bool:
    """Whether a call uses a count, of which its decomposition may assert more than is known."""
    nodes = all_nodes(module)
    users = (node for node in nodes if tensors_of(node) and not notes(node).site)
    sized = any(is_sized(fake_of(source)) for node in users for source in node.all_input_nodes)
    return sized and not any(notes(node).unknown for node in nodes)


def _is_call(node: fx.Node) -> bool:
    return node.op.startswith("call")


def _is_view(node: fx.Node) -> bool:
    return storages_of(node) <= storages_of(*node.all_input_nodes) and not notes(node).writes


def _elements(tensor: Tensor) -> int:
    return typical_size(tensor.numel()) or 0


def _held(value: Any) -> None:
    """Keeps Dynamo from dropping an unused subscript before `keep_unused_checks` sees it."""


def hold(node: fx.Node) -> None:
    if node.target is operator.getitem and dynamo.is_outermost():
        node.graph.call_function(_held, (node,))


def release(module: fx.GraphModule) -> None:
    for node in module.graph.find_nodes(op="call_function", target=_held):
        module.graph.erase_node(node)
    module.recompile()


def can_run_in_eager(module: fx.GraphModule) -> bool:
    """Eager has no sites for DTensors, and does not notice a selection that has been altered."""
    stored = any(getattr(node.target, "namespace", "") == "nzpass" for node in all_nodes(module))
    return has_plain_inputs(module) and not stored
