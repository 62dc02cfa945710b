"""Give every DTensor in a graph its layout, and find the operations that have a layout rule.

DTensor propagates layouts through the operations that it knows; nzpass's rules do so through the
rest. A rule's result does not depend on how its inputs are repaired, so this comes before the plan.
"""

from torch import fx

from nzpass._torch import patches
from nzpass._torch.dtensors import FAKE, fresh_fakes, is_dtensor
from nzpass._torch.dynamo import version
from nzpass._torch.fakes import fake_call, tree_leaves
from nzpass._torch.nodes import function_of, location
from nzpass.distributed.description import Operation
from nzpass.distributed.plans import Plan
from nzpass.distributed.shards import layout_of
from nzpass.errors import Error, LayoutError
from nzpass.passes.context import Context
from nzpass.report import Site
from nzpass.sites import dtensor_dispatch


def has_dtensors(graph: fx.Graph) -> bool:
    return any(is_dtensor(node.meta.get(FAKE)) for node in graph.nodes)


def propagate_layouts(graph: fx.Graph, context: Context) -> None:
    if not has_dtensors(graph):
        return
    # Dynamo leaves a value on each node. A graph that has them only on its inputs is run here.
    inputs = graph.find_nodes(op="placeholder")
    run = not any(FAKE in node.meta for node in graph.nodes if node.op.startswith("call"))
    if run:
        for node, fake in zip(inputs, fresh_fakes([n.meta.get(FAKE) for n in inputs]), strict=True):
            node.meta[FAKE] = fake

    for node in [node for node in graph.nodes if node.op in ("call_function", "call_method")]:
        args, kwargs = fx.map_arg((node.args, node.kwargs), lambda n: n.meta.get(FAKE))
        name, where = dtensor_dispatch.name_of(node), location(node)
        try:
            operation = dtensor_dispatch.describe(name, args, kwargs) if name else None
        except Error as error:
            raise error.at(where) from None
        if name and operation:
            node.op, node.target = "call_function", dtensor_dispatch.SHARDED[name]
        if run:
            with patches.applied(patches.unsharded_counts):
                node.meta[FAKE] = fake_call(function_of(node), *args, **kwargs)
        if operation:
            _require_no_lost_write(node, operation)
            tensors = dict(operation.operands)
            if results := list(filter(is_dtensor, tree_leaves(node.meta.get(FAKE)))):
                tensors["result"] = results[0]
            layouts = {role: str(layout_of(tensor)) for role, tensor in tensors.items()}
            reason = "on inputs that it replicates itself"
            site = Site(where.file, where.line, operation.name, "lowered", reason, layouts)
            context.report.sites.append(site)
            context.plans[node] = Plan(operation, site)


def _require_no_lost_write(node: fx.Node, operation: Operation) -> None:
    """A slice that cuts a sharded dimension is a view of a gathered copy, not of its input."""
    if operation.view and version(node.meta[FAKE]) != 0 and operation.needed != operation.layouts:
        raise LayoutError(
            "This slice cuts a sharded dimension, so a write to it would not reach its input.",
            location(node),
            "Clone the slice, or write to the whole tensor under a mask.",
        )
