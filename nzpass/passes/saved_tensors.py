"""Keeps a backward from reading memory that the caller may have changed.

Eager's `x[mask]` is a copy, so a program may write to `x` before it calls `backward()`. A compiled
backward would rather compute the selection again from `x`. So it may read only those inputs and
results that eager's backward reads too, and gets a copy of any other.
"""

import torch
from torch import fx

from nzpass._torch import autograd
from nzpass._torch.fakes import storage_of, tree_leaves
from nzpass._torch.nodes import in_backward, may_mutate
from nzpass.graph.builder import Builder
from nzpass.graph.sizes import value
from nzpass.graph.values import may_alias
from nzpass.passes.aliased_results import note_bases
from nzpass.passes.context import Context

aten = torch.ops.aten

_READ = "nzpass_read_by_eager"
_SHAPE_ONLY = (aten.sym_size.int, aten.sym_numel.default, aten.sym_stride.int)


def _storage(node: object) -> int | None:
    return storage_of(value(node))


def note_memory(joint: fx.Graph, context: Context) -> None:
    """Marks what the backward reads, and which results share memory, before any pass edits them."""
    note_bases(joint)
    read = {
        _storage(source)
        for node in joint.nodes
        if node.op == "call_function" and (in_backward(node) or autograd.is_checkpointed(node))
        if node.target not in _SHAPE_ONLY and getattr(node.target, "namespace", "") != "nzpass"
        for source in node.all_input_nodes
    }
    read -= {_storage(node.args[0]) for node in joint.nodes if may_mutate(node)}
    for node in joint.find_nodes(op="placeholder"):
        node.meta[_READ] = _storage(node) in read
    output = joint.output_node()
    output.meta[_READ] = [_storage(result) in read for result in tree_leaves(output.args)]


def needs_copy(node: fx.Node) -> bool:
    """Whether `node` is a view of an input that the backward may not read."""
    inputs = node.graph.find_nodes(op="placeholder")
    return any(_storage(node) == _storage(n) and not n.meta.get(_READ, True) for n in inputs)


def _exposed(graph: fx.Graph, context: Context) -> set[int | None]:
    """The storages of the inputs and the results that the backward may not read."""
    results, inputs = tree_leaves(graph.output_node().args), graph.find_nodes(op="placeholder")
    names, places = context.exposed
    found = *(node for node in inputs if node.name in names), *(results[p] for p in places)
    return set(map(_storage, found)) - {None}


def prefer_saving(joint: fx.Graph, context: Context) -> None:
    """Has the partitioner save what is computed from exposed memory, which is often smaller."""
    inputs = [n for n in joint.find_nodes(op="placeholder") if not n.name.startswith("tangents")]
    read = joint.output_node().meta.get(_READ, [])[: context.result_count]
    names = {node.name for node in inputs if not node.meta.get(_READ, True)}
    context.exposed = names, [place for place, is_read in enumerate(read) if not is_read]
    storages = _exposed(joint, context)
    for node in joint.nodes:
        computes = _storage(node) is not None and not (may_alias(node) or in_backward(node))
        reads = any(_storage(source) in storages for source in node.all_input_nodes)
        if computes and reads and not (may_mutate(node) or autograd.is_checkpointed(node)):
            autograd.forbid_recomputing(node)


def copy_saved_tensors(forward: fx.Graph, context: Context) -> None:
    """Saves a copy of what is exposed and was saved all the same."""
    storages, output = _exposed(forward, context), forward.output_node()
    receivers = {node.name: node for node in context.saved}
    results = list(output.args[0])  # type: ignore[arg-type]
    first_write = next(filter(may_mutate, forward.nodes), output)
    # What is saved comes last, and may be a result as well.
    for place, saved in reversed(list(enumerate(results))):
        receiver = receivers.pop(getattr(saved, "name", ""), None)
        if receiver is not None and _storage(saved) in storages:
            before = max(first_write, saved.next)
            results[place] = Builder(saved, before).call(aten.clone.default, saved)
            receiver.meta["val"] = value(results[place])
    output.args = (tuple(results),)
