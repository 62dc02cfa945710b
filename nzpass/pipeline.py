"""Runs the passes over a graph, and Inductor over a program."""

import contextlib
import functools
import logging
from collections.abc import Callable, Mapping, Sequence
from pathlib import Path
from typing import Any

from torch import fx

from nzpass import lowering, passes  # noqa: F401
from nzpass._torch import autograd, dtensors, inductor, ir, openmp, patches
from nzpass._torch.nodes import all_nodes, location
from nzpass._torch.symbols import bound_symbols
from nzpass.config import Options, split_options
from nzpass.errors import OptionError
from nzpass.graph import decompositions
from nzpass.graph.diagrams import diagram
from nzpass.kernels.choice import BACK_ENDS
from nzpass.kernels.cpp.sources import masks
from nzpass.passes.context import Context
from nzpass.passes.sharded.propagation import has_dtensors
from nzpass.passes.sync_free import require_sync_free
from nzpass.report import Report
from nzpass.runtime.wrapper import GraphCall
from nzpass.sites import registry

log = logging.getLogger("nzpass")


# Called with each pass's name and the graph that it left. The tests put their verifier here.
observers: list[Callable[[str, fx.Graph], None]] = []


def parse_options(
    options: Mapping[str, Any] | None, mode: str | None = None
) -> tuple[Options, dict[str, Any]]:
    """nzpass's options and Inductor's settings."""
    if not isinstance(options, (Mapping, type(None))):
        raise OptionError(f"options has to be a dict, not {options!r}.")
    own, others = split_options(options or {}, passes.NAMES, BACK_ENDS, inductor.option_names())
    return own, inductor.settings(mode, others)


def run_passes(graph: fx.Graph, context: Context, stage: passes.Stage) -> None:
    options, report = context.options, context.report
    sites_before, decisions_before = len(report.sites), len(report.decisions)
    for each in passes.PASSES:
        disabled = each.optional and each.__name__ in options.disable
        if each.stage == stage and not disabled and (each.storable or context.compiling):
            each(graph, context)
            if context.sites or context.plans or len(report.decisions) > decisions_before:
                log.debug("the graph after %s:\n%s", each.__name__, graph)
            for observe in observers:
                observe(each.__name__, graph)
    for entry in (*report.sites[sites_before:], *report.decisions[decisions_before:]):
        log.info("%s:%d: %s", entry.file, entry.line, entry)
    for site in report.sites:
        options.permit(site)
    if options.sync_free and stage == "joint":
        require_sync_free(graph, context)


def run_layout_passes(module: fx.GraphModule, context: Context) -> bool:
    """Runs them on Dynamo's graph and its subgraphs. Says whether they found a site."""
    sites = len(context.report.sites)
    for part in module.modules():
        if isinstance(part, fx.GraphModule) and has_dtensors(part.graph):
            own = context if part is module else Context(context.options, context.report)
            run_passes(part.graph, own, "dynamo")
            part.recompile()
    return len(context.report.sites) > sites


def prepare_for_eager(module: fx.GraphModule, options: Options, report: Report, why: str) -> None:
    """Eager has no sites for DTensors, so their graph needs the layout passes all the same."""
    placeholders, first = module.graph.find_nodes(op="placeholder"), len(report.sites)
    run_layout_passes(module, Context(options, report))
    dtensors.guard_global_shapes(placeholders)
    for site in report.sites[first:]:
        site.action, site.reason = "fallback", why
        options.permit(site)


def _before_partition(joint: fx.Graph, result_count: int) -> Context:
    run_passes(joint, context := Context(compiling=True, result_count=result_count), "partition")
    return context


def _after_partition(forward: fx.Graph, backward: fx.Graph, context: Context) -> None:
    context.saved = backward.find_nodes(op="placeholder")
    run_passes(forward, context, "partitioned")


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
    replaces_eager: bool = False,
    piece: bool = False,
) -> Any:
    """Has Inductor run the passes. With a report it bypasses its caches, which would skip them.

    A graph `replaces_eager` if stock torch.compile would have left its code to eager. Later
    code may write to the inputs and results of a `piece` of a graph.
    """

    def run_stage(stage: passes.Stage, graph: fx.Graph) -> None:
        facts: Any = {"compiling": True, "replaces_eager": replaces_eager, "sharded": sharded}
        run_passes(graph, Context(options, report or Report(), **facts), stage)

    def on_joint_graph(graph: fx.Graph) -> None:
        drawn = report and any(map(registry.is_site, graph.nodes))
        before = diagram(graph, registry.is_site) if drawn else None
        run_stage("joint", graph)
        if report and before:
            report.diagrams.append((before, diagram(graph, registry.is_site)))
        if any(map(bound_symbols, graph.nodes)):  # a masked write has a count only in its backward
            scope.enter_context(patches.applied(patches.undonated))

    def on_code(code: str) -> None:
        if report:
            report.code += "\n\n" * bool(report.code) + code

    counting = replaces_eager or piece or any(map(bound_symbols, all_nodes(module)))
    root = Context(options, report or Report(), compiling=True)
    sharded, placeholders = (
        run_layout_passes(module, root),
        module.graph.find_nodes(op="placeholder"),
    )

    # A kernel's errors quote the user's line, which Inductor's own keys leave out.
    lines = [location(node).quote() for node in all_nodes(module) if registry.may_raise(node)]
    key = (
        None
        if report
        else (source_key(), repr(options), ir.one_thread(), replaces_eager, piece, *lines)
    )
    spelled = not {"detect", "spell"}.intersection(options.disable)
    own = decompositions.overrides(module) | (registry.KEPT_WHOLE if spelled else {})
    hooks: dict[str, Callable[[fx.Graph], Any]] = {
        inductor.JOINT_HOOK: on_joint_graph,
        inductor.SIMPLIFIED_HOOK: functools.partial(run_stage, "simplified"),
        inductor.LOWERING_HOOK: functools.partial(run_stage, "late"),
    }
    settings = settings | {n: inductor.Hook(n, settings, run, key) for n, run in hooks.items()}
    partitioner = autograd.Partitioner(settings, _before_partition, _after_partition, key)
    # Two collectives may have equal inputs only on a rank whose shard is empty.
    partitioner.keeps_equal_nodes = sharded
    with contextlib.ExitStack() as scope:
        always = patches.own_decompositions(own), patches.slices_wait, patches.warm_builds
        fatal = patches.parallel_errors, patches.checked_divisions
        scope.enter_context(patches.applied(*always, *fatal, patches.light_calls))
        if any(dtensors.is_dtensor(node.meta.get("example_value")) for node in all_nodes(module)):
            scope.enter_context(patches.applied(patches.kept_all_to_alls))
        if counting or sharded:
            settings[autograd.PARTITIONER] = partitioner
            scope.enter_context(patches.applied(*patches.COUNTING, patches.vector_masks(masks())))
        if counting or sharded or openmp.has_two_runtimes():
            # The backward then gets the patches too, and fails while the frame can be tried again.
            scope.enter_context(
                autograd.functorch_config.patch(force_non_lazy_backward_lowering=True)
            )
        compiled = inductor.compile_graph(module, inputs, settings, on_code)
    dtensors.guard_global_shapes(placeholders)
    return GraphCall.of(compiled, restore=root.restore) if root.restore else compiled
