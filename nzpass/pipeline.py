"""Runs the passes over a graph, and Inductor over a program."""

from __future__ import annotations

import contextlib
import functools
import logging
from collections.abc import Callable, Mapping, Sequence
from pathlib import Path
from typing import Any

import torch
from torch import fx

from nzpass import decompositions, lowering, passes, snapshots
from nzpass._torch import autograd, dtensors, dynamo, inductor, ir, overlaps, shapes
from nzpass._torch.graphs import all_nodes, bound_symbols, is_data_dependent, location, read_scalar
from nzpass.analysis import sites
from nzpass.analysis.sizes import value
from nzpass.analysis.sketches import sketch
from nzpass.config import Options, split_options
from nzpass.distributed.outputs import return_shards
from nzpass.errors import OptionError
from nzpass.passes.context import Context
from nzpass.passes.sharded.propagation import has_dtensors
from nzpass.passes.sync_free import require_sync_free
from nzpass.report import Report

log = logging.getLogger("nzpass")

# fuse_predicates emits private ops, which a stored program must not hold.
STORABLE = tuple(name for name in passes.ON_ATEN_GRAPH if name != "fuse_predicates")

# Called with each pass's name and the graph that it left. The tests put their verifier here.
observers: list[Callable[[str, fx.Graph], None]] = []


def parse_options(
    options: Mapping[str, Any] | None, mode: str | None = None
) -> tuple[Options, dict[str, Any]]:
    """nzpass's options and Inductor's settings."""
    if not isinstance(options, (Mapping, type(None))):
        raise OptionError(f"options has to be a dict, not {options!r}.")
    own, others = split_options(options or {}, passes.NAMES, inductor.option_names())
    return own, inductor.settings(mode, others)


def run_passes(
    graph: fx.Graph, options: Options, report: Report, names: Sequence[str] = passes.ON_ATEN_GRAPH
) -> Context:
    context = Context(options, report, compiling=names == passes.ON_ATEN_GRAPH)
    sites_before, decisions_before = len(report.sites), len(report.decisions)
    for name in names:
        if name not in options.disable:
            getattr(passes, name)(graph, context)
            if context.sites or context.plans:
                log.debug("the graph after %s:\n%s", name, graph)
            for observe in observers:
                observe(name, graph)
    for entry in (*report.sites[sites_before:], *report.decisions[decisions_before:]):
        log.info("%s:%d: %s", entry.file, entry.line, entry)
    for site in report.sites:
        options.permit(site)
    if options.sync_free and names != passes.ON_DYNAMO_GRAPH:
        require_sync_free(graph, context)
    return context


def run_layout_passes(module: fx.GraphModule, options: Options, report: Report) -> bool:
    """Runs them on Dynamo's graph and its subgraphs. Says whether a plan needs constant shapes."""
    static = False
    for part in module.modules():
        if isinstance(part, fx.GraphModule) and has_dtensors(part.graph):
            plans = run_passes(part.graph, options, report, passes.ON_DYNAMO_GRAPH).plans
            static |= any(plan.operation.static for plan in plans.values())
            part.recompile()
    return static


@functools.cache
def source_key() -> str:
    """A hash of all of nzpass, kernels included, for Inductor's caches."""
    files = (p for p in Path(__file__).parent.rglob("*") if p.suffix in (".py", ".h", ".jinja"))
    return inductor.get_hash_for_files(tuple(sorted(map(str, files)))).hex()


def compile_graph(
    module: fx.GraphModule,
    inputs: Sequence[Any],
    options: Options,
    settings: dict[str, Any],
    report: Report | None,
) -> Any:
    """Has Inductor run the passes. With a report it bypasses its caches, which would skip them."""

    def on_joint_graph(graph: fx.Graph) -> None:
        before = sketch(graph) if report and any(map(sites.is_site, graph.nodes)) else None
        reads = graph.find_nodes(op="call_function", target=read_scalar)
        own_reads = sum(is_data_dependent(value(read)) for read in reads)
        snapshots.note_eager_reads(graph)
        run_passes(graph, options, report or Report())
        if report and before:
            report.sketches.append((before, sketch(graph)))
        if sum(map(sites.is_site, graph.nodes)) > 1 or own_reads > 1:
            scope.enter_context(inductor.keeping_equal_sizes_apart())
        convolutions = graph.find_nodes(
            op="call_function", target=torch.ops.aten.convolution.default
        )
        if any(is_data_dependent(value(node).numel()) for node in convolutions):
            scope.enter_context(inductor.keeping_convolution_layouts())

    if run_layout_passes(module, options, report or Report()):
        dtensors.guard_global_shapes(module.graph)
    restoring = return_shards(module)

    # A kernel's errors quote the user's line, which Inductor's own keys leave out.
    lines = [location(node).quote() for node in all_nodes(module) if sites.may_raise(node)]
    key = None if report else (source_key(), repr(options), ir.one_thread(), *lines)
    spelled = not {"detect", "spell"}.intersection(options.disable)
    own = decompositions.MENDED | (decompositions.SITES if spelled else {})
    prepare = functools.partial(lowering.prepare, options=options)
    hooks: dict[str, Callable[[fx.Graph], None]] = {
        inductor.JOINT_HOOK: on_joint_graph,
        inductor.LOWERING_HOOK: prepare,
    }
    settings = settings | {n: inductor.Hook(n, settings, run, key) for n, run in hooks.items()}
    with contextlib.ExitStack() as scope:
        if any(map(bound_symbols, all_nodes(module))):
            edits = snapshots.prefer_saving, snapshots.copy_saved
            settings[autograd.PARTITIONER] = autograd.Partitioner(settings, *edits, key)
            scope.enter_context(autograd.compiling_backward_now())
            scope.enter_context(overlaps.writing_in_place_safely())
            scope.enter_context(shapes.exact_extremes())
            scope.enter_context(shapes.reading_afresh())
            scope.enter_context(shapes.deciding_strides(dynamo.shape_env()))
        return restoring(inductor.compile_graph(module, inputs, settings, own))
