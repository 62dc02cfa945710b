"""Takes the selection primitives through Inductor. Importing this registers their lowerings."""

from torch import fx

from nzpass.lowering import primitives  # noqa: F401
from nzpass.lowering.reshapes import store_before_reshapes


def prepare(graph: fx.Graph) -> None:
    """The last edits of a forward or backward graph before Inductor lowers it."""
    store_before_reshapes(graph)
