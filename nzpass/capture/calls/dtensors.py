"""Traces the sites on DTensors, and the calls that take their results."""

from __future__ import annotations

import math
from collections.abc import Callable
from typing import TYPE_CHECKING, Any

from torch import SymInt

from nzpass._torch import dynamo, failures, frames
from nzpass._torch.dtensors import is_dtensor, is_supported
from nzpass._torch.fakes import tree_leaves
from nzpass._torch.nodes import SHAPE_READS, function_of, may_mutate
from nzpass.graph import any_count
from nzpass.graph.notes import notes
from nzpass.sites import dtensor_dispatch, registry, subscripts
from nzpass.sites.quantile import quantile

if TYPE_CHECKING:
    from nzpass.capture.calls.tracer import Tracer


def dispatch_site(tracer: Tracer, call: dynamo.Call, rest: Callable[[], Any]) -> Any:
    name = str(dtensor_dispatch.name_of(call.node))
    with tracer.site():
        operation = dtensor_dispatch.describe(name, call.args, call.kwargs)
    if not operation:
        return rest()
    tracer.sharded = call.is_sharded_site = True
    frames.keep_compiling()
    operands = list(operation.operands.values())
    if (operation.masked or operation.assigned) and (mask := call.node_of(operands[1])):
        notes(call.node).mask = tracer.counts.identity(mask)
    with tracer.site():
        result = call.run_as(dtensor_dispatch.SHARDED[name])
        if dims := operation.masked:
            tracer.counted(result, operands[1], math.prod(operands[0].shape[d] for d in dims))
        return result


def after_site(tracer: Tracer, call: dynamo.Call, rest: Callable[[], Any]) -> Any:
    """Traces a call with a count on replicas, if DTensor cannot trace it on its shards."""
    node, name = call.node, call.spelling or call.name
    if may_mutate(node) or not dtensor_dispatch.is_op(node) or name in SHAPE_READS:
        return rest()
    if name == "quantile" and registry.of_call(name, call.args, call.kwargs):
        return call.run_as(dtensor_dispatch.on_replicas(quantile, name))
    own = call.tensors[0].is_floating_point() and any_count.FUNCTIONS.get(call.spelling)
    at_counts = call.spelling == "getitem" and subscripts.counted_places(*call.args)
    function = subscripts.read_at_counts if at_counts else own or function_of(node)
    # A view on replicas is of a copy, so a write to it or to its source would be lost.
    written = call.stack_trace in tracer.restrictions.views
    needs_view = written or _is_traceable_view(call)
    # DTensor's gradient of a mean squared error divides by the size of the shard.
    if needs_view or not (tracer.restrictions.replicating or name == "mse_loss"):
        try:
            result = rest()
            if all(map(is_supported, filter(is_dtensor, tree_leaves(result)))):
                return result
        except (RuntimeError, TypeError) as error:
            if not any(isinstance(c, failures.OF_DTENSOR) for c in failures.causes(error)):
                raise
    result = call.run_as(replicated := dtensor_dispatch.on_replicas(function, name))
    if replicated.aliases and written:
        tracer.leave_to_python("DTensor cannot trace this view, and it is written to", "")
    if replicated.aliases:
        tracer.eager_calls.watch_writes(call, [call.tensors[0], *tree_leaves(result)])
    return result


def _is_traceable_view(call: dynamo.Call) -> bool:
    """Whether it takes a view that DTensor can trace, whatever the count."""
    if call.spelling == "getitem":
        kinds = int, SymInt, slice, type(None), type(...)
        return all(isinstance(part, kinds) for part in subscripts.parts_of(call.args[1]))
    return call.spelling in ("select", "squeeze")


def without_count(tracer: Tracer, call: dynamo.Call, rest: Callable[[], Any]) -> Any:
    """DTensor may fail to hash a dynamic length, such as a count becomes after a graph break."""
    try:
        return rest()
    except (RuntimeError, TypeError) as error:
        if tracer.may_break and any(map(failures.hashed_a_size, failures.causes(error))):
            dynamo.break_graph(f"DTensor cannot trace {call.name} with a dynamic size")
        raise
