"""Writes into a report what capture has left to eager in one frame."""

import dataclasses
import logging
from typing import Any

from torch import fx

from nzpass._torch import dynamo, frames
from nzpass._torch.nodes import all_nodes, location
from nzpass.capture import blockers, regions
from nzpass.config import Options
from nzpass.errors import UnsupportedError
from nzpass.graph.notes import notes
from nzpass.report import Decision, Location, Report, Site

log = logging.getLogger("nzpass")
_AS_WRITTEN = "for inputs of some sizes this runs in eager, with all that it calls, which is faster"


class FrameReport:
    """A loop's driver keeps this, so it holds none of the frame's tensors."""

    def __init__(self, report: Report, options: Options, start: Location) -> None:
        self.report, self.options, self.start = report, options, start
        self.traced: list[Site] = []  # the sites that the current attempt has put in the graph

    def _add(self, entries: list[Any], entry: Any) -> None:
        if entry not in entries:
            log.info("%s:%d: %s", entry.file, entry.line, entry)
            entries.append(entry)

    def decide(self, where: Location, kind: str, applied: bool, reason: str) -> None:
        self._add(self.report.decisions, Decision(where.file, where.line, kind, applied, reason))

    def fall_back(self, site: Site) -> None:
        self.options.permit(site)
        self._add(self.report.sites, site)

    def call_in_eager(self, name: str, reason: str) -> None:
        text = f"{name} runs in eager inside the graph: {reason}"
        self.decide(dynamo.current_location(), "capture", True, text)

    def sites_in_eager(self, reason: str, module: fx.GraphModule | None = None) -> None:
        """Reports the sites of a graph, or else all that were traced, which may be past its end."""
        among = module and [location(node) for node in all_nodes(module) if notes(node).site]
        for site in self.traced:
            if among is None or Location(site.file, site.line) in among:  # type: ignore[operator]
                self.fall_back(dataclasses.replace(site, reason=reason))

    def graph_in_eager(self, reason: str, module: fx.GraphModule | None = None) -> None:
        """Reports that a graph runs in eager. With no `module`, the frame has met a limit."""
        self.sites_in_eager(reason, module)
        self.decide(self.start, "capture" if module else "limit", False, reason)

    def rest_in_python(self, where: Location, reason: str) -> None:
        """Sites that the trace never reached may then run in ATen."""
        if self.options.strict or self.options.sync_free:
            raise UnsupportedError(f"Python runs the rest of this function: {reason}.", where)
        self.decide(where, "capture", False, reason)

    def loop_as_written(self, line: int) -> None:
        self.decide(Location(self.start.file, line), "capture", False, _AS_WRITTEN)

    def breaks(self, breaks: list[frames.Break]) -> None:
        for found in (blockers.blocker(b) for b in breaks if regions.REASON not in b.message):
            # Dynamo may give a second reason for a break, as that it is in a loop.
            if all((b.file, b.line) != (found.file, found.line) for b in self.report.blockers):
                self._add(self.report.blockers, found)
