"""Find the data-dependent operations. Each is a fallback until a later pass lowers it."""

import functools
import warnings

import torch
from torch import fx

from nzpass._torch.nodes import in_backward, is_local, location
from nzpass.graph.limits import device_limit
from nzpass.graph.sizes import value
from nzpass.passes.context import Context
from nzpass.report import Site
from nzpass.sites.registry import is_site, obstacle, op_name


def detect(graph: fx.Graph, context: Context) -> None:
    for node in filter(is_site, graph.nodes):
        where = location(node)
        reason = obstacle(node) or "the spell pass did not run"
        site = context.sites[node] = Site(where.file, where.line, op_name(node), "fallback", reason)
        # The report has a site on DTensors already; it needs its local part only as a fallback.
        if not in_backward(node) and not (is_local(node) and obstacle(node) is None):
            context.report.sites.append(site)
            tensors = [t for t in map(value, node.all_input_nodes) if isinstance(t, torch.Tensor)]
            if reason == device_limit(tensors):
                _warn_once(
                    f"nzpass leaves a {site.op} to stock PyTorch: {reason}.", site.file, site.line
                )


@functools.cache
def _warn_once(message: str, file: str, line: int) -> None:
    warnings.warn_explicit(message, UserWarning, file, line)
