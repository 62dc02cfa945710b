"""What the tracer has found out about each node of Dynamo's graph, and the order that follows."""

import contextlib
from collections import defaultdict
from collections.abc import Iterator
from dataclasses import dataclass, field
from typing import Any

import networkx
from torch import Tensor, fx

from nzpass._torch.fakes import storage_of, tree_leaves
from nzpass._torch.nodes import all_nodes, assert_scalar
from nzpass._torch.symbols import NUMBERS, bound_symbols

_KEY = "nzpass_notes"


@dataclass
class Notes:
    writes: set[int | None] = field(default_factory=set)  # storages
    overwrites: bool = False  # whether it does so without reading them
    site: bool = False
    random: bool = False
    unknown: bool = False  # whether it may have any effect
    checks: bool = False  # whether it raises for some values in its tensors
    is_loop: bool = False  # whether it is a flattened loop, which may write before it fails
    reshapes: bool = False  # whether it changes an argument's sizes in place
    equal: dict[Any, Any] = field(default_factory=dict)  # under each count, the first equal one
    mask: Any = None  # of a site: a value that only equal masks share
    tracking: bool = True  # whether gradients were enabled
    autocast: Any = None  # the state of autocast, if it is known
    called: str = ""  # the name that the program calls, which its target may no longer have


def notes(node: fx.Node) -> Notes:
    return node.meta.setdefault(_KEY, Notes())


def is_on_data(node: fx.Node) -> bool:
    """Whether it is a site, or gives a size or a number that depends on the data."""
    return notes(node).site or bool(bound_symbols(node))


def set_notes(node: fx.Node, new: Notes) -> None:
    node.meta[_KEY] = new


def fake_of(node: Any) -> Any:
    return node.meta.get("example_value", node.meta.get("val"))


@contextlib.contextmanager
def fakes_as_values(graph: fx.Graph, needed: bool = True) -> Iterator[None]:
    """Has the nodes of Dynamo's graph hold their fake values as those of an ATen graph do."""
    is_dynamos = needed and any("example_value" in node.meta for node in graph.nodes)
    for node in graph.nodes if is_dynamos else ():
        node.meta["val"] = fake_of(node)
    yield
    for node in graph.nodes if is_dynamos else ():
        if (fake := node.meta.pop("val", None)) is not None:
            node.meta["example_value"] = fake


def tensors_of(*nodes: fx.Node) -> list[Tensor]:
    return [t for node in nodes for t in tree_leaves(fake_of(node)) if isinstance(t, Tensor)]


def storages_of(*nodes: fx.Node) -> set[int | None]:
    return set(map(storage_of, tensors_of(*nodes))) - {None}


def is_setting(node: fx.Node) -> bool:
    """Whether it switches a mode, such as autocast or no_grad, for the nodes after it."""
    valued = isinstance(fake_of(node), (int, float, tuple, *NUMBERS)) or tensors_of(node)
    if node.op != "call_function" or node.target is assert_scalar or valued:
        return False
    return all(map(is_setting, node.all_input_nodes)) and not notes(node).unknown


def inner_nodes(node: fx.Node) -> list[fx.Node]:
    """The node, and those of the subgraphs that it calls."""
    owner = node.graph.owning_module
    named = (str(each.target) for each in node.all_input_nodes if each.op == "get_attr")
    parts = (part for name in named if isinstance(part := getattr(owner, name), fx.GraphModule))
    return [node, *(each for part in parts for each in all_nodes(part))]


def written_by(node: fx.Node) -> set[int | None]:
    return {storage for each in inner_nodes(node) for storage in notes(each).writes} - {None}


def written_inputs(module: fx.GraphModule) -> list[int]:
    storages = {storage for node in all_nodes(module) for storage in notes(node).writes}
    inputs = enumerate(module.graph.find_nodes(op="placeholder"))
    return [place for place, node in inputs if storages & storages_of(node)]


def writes_to_shared_input(module: fx.GraphModule) -> bool:
    """Whether an input that it writes to has its storage in common with another."""
    inputs = module.graph.find_nodes(op="placeholder")
    written = [inputs[place] for place in written_inputs(module)]
    return any(a is not b and storages_of(a) & storages_of(b) for a in written for b in inputs)


def dependencies(graph: fx.Graph, hazards: bool = False) -> networkx.DiGraph:
    """An edge to each node from its arguments, and from the last write to the memory of each.

    With `hazards`, a write also follows the earlier reads, and an unknown effect the one before.
    """
    found, writers = networkx.DiGraph(), dict[Any, fx.Node]()
    readers = defaultdict[Any, list[fx.Node]](list)
    for node in graph.nodes:
        read, written = storages_of(*node.all_input_nodes), set[Any](written_by(node))
        if hazards and any(notes(each).unknown for each in inner_nodes(node)):
            written.add("anything")
        earlier = [*node.all_input_nodes, *(writers[s] for s in read | written if s in writers)]
        for storage in written:
            earlier += readers.pop(storage, []) * hazards
            writers[storage] = node
        for storage in read - written:
            readers[storage].append(node)
        found.add_node(node)
        found.add_edges_from((each, node) for each in earlier)
    return found
