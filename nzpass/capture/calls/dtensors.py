"""Traces the sites on DTensors, and the calls that take their results."""

from __future__ import annotations

import math
from collections.abc import Callable
from typing import TYPE_CHECKING, Any

from nzpass._torch import dynamo, failures, frames
from nzpass._torch.dtensors import is_dtensor, is_supported
from nzpass._torch.fakes import tree_leaves
from nzpass._torch.nodes import SHAPE_READS, function_of, may_mutate
from nzpass.capture.calls import consumers
from nzpass.graph import any_count
from nzpass.graph.notes import notes
from nzpass.sites import dtensor_dispatch, registry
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
    if (
        may_mutate(node)
        or not dtensor_dispatch.is_op(node)
        or name in (*SHAPE_READS, *consumers.CHECKED)
    ):
        return rest()
    if name == "quantile" and registry.of_call(name, call.args, call.kwargs):
        return call.run_as(dtensor_dispatch.on_replicas(quantile, name))
    own = call.tensors[0].is_floating_point() and any_count.FUNCTIONS.get(call.spelling)
    function = own or function_of(node)
    # DTensor's gradient of a mean squared error divides by the size of the shard.
    if not (tracer.restrictions.replicating or name == "mse_loss"):
        try:
            result = rest()
            if all(map(is_supported, filter(is_dtensor, tree_leaves(result)))):
                return result
        except (RuntimeError, TypeError) as error:
            if not any(isinstance(c, failures.OF_DTENSOR) for c in failures.causes(error)):
                raise
    return call.run_as(dtensor_dispatch.on_replicas(function, name))


def without_count(tracer: Tracer, call: dynamo.Call, rest: Callable[[], Any]) -> Any:
    """DTensor may fail to hash a dynamic length, such as a count becomes after a graph break."""
    try:
        return rest()
    except (RuntimeError, TypeError) as error:
        dynamic = not all(isinstance(size, int) for t in call.tensors for size in t.shape)
        unhashed = any(isinstance(cause, TypeError) for cause in failures.causes(error))
        if dynamic and unhashed and tracer.may_break:
            dynamo.break_graph(f"DTensor cannot trace {call.name} with a dynamic size")
        raise
