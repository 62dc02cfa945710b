"""Traces one call of Dynamo's graph to ATen ops, on plain tensors of the global shapes."""

from collections.abc import Sequence
from typing import Any

import torch
from torch import Tensor, fx

from nzpass._torch import autograd, failures
from nzpass._torch.dtensors import FAKE, is_dtensor, is_regular, is_supported
from nzpass._torch.fakes import aten_graph, fake_call, tree_leaves
from nzpass._torch.nodes import function_of
from nzpass._torch.symbols import bound_symbols, substituted
from nzpass.distributed.plans import AUTOCAST
from nzpass.passes.sharded import decompositions
from nzpass.rows.ragged import NeedsAllRows
from nzpass.sites import dtensor_dispatch


def traced(node: fx.Node, counts: Sequence[Any]) -> fx.Graph:
    """A graph from `node.all_input_nodes` to a flat list. All `counts` become the first."""
    fakes = [source.meta.get(FAKE, source.meta.get("val")) for source in node.all_input_nodes]
    results = tree_leaves(node.meta.get(FAKE))
    numbers = (Tensor, int, float, torch.SymInt, torch.SymFloat)
    if not dtensor_dispatch.is_op(node) or not all(isinstance(fake, numbers) for fake in fakes):
        raise NeedsAllRows("is not an operation on tensors that nzpass can look into")
    if bound_symbols(node):
        raise NeedsAllRows("has a size of its own that depends on the data")
    if not all(is_dtensor(each) and is_supported(each) and is_regular(each) for each in results):
        raise NeedsAllRows("does not give DTensors in a layout that nzpass knows")

    def plain(fake: Any) -> Any:
        if not isinstance(fake, Tensor):
            return substituted(fake, counts)
        shape = [substituted(size, counts) for size in fake.shape]
        return fake_call(Tensor.new_empty, getattr(fake, "_local_tensor", fake), shape)

    def call(*inputs: Any) -> list[Any]:
        given = dict(zip(node.all_input_nodes, inputs, strict=True))
        args, kwargs = fx.map_arg((node.args, node.kwargs), given.__getitem__)
        return tree_leaves(function_of(node)(*args, **kwargs))

    try:
        with autograd.autocasting(node.meta.get(AUTOCAST, autograd.autocast_state())):
            return aten_graph(call, list(map(plain, fakes)), decompositions.TABLE)
    except failures.NEEDS_A_SIZE:
        raise NeedsAllRows("has to know the count") from None
