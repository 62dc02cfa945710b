"""Takes from a graph what the report draws of it."""

from collections.abc import Callable

import networkx
import torch
from torch import fx

from nzpass._torch.nodes import label
from nzpass.graph.sizes import value
from nzpass.ops.predicate import dtype_name
from nzpass.report.picture import Diagram

# A larger graph is cut to the nodes that are nearest to its sites.
MOST_NODES = 60


def _kind(node: fx.Node, is_site: bool) -> str:
    if getattr(node.target, "namespace", "") == "nzpass":
        return "primitive"
    return "site" if is_site else "other" if node.op == "call_function" else "end"


def _result(node: fx.Node) -> str:
    fake = value(node)
    if isinstance(fake, torch.Tensor):
        return f"{dtype_name(fake.dtype)}{list(fake.shape)}"
    return str(fake) if isinstance(fake, torch.SymInt) else ""


def diagram(graph: fx.Graph, is_site: Callable[[fx.Node], bool]) -> Diagram:
    flow = networkx.DiGraph(
        (source, node) for node in graph.nodes for source in node.all_input_nodes
    )
    flow.add_node(output := graph.output_node())
    used = flow.subgraph({output, *networkx.ancestors(flow, output)})
    kinds = {node: _kind(node, is_site(node)) for node in used}
    centres = [node for node in used if kinds[node] in ("site", "primitive")] or [output]
    nearest = [
        n for layer in networkx.bfs_layers(used.to_undirected(), sorted(centres)) for n in layer
    ]
    shown = sorted(nearest[:MOST_NODES])
    nodes = {n.name: (label(n) or n.name, _result(n), kinds[n]) for n in shown}
    return Diagram(nodes, sorted((a.name, b.name) for a, b in used.subgraph(shown).edges))
