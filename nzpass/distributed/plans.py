"""A plan: how one operation's inputs get to where it can run."""

from dataclasses import dataclass, field
from typing import Literal, NamedTuple

from torch import fx

from nzpass._torch.dtensors import FAKE
from nzpass.distributed.description import Operation
from nzpass.report import Site


class Route(NamedTuple):
    """An input is reduced and redistributed to `dims`, and then perhaps gathered as a bitmap."""

    value: fx.Node
    dims: tuple[tuple[str, ...], ...]
    bitmap: bool = False


@dataclass
class Plan:
    """The method is the operation itself, a gather of kept values, or only sums and counts."""

    operation: Operation
    site: Site
    method: Literal["local", "kept", "reduced"] = "local"
    routes: dict[str, Route] = field(default_factory=dict)


def input_node(node: fx.Node, fake: object) -> fx.Node:
    return next(n for n in node.all_input_nodes if n.meta.get(FAKE) is fake)
