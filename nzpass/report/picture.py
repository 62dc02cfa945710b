"""Draws graphs before and after the passes, side by side, as SVG."""

from collections.abc import Sequence
from dataclasses import dataclass
from typing import Any

import networkx

from nzpass.report.pages import render

_WIDTH, _HEIGHT, _ACROSS, _DOWN, _MARGIN = 168, 38, 180, 60, 40
_CHARACTERS = 24


@dataclass
class Diagram:
    """The part of a graph around its sites. A node is its label, its result and its kind."""

    nodes: dict[str, tuple[str, str, str]]
    edges: list[tuple[str, str]]


def _placed(diagram: Diagram, title: str, left: int, top: int) -> dict[str, Any]:
    """Each node one row below its last input, and in its row, ordered as its inputs are."""
    graph = networkx.DiGraph(diagram.edges)
    graph.add_nodes_from(diagram.nodes)
    rows = [list(row) for row in networkx.topological_generations(graph)]
    width = max(map(len, rows), default=1) * _ACROSS
    places: dict[str, tuple[int, int]] = {}
    for depth, row in enumerate(rows):
        row.sort(
            key=lambda n: sum(places[p][0] for p in graph.pred[n]) / max(len(graph.pred[n]), 1)
        )
        first = left + (width - len(row) * _ACROSS) // 2
        places |= {
            n: (first + i * _ACROSS, top + _MARGIN + depth * _DOWN) for i, n in enumerate(row)
        }
    boxes = [
        (*places[name], label[:_CHARACTERS], result[:_CHARACTERS], kind)
        for name, (label, result, kind) in diagram.nodes.items()
    ]
    middle = _WIDTH // 2
    lines = [
        (places[a][0] + middle, places[a][1] + _HEIGHT, places[b][0] + middle, places[b][1])
        for a, b in diagram.edges
    ]
    corner = {"right": left + width, "bottom": top + _MARGIN + len(rows) * _DOWN}
    return {"title": title, "left": left, "top": top, "boxes": boxes, "lines": lines, **corner}


def svg(pairs: Sequence[tuple[Diagram, Diagram]]) -> str:
    panels: list[dict[str, Any]] = []
    for number, (before, after) in enumerate(pairs, 1):
        top = max((panel["bottom"] for panel in panels), default=0)
        panels.append(_placed(before, f"graph {number}, before", _MARGIN // 4, top))
        panels.append(_placed(after, f"graph {number}, after", panels[-1]["right"] + _MARGIN, top))
    size = {side: max((panel[side] for panel in panels), default=1) for side in ("right", "bottom")}
    return render("picture.svg.jinja", panels=panels, width=_WIDTH, height=_HEIGHT, **size)
