"""What nzpass did to a program. The passes write these records and `explain` returns them."""

import json
import linecache
from collections import Counter, defaultdict
from dataclasses import asdict, dataclass, field
from pathlib import Path
from typing import Literal

from nzpass.report.pages import render
from nzpass.report.picture import Diagram, svg

Action = Literal["lowered", "shared", "removed", "fallback"]

OTHER_OPS = "other ATen ops"
_NOTICEABLE = 1.05


@dataclass(unsafe_hash=True)
class Location:
    """A line of the user's program; line 0 where the graph does not say."""

    file: str
    line: int

    def source(self) -> str:
        return linecache.getline(self.file, self.line).strip()

    def quote(self) -> str:
        """The line as a traceback would show it."""
        source = self.source()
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
    hint: str  # an edit that removes it, or "" if none is known

    def __str__(self) -> str:
        return f"graph break: {self.reason}" + f"\n        hint: {self.hint}" * bool(self.hint)


@dataclass
class Decision(Location):
    """A rewrite that a pass applied or declined."""

    pass_name: str
    applied: bool
    reason: str

    def __str__(self) -> str:
        return f"{self.pass_name}{'' if self.applied else ' declined'}: {self.reason}"


@dataclass
class Compile(Location):
    """One compile of a frame, which starts at this line."""

    function: str
    seconds: float
    compiled: bool  # whether it has generated code, and its graph does not run in eager
    region: str  # its name in torch's profiler
    calls: int = 0  # in one timed pass over the inputs

    def __str__(self) -> str:
        where = f"{self.function}, {Path(self.file).name}:{self.line}"
        return f"{self.calls:7,} {self.seconds:9.1f}  {where}" + " (in eager)" * (not self.compiled)


@dataclass
class Timing:
    """One pass over a stream of inputs, in seconds."""

    seconds: float
    eager_seconds: float
    first_seconds: float  # of the first pass, which compiles
    shares: dict[str, float]  # of `seconds`, by the kind of work
    aten_ops: dict[str, float]  # the shares of the slowest among the other ATen ops
    compiles: list[Compile]

    def verdict(self) -> str:
        speed, saved = self.eager_seconds / self.seconds, self.eager_seconds - self.seconds
        times = (
            f"{speed:.2f}x eager's speed ({self.seconds * 1e3:.3g} ms against "
            f"{self.eager_seconds * 1e3:.3g}), after a first pass of {self.first_seconds:.1f} s"
        )
        if speed < _NOTICEABLE:
            return f"nzpass did not help: {times}."
        return f"nzpass helped: {times}, which {self.first_seconds / saved:,.0f} passes repay."

    def __str__(self) -> str:
        ops = ", ".join(
            f"{name} {share:.0%}" for name, share in self.aten_ops.items() if share > 0.01
        )
        shares = (
            f"{share:7.0%}  {kind}" + f" ({ops})" * (kind == OTHER_OPS and bool(ops))
            for kind, share in self.shares.items()
        )
        header = "  calls compile s  graph"
        return "\n".join([self.verdict(), "", *shares, "", header, *map(str, self.compiles)])


@dataclass
class Report:
    """The graphs, sites, graph breaks and generated code of one program."""

    graphs: int = 0
    sites: list[Site] = field(default_factory=list)
    blockers: list[Blocker] = field(default_factory=list)
    decisions: list[Decision] = field(default_factory=list)
    code: str = field(default="", repr=False)
    diagrams: list[tuple[Diagram, Diagram]] = field(default_factory=list, repr=False)
    compiles: list[Compile] = field(default_factory=list, repr=False)
    timing: Timing | None = None

    @property
    def limits(self) -> list[Decision]:
        """The frames that were left to eager for the time or the number of their compiles."""
        return [decision for decision in self.decisions if decision.pass_name == "limit"]

    def _timing(self) -> str:
        limits = (f"{Path(each.file).name}:{each.line}: {each.reason}" for each in self.limits)
        return "\n\n".join([str(self.timing), *limits]) if self.timing else ""

    def _summary(self) -> str:
        totals = {"graph": self.graphs, "site": len(self.sites), "graph break": len(self.blockers)}
        return "nzpass: " + ", ".join(f"{n} {k}{'s' * (n != 1)}" for k, n in totals.items())

    def _by_line(self) -> list[tuple[Location, list[str]]]:
        """What there is to say of each line of the program, in the program's order."""
        said: dict[tuple[str, int], Counter[str]] = defaultdict(Counter)
        for entry in (*self.sites, *self.decisions, *self.blockers):
            said[entry.file, entry.line][str(entry)] += 1
        files = list(dict.fromkeys(file for file, _ in said))
        return [
            (
                Location(*place),
                [text + f" ({n} times)" * (n > 1) for text, n in said[place].items()],
            )
            for place in sorted(said, key=lambda place: (files.index(place[0]), place[1]))
        ]

    def __str__(self) -> str:
        lines = [*([self._timing(), ""] if self.timing else ()), self._summary()]
        for where, texts in self._by_line():
            lines += ["", where.quote(), *(f"      {text}" for text in texts)]
        return "\n".join(lines)

    def _repr_html_(self) -> str:
        picture = self.to_svg() if self.diagrams else ""
        return render(
            "report.html.jinja",
            summary=self._summary(),
            lines=self._by_line(),
            picture=picture,
            timing=self._timing(),
        )

    def to_json(self) -> str:
        """The fields that the docs list, with the timing only if there is one."""
        hidden = ("diagrams", "compiles", *["timing"] * (not self.timing))
        return json.dumps({k: v for k, v in asdict(self).items() if k not in hidden}, indent=2)

    def to_svg(self) -> str:
        """A picture of each graph that has a site, before and after the passes."""
        return svg(self.diagrams)
