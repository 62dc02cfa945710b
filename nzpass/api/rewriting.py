"""nzpass.rewrite."""

from __future__ import annotations

import copy
from collections.abc import Mapping
from typing import Any, TypeVar

from torch import fx
from torch.export import ExportedProgram

from nzpass import pipeline
from nzpass._torch import graphs
from nzpass.config import Options
from nzpass.errors import UnsupportedError
from nzpass.report import Report

Program = TypeVar("Program", fx.GraphModule, ExportedProgram)


def rewrite(program: Program, *, options: Mapping[str, Any] | None = None) -> Program:
    """Returns a copy of an ATen graph, with its data-dependent operations as selections.

    The copy shares the original's parameters and buffers. It runs eagerly, and compiles.
    """
    own, _ = pipeline.parse_options(options)
    if isinstance(program, ExportedProgram):
        return graphs.with_graph(program, _rewritten(program.graph_module, own))
    if not isinstance(program, fx.GraphModule):
        raise TypeError(
            f"nzpass.rewrite takes a GraphModule or an ExportedProgram, not {type(program)}. "
            "Use torch.export.export to make one, or nzpass.compile to run a model."
        )
    return _rewritten(program, own)


def _rewritten(original: fx.GraphModule, options: Options) -> fx.GraphModule:
    for node in original.graph.find_nodes(op="placeholder"):
        if node.users and "val" not in node.meta:
            raise UnsupportedError(
                f"nzpass.rewrite needs an ATen graph, and the input {node.name} has no fake value.",
                fix="Trace the program with torch.export.export or make_fx.",
            )
    module = fx.GraphModule(original, copy.deepcopy(original.graph))
    module.meta = dict(original.meta)
    graphs.retrace(module)
    pipeline.run_passes(module.graph, options, Report(), skip=pipeline.COMPILE_ONLY)
    module.recompile()
    return module
