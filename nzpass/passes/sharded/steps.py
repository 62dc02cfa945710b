"""Traces one call of Dynamo's graph to ATen ops, on plain tensors of the global shapes."""

from collections.abc import Collection, Sequence
from typing import Any

import torch
from torch import Tensor, fx

from nzpass._torch import autograd, failures
from nzpass._torch.dtensors import FAKE, is_dtensor, is_regular, is_supported
from nzpass._torch.fakes import aten_graph, fake_call, tree_leaves
from nzpass._torch.nodes import function_of
from nzpass._torch.symbols import bound_symbols, expression, substituted
from nzpass.distributed.plans import AUTOCAST
from nzpass.passes.sharded import primitives
from nzpass.sites import stand_ins


class Whole(Exception):
    """A call needs the rows of all ranks, for the reason given."""


def counted_dim(shape: Sequence[Any], counts: Collection[Any]) -> tuple[int, int] | None:
    """The dimension that has one of `counts` in its size, and how many times the count that is."""
    first, *others = map(expression, counts)
    sizes = [expression(size).xreplace(dict.fromkeys(others, first)) for size in shape]
    found = [(dim, size / first) for dim, size in enumerate(sizes) if size.has(first)]
    if len(found) > 1 or any(not times.is_Integer for _, times in found):
        raise Whole("gives a shape that does not divide into rows")
    return (found[0][0], int(found[0][1])) if found else None


def traced(node: fx.Node, counts: Sequence[Any]) -> fx.Graph:
    """It takes `node.all_input_nodes`, and returns a flat list. All `counts` become the first."""
    fakes = [source.meta.get(FAKE, source.meta.get("val")) for source in node.all_input_nodes]
    results = tree_leaves(node.meta.get(FAKE))
    numbers = (Tensor, int, float, torch.SymInt, torch.SymFloat)
    if not stand_ins.is_op(node) or not all(isinstance(fake, numbers) for fake in fakes):
        raise Whole("is not an operation on tensors that nzpass can look into")
    if bound_symbols(node):
        raise Whole("has a size of its own that depends on the data")
    if not all(is_dtensor(each) and is_supported(each) and is_regular(each) for each in results):
        raise Whole("does not give DTensors in a layout that nzpass knows")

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
            return aten_graph(call, list(map(plain, fakes)), primitives.TABLE)
    except failures.NEEDS_A_SIZE:
        raise Whole("has to know the count") from None
