"""Refuses, under `sync_free`, a graph that still reads a size on the host."""

import torch
from torch import fx

from nzpass._torch.nodes import location
from nzpass._torch.symbols import bound_symbols
from nzpass.config import SYNC_FREE_FIX
from nzpass.errors import UnsupportedError
from nzpass.graph.sizes import value
from nzpass.passes.context import Context


def require_sync_free(graph: fx.Graph, context: Context) -> None:
    # An outer selection may be kept only because of a later, inner one.
    for node in reversed(graph.nodes):
        if bound_symbols(node) and not isinstance(value(node), torch.SymFloat):
            user, reason = context.kept.get(node, (node, "the program needs it as a number"))
            cause = f"With sync_free, nzpass cannot keep this size on the device: {reason}."
            where = location(user) if location(user).line else location(node)
            raise UnsupportedError(cause, where, SYNC_FREE_FIX)
