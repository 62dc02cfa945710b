"""What nzpass did to a program. The passes write these records and `explain` returns them."""

from __future__ import annotations

import linecache
from dataclasses import dataclass, field
from typing import Literal

Action = Literal["lowered", "shared", "removed", "fallback"]


@dataclass
class Location:
    """A line of the user's program; line 0 where the graph does not say."""

    file: str
    line: int

    def quote(self) -> str:
        """The line as a traceback would show it."""
        source = linecache.getline(self.file, self.line).strip()
        return f'  File "{self.file}", line {self.line}' + (f"\n    {source}" if source else "")


@dataclass(frozen=True)
class Collective:
    """One communication step, with the bytes that a rank sends under the cost model."""

    kind: str
    what: str
    axis: str
    bytes: int

    def __str__(self) -> str:
        return (
            f"{self.kind} of {self.what} over mesh axis {self.axis!r}: {self.bytes:,} bytes a rank"
        )


@dataclass
class Site(Location):
    """One data-dependent operation."""

    op: str
    action: Action
    reason: str
    # For DTensors: each input's layout and the result's, and what was inserted to get there.
    layouts: dict[str, str] = field(default_factory=dict)
    collectives: list[Collective] = field(default_factory=list)

    def __str__(self) -> str:
        layouts = ", ".join(f"{name} {layout}" for name, layout in self.layouts.items())
        lines = [f"{self.op}: {self.action}, {self.reason}", layouts, *map(str, self.collectives)]
        return "\n        ".join(filter(None, lines))


@dataclass
class Blocker(Location):
    """A place where the graph breaks."""

    reason: str
    hint: str


@dataclass
class Decision(Location):
    """A rewrite that a pass applied or declined."""

    pass_name: str
    applied: bool
    reason: str


@dataclass
class Report:
    """The graphs, sites, graph breaks and generated code of one program."""

    graphs: int = 0
    sites: list[Site] = field(default_factory=list)
    blockers: list[Blocker] = field(default_factory=list)
    decisions: list[Decision] = field(default_factory=list)
    code: str = field(default="", repr=False)

    def __str__(self) -> str:
        entries: list[tuple[Location, str]] = [
            *((s, str(s)) for s in self.sites),
            *(
                (d, f"{d.pass_name}{'' if d.applied else ' declined'}: {d.reason}")
                for d in self.decisions
            ),
            *((b, f"graph break: {b.reason}\n        hint: {b.hint}") for b in self.blockers),
        ]
        by_line: dict[tuple[str, int], list[str]] = {}
        for where, text in entries:
            by_line.setdefault((where.file, where.line), []).append(text)

        totals = {"graph": self.graphs, "site": len(self.sites), "graph break": len(self.blockers)}
        lines = ["nzpass: " + ", ".join(f"{n} {k}{'s' * (n != 1)}" for k, n in totals.items())]
        for place, texts in by_line.items():
            lines += ["", Location(*place).quote()]
            for text in dict.fromkeys(texts):
                times = texts.count(text)
                lines.append(f"      {text}" + (f" ({times} times)" if times > 1 else ""))
        return "\n".join(lines)
