"""Traces one call on DTensors to ATen ops, on plain tensors of the global shapes."""

from collections.abc import Sequence
from typing import Any

from torch import fx

from nzpass._torch import failures
from nzpass._torch.dtensors import is_dtensor, is_regular, is_supported
from nzpass._torch.fakes import tree_leaves
from nzpass._torch.symbols import bound_symbols
from nzpass.graph.notes import fake_of
from nzpass.passes import tracing
from nzpass.rows import decompositions
from nzpass.rows.ragged import NeedsAllRows
from nzpass.sites import dtensor_dispatch


def traced(node: fx.Node, counts: Sequence[Any]) -> fx.Graph:
    """A graph from `node.all_input_nodes` to a flat list. All `counts` become the first."""
    known = all(isinstance(fake_of(source), tracing.OPERANDS) for source in node.all_input_nodes)
    if not (dtensor_dispatch.is_op(node) and known):
        raise NeedsAllRows("is not an operation on tensors that nzpass can look into")
    if bound_symbols(node):
        raise NeedsAllRows("has a size of its own that depends on the data")
    if not all(
        is_dtensor(t) and is_supported(t) and is_regular(t) for t in tree_leaves(fake_of(node))
    ):
        raise NeedsAllRows("does not give DTensors in a layout that nzpass knows")
    try:
        return tracing.traced(node, decompositions.TABLE, counts)
    except failures.NEEDS_A_SIZE:
        raise NeedsAllRows("has to know the count") from None
