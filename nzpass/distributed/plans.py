"""A plan: how one operation's inputs get to where it can run."""

from dataclasses import dataclass, field
from typing import Any, Literal, NamedTuple

from torch import fx

from nzpass._torch.dtensors import FAKE
from nzpass.distributed.description import Operation
from nzpass.layout import Layout
from nzpass.report import Site


class Route(NamedTuple):
    """An input is reduced and redistributed to `dims`, and then perhaps gathered as a bitmap."""

    value: fx.Node
    dims: tuple[tuple[str, ...], ...]
    bitmap: bool = False


@dataclass(eq=False)
class Group:
    """Selections that keep the same rows on each rank. At run time this is a `Rows`."""

    key: Any
    layout: Layout  # of the mask
    shape: list[Any]  # of the mask
    site: Site  # the first one
    parent: "Group | None" = None  # whose ragged values they select from
    counts: list[Any] = field(default_factory=list)  # the size that each one has
    gathers: bool = False  # whether the ranks exchange the counts of all their runs
    sized: bool = False  # whether the host reads the sum of the counts
    counted: bool = False  # whether that sum is needed at all


class Ragged(NamedTuple):
    """The layout of a value of which each rank holds its own rows."""

    group: Group
    dim: int
    times: int  # how many places of that dimension a row takes
    columns: tuple[tuple[str, ...], ...]  # the axes that shard each other dimension

    @property
    def column_axes(self) -> list[str]:
        return [axis for axes in self.columns for axis in axes]


@dataclass
class Plan:
    """The method is the operation itself on inputs that its rule accepts, or else: a selection
    that stays ragged, a write of each rank's rows, or a merge of each rank's result."""

    operation: Operation
    site: Site
    method: Literal["local", "ragged", "assigned", "merged"] = "local"
    routes: dict[str, Route] = field(default_factory=dict)
    group: Group | None = None


def input_node(node: fx.Node, fake: object) -> fx.Node:
    return next(n for n in node.all_input_nodes if n.meta.get(FAKE) is fake)
