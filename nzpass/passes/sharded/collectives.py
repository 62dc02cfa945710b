"""Keeps each collective in the half that traced it, so that all ranks run the same ones.

On a rank whose shard is empty, a collective's input may depend on no input or gradient. The
partitioner would then move it to the other half, or run it in both.
"""

from torch import fx

from nzpass._torch.autograd import is_checkpointed
from nzpass._torch.nodes import in_backward, keep_out_of_backward
from nzpass.passes.context import Context


def pin_collectives(graph: fx.Graph, context: Context) -> None:
    for node in graph.nodes if context.sharded else ():
        if getattr(node.target, "namespace", None) not in ("_c10d_functional", "_dtensor"):
            continue
        if in_backward(node):
            node.meta["partitioner_tag"] = "must_be_in_backward"
        elif not is_checkpointed(node):
            keep_out_of_backward(node)
