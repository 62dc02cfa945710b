"""nzpass.rewrite."""

import copy
from collections.abc import Mapping
from typing import Any, TypeVar

from torch import fx
from torch.export import ExportedProgram

from nzpass import pipeline
from nzpass._torch import patches, programs
from nzpass.config import Options
from nzpass.errors import UnsupportedError
from nzpass.passes.context import Context
from nzpass.passes.sharded.propagation import has_dtensors

Program = TypeVar("Program", fx.GraphModule, ExportedProgram)


def rewrite(program: Program, *, options: Mapping[str, Any] | None = None) -> Program:
    """Returns a copy of an ATen graph, with its data-dependent operations as selections.

    A graph from Dynamo with DTensor inputs gets its redistributes instead.

    The copy shares the original's parameters and buffers. It runs eagerly, and compiles.
    """
    own, _ = pipeline.parse_options(options)
    if not isinstance(program, (ExportedProgram, fx.GraphModule)):
        raise TypeError(
            f"nzpass.rewrite takes a GraphModule or an ExportedProgram, not {type(program)}. "
            "Use torch.export.export to make one, or nzpass.compile to run a model."
        )
    # Another thread's compile patches torch, and may share the program's fake mode.
    with patches.applied(patches.right_dtypes, patches.small_results):
        if isinstance(program, ExportedProgram):
            return programs.with_graph(program, _rewritten(program.graph_module, own))
        return _rewritten(program, own)


def _rewritten(original: fx.GraphModule, options: Options) -> fx.GraphModule:
    module = _copy(original)
    if has_dtensors(module.graph):
        pipeline.run_layout_passes(module, Context(options))
        return module
    for node in module.graph.find_nodes(op="placeholder"):
        if node.users and "val" not in node.meta:
            raise UnsupportedError(
                f"nzpass.rewrite needs an ATen graph, and the input {node.name} has no fake value.",
                fix="Trace the program with torch.export.export or make_fx.",
            )
    programs.retrace(module)
    pipeline.run_passes(module.graph, Context(options), "forward")
    pipeline.run_passes(module.graph, Context(options), "joint")
    module.recompile()
    return module


def _copy(original: fx.GraphModule) -> fx.GraphModule:
    """A copy of the graph and its subgraphs, which shares the tensors."""
    module = fx.GraphModule(original, copy.deepcopy(original.graph))
    module.meta = dict(original.meta)
    for name, child in list(module.named_children()):
        if isinstance(child, fx.GraphModule):
            setattr(module, name, _copy(child))
    return module
