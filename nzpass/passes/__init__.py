"""The list of passes over FX graphs, in the order in which they run.

Each edits a Graph or GraphModule in place and returns a Report of what it did and declined.
"""

from __future__ import annotations

from collections.abc import Callable, Sequence
from dataclasses import dataclass
from typing import Literal

import torch
from torch import fx

from nzpass.passes import (
    aliased_results,
    companions,
    detection,
    facts,
    flattening,
    gathers,
    negative_indices,
    predicates,
    removal,
    saved_tensors,
    saving,
    sharing,
    spelling,
    unused_checks,
    upstream,
)
from nzpass.passes.context import Context
from nzpass.passes.late import (
    arg_reductions,
    byte_reductions,
    consumers,
    host_reads,
    kernels,
    long_rows,
    products,
    reshapes,
    single_pass,
)
from nzpass.passes.sharded import collectives, insertion, outputs, planning, propagation
from nzpass.report import Report

# Dynamo's graph; that or an exported one; Dynamo's, if it has DTensors; an ATen graph with fake
# values, in a compile the joint one; that after Inductor's own passes; that, about to be
# partitioned; its forward; and a forward or backward graph that Inductor is about to lower.
Stage = Literal[
    "captured", "forward", "dynamo", "joint", "simplified", "partition", "partitioned", "late"
]
PASSES: list[Pass] = []


@dataclass
class Pass:
    run: Callable[[fx.Graph, Context], None]
    stage: Stage
    requires: Sequence[Pass] = ()  # the analyses that it runs first, if it is called on its own
    storable: bool = True  # whether it emits only ops that an exported program may hold
    optional: bool = True  # whether results are right without it, so that it can be disabled

    def __post_init__(self) -> None:
        self.__name__ = self.run.__name__
        PASSES.append(self)

    def __call__(self, graph: fx.Graph | fx.GraphModule, context: Context | None = None) -> Report:
        if isinstance(graph, fx.GraphModule):
            report = self(graph.graph, context)
            graph.recompile()
            return report
        if context is None:
            context = Context()
            for analysis in self.requires:
                analysis(graph, context)
        context.current_pass = self.__name__
        if context.compiling or self.stage != "late":
            self.run(graph, context)
        if not context.compiling:
            _make_casts_differentiable(graph)
        return context.report


def _make_casts_differentiable(graph: fx.Graph) -> None:
    """The passes write Inductor's cast, for which autograd has no formula."""
    for node in list(graph.nodes):
        if node.target is torch.ops.prims.convert_element_type.default:
            node.target, node.kwargs = torch.ops.aten._to_copy.default, {"dtype": node.args[1]}
            node.args = node.args[:1]


def _required(run: Callable[[fx.Graph, Context], None], stage: Stage) -> Pass:
    """A pass that every compile needs, and no stored program."""
    return Pass(run, stage, storable=False, optional=False)


flatten_loops = Pass(flattening.flatten_loops, "captured", storable=False)
keep_unused_checks = _required(unused_checks.keep_unused_checks, "captured")
move_selections = Pass(upstream.move_selections, "forward")
propagate_layouts = Pass(propagation.propagate_layouts, "dynamo")
plan_redistributes = Pass(planning.plan_redistributes, "dynamo", [propagate_layouts])
insert_redistributes = Pass(insertion.insert_redistributes, "dynamo", PASSES[-2:])
return_shards = _required(outputs.return_shards, "dynamo")
note_memory = _required(saved_tensors.note_memory, "joint")
detect = Pass(detection.detect, "joint")
spell = Pass(spelling.spell, "joint", [detect])
share_scans = Pass(sharing.share_scans, "joint")
fuse_gathers = Pass(gathers.fuse_gathers, "joint")
refuse_negative_indices = Pass(negative_indices.refuse_negative_indices, "joint", optional=False)
remove_counts = Pass(removal.remove_counts, "joint")
spell_companions = Pass(companions.spell_companions, "joint", storable=False)
size_facts = Pass(facts.size_facts, "joint")
save_selections = Pass(saving.save_selections, "joint")
fuse_predicates = Pass(predicates.fuse_predicates, "joint", storable=False)
pin_collectives = _required(collectives.pin_collectives, "joint")
copy_aliased_results = _required(aliased_results.copy_aliased_results, "simplified")
prefer_saving = _required(saved_tensors.prefer_saving, "partition")
copy_saved_tensors = _required(saved_tensors.copy_saved_tensors, "partitioned")
fuse_long_rows = Pass(long_rows.fuse_long_rows, "late")
fuse_consumers = Pass(consumers.fuse_consumers, "late")
split_arg_reductions = Pass(arg_reductions.split_arg_reductions, "late")
widen_byte_reductions = _required(byte_reductions.widen_byte_reductions, "late")
store_before_reshapes = _required(reshapes.store_before_reshapes, "late")
call_aten_products = _required(products.call_aten_products, "late")
fuse_single_pass = Pass(single_pass.fuse_single_pass, "late")
share_count_reads = Pass(host_reads.share_count_reads, "late")
choose_kernels = _required(kernels.choose_kernels, "late")

NAMES = tuple(each.__name__ for each in PASSES)
__all__ = ["NAMES", *NAMES]
