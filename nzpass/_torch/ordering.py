"""Keeps Inductor's scheduler from running a kernel before a check that comes first in the graph."""

from collections.abc import Sequence
from typing import Any

import sympy
from torch._inductor import ir, scheduler
from torch._inductor.virtualized import V


def wait_for_checks(nodes: Sequence[Any]) -> None:
    """A node waits for the earlier asserts on its counts, without which it may leave its buffers.

    On a GPU an index that is out of range ends the CUDA context, so a gather or a scatter there
    waits for every earlier check.
    """
    last: dict[sympy.Symbol, str] = {}
    checks: list[str] = []
    for node in nodes:
        operation, counts = node.node, scheduler.get_scheduler_node_symbol_uses(node)
        earlier = [last[count] for count in last if count in counts]
        if node.is_gpu() and _indexes(node):
            earlier += checks
        V.graph.additional_buffer_deps[node.get_name()].update(earlier)
        if isinstance(operation, ir.AssertScalar):
            last |= dict.fromkeys(operation.get_free_symbol_uses(True), operation.get_name())
        if isinstance(operation, ir.AssertScalar) or getattr(operation, "may_raise", False):
            checks.append(operation.get_name())


def _indexes(node: Any) -> bool:
    library = ir.FallbackKernel, ir.IndexPutFallback, ir.ScatterFallback
    body = getattr(node, "_body", None)
    return isinstance(node.node, library) or bool(body and body.indirect_vars)
