"""Runs the passes over a graph, and Inductor over a program."""

from __future__ import annotations

import contextlib
import functools
from collections.abc import Callable, Collection, Mapping, Sequence
from pathlib import Path
from typing import Any

from torch import fx

from nzpass import lowering, passes
from nzpass._torch import inductor
from nzpass.analysis import sites
from nzpass.config import Options, split_options
from nzpass.errors import OptionError
from nzpass.passes.context import Context
from nzpass.report import Report

# These emit private ops that only a compile in this process should see, never a stored program.
COMPILE_ONLY = ("fuse_predicates",)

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
    graph: fx.Graph, options: Options, report: Report, skip: Collection[str] = ()
) -> None:
    context = Context(options, report)
    for name in passes.NAMES:
        if name not in options.disable and name not in skip:
            getattr(passes, name)(graph, context)
            for observe in observers:
                observe(name, graph)
    for site in report.sites:
        options.permit(site)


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
        run_passes(graph, options, report or Report())
        if sum(map(sites.is_site, graph.nodes)) > 1:
            scope.enter_context(inductor.keeping_equal_masks_apart())

    key = None if report else (source_key(), repr(options))
    prepare = functools.partial(lowering.prepare, options=options)
    hooks = {inductor.JOINT_HOOK: on_joint_graph, inductor.LOWERING_HOOK: prepare}
    settings = settings | {n: inductor.Hook(n, settings, run, key) for n, run in hooks.items()}
    with contextlib.ExitStack() as scope:
        return inductor.compile_graph(module, inputs, settings)
