"""Traces one call of a graph from before autograd to the ATen ops that it runs."""

from collections.abc import Callable, Mapping, Sequence
from typing import Any

import torch
from torch import Tensor, fx

from nzpass._torch import autograd, dynamo
from nzpass._torch.fakes import aten_graph, fake_call, tree_leaves
from nzpass._torch.nodes import function_of
from nzpass._torch.symbols import substituted
from nzpass.graph.builder import Builder
from nzpass.graph.notes import fake_of, notes

OPERANDS = Tensor, int, float, torch.SymInt, torch.SymFloat


def plain(fake: Any, counts: Sequence[Any] = ()) -> Any:
    """A contiguous, plain tensor of a fake one's global shape. All `counts` become the first."""
    if not isinstance(fake, Tensor):
        return substituted(fake, counts)
    if dynamo.is_constant(fake):  # a tensor that is made from it would be one too, of any value
        return fake
    shape = [substituted(size, counts) for size in fake.shape]
    return fake_call(Tensor.new_empty, getattr(fake, "_local_tensor", fake), shape)


def _cosine_similarity(x1: Tensor, x2: Tensor, dim: int = 1, eps: float = 1e-8) -> Tensor:
    def unit(x: Tensor) -> Tensor:
        norm = torch.linalg.vector_norm(x, 2, dim, keepdim=True)
        return x / torch.where(norm < eps, norm - norm.detach() + eps, norm)

    common, device = torch.result_type(x1, x2), x1.device.type
    if torch.is_autocast_enabled(device) and device == "cuda":
        common = torch.promote_types(common, torch.float32)
    x1, x2 = torch.broadcast_tensors(x1.to(common), x2.to(common))
    return (unit(x1) * unit(x2)).sum(dim)


def traceable(function: Any) -> Any:
    """ATen's `cosine_similarity` clamps under no_grad, which a graph of its ops would not show."""
    spellings = torch.cosine_similarity, torch.ops.aten.cosine_similarity.default
    return _cosine_similarity if any(function is each for each in spellings) else function


def as_function(node: fx.Node, sources: Sequence[fx.Node], function: Any = None) -> Any:
    """A function from the values of `sources` to the call's results, as a flat list."""

    def call(*inputs: Any) -> list[Any]:
        given = dict(zip(sources, inputs, strict=True))
        args, kwargs = fx.map_arg((node.args, node.kwargs), given.get)
        return tree_leaves((function or traceable(function_of(node)))(*args, **kwargs))

    return call


def traced(
    node: fx.Node,
    decompositions: Mapping[Any, Callable[..., Any]],
    counts: Sequence[Any] = (),
    function: Any = None,
) -> fx.Graph:
    """A graph from the node's `operands` to a flat list. `function` may stand for its target."""
    state, sources = notes(node).autocast, operands(node)
    with autograd.autocasting(autograd.autocast_state() if state is None else state):
        fakes = [plain(fake_of(source), counts) for source in sources]
        return aten_graph(
            as_function(node, sources, function), fakes, decompositions, fake_of(node)
        )


def spell_shapes(call: fx.Node) -> None:
    """Has a call take each size of a `torch.Size` by itself."""

    def spelled(node: fx.Node) -> Any:
        shape = fake_of(node)
        sizes = isinstance(shape, tuple) and all(isinstance(n, (int, torch.SymInt)) for n in shape)
        return list(map(Builder(call, measures=False).size, shape)) if sizes else node

    call.args, call.kwargs = fx.map_arg((call.args, call.kwargs), spelled)


def operands(node: fx.Node) -> list[fx.Node]:
    """The inputs of a call, but for the subgraphs that it runs."""
    return [n for n in node.all_input_nodes if n.op != "get_attr" or fake_of(n) is not None]
