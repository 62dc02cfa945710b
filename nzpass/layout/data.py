"""Layout: which mesh axes shard each dimension of a tensor."""

from __future__ import annotations

import dataclasses
import math
from collections.abc import Collection, Mapping, Sequence
from typing import Any

from nzpass._torch import dtensors
from nzpass.errors import LayoutError


@dataclasses.dataclass(frozen=True)
class Layout:
    """A tensor's layout on a mesh.

    `dims` has, for each dimension of the tensor, the names of the axes that shard it, outermost
    first; a single name or None will do for one axis or none. `partial` has an (axis, reduction)
    pair for each axis over which the ranks' values are still to be reduced.
    """

    mesh_shape: tuple[int, ...]
    axis_names: tuple[str, ...]
    dims: tuple[tuple[str, ...], ...]
    partial: tuple[tuple[str, str], ...] = ()

    def __post_init__(self) -> None:
        def axes(given: Any) -> tuple[str, ...]:
            return (given,) if isinstance(given, str) else tuple(given or ())

        object.__setattr__(self, "mesh_shape", tuple(self.mesh_shape))
        object.__setattr__(self, "axis_names", tuple(self.axis_names))
        object.__setattr__(self, "dims", tuple(map(axes, self.dims)))
        object.__setattr__(self, "partial", tuple(sorted(dict(self.partial).items())))
        if not len(self.mesh_shape) == len(self.axis_names) == len(set(self.axis_names)):
            raise LayoutError(f"The mesh {self.mesh_shape} needs a name of its own for each axis.")
        used = [*self.sharding_axes(), *dict(self.partial)]
        for axis in used:
            if axis not in self.axis_names or used.count(axis) > 1:
                raise LayoutError(f"A layout may use each of {self.axis_names} once, not {axis!r}.")

    @classmethod
    def from_placements(
        cls,
        mesh_shape: Sequence[int],
        placements: Sequence[Any],
        ndim: int,
        axis_names: Sequence[str] | None = None,
    ) -> Layout:
        """The layout of an `ndim`-d DTensor. Axes without names are named by their numbers."""
        from torch.distributed.tensor import Partial, Replicate, Shard

        names = tuple(axis_names or map(str, range(len(mesh_shape))))
        if len(placements) != len(names):
            raise LayoutError(f"The mesh {tuple(mesh_shape)} needs one placement for each axis.")
        placements = [
            Shard(each.dim + ndim) if type(each) is Shard and -ndim <= each.dim < 0 else each
            for each in placements
        ]
        orders = [dtensors.shard_order(mesh_shape, placements, dim) or () for dim in range(ndim)]
        partial = []
        for number, (axis, placement) in enumerate(zip(names, placements, strict=True)):
            if type(placement) is Partial:
                partial.append((axis, placement.reduce_op))
            elif type(placement) is not Replicate and not any(number in o for o in orders):
                raise LayoutError(
                    f"nzpass does not know the placement {placement!r} of a {ndim}-d tensor, on "
                    f"mesh axis {axis!r}.",
                    fix="Redistribute the tensor to Shard, Replicate or Partial placements first.",
                )
        dims = tuple(tuple(names[number] for number in order) for order in orders)
        return cls(tuple(mesh_shape), names, dims, tuple(partial))

    def to_placements(self) -> tuple[Any, ...]:
        """Axes that shard a dimension out of the mesh's order give strided shards, as in FSDP2."""
        from torch.distributed.tensor import Partial, Replicate

        placements: dict[str, Any] = {axis: Partial(op) for axis, op in self.partial}
        number = self.axis_names.index
        for dim, axes in enumerate(self.dims):
            for place, axis in enumerate(axes):
                later = (outer for outer in axes[:place] if number(outer) > number(axis))
                placements[axis] = dtensors.shard(dim, math.prod(map(self.axis_size, later)))
        return tuple(placements.get(axis, Replicate()) for axis in self.axis_names)

    def __str__(self) -> str:
        states = {axis: f"S{dim}" for dim, axes in enumerate(self.dims) for axis in axes}
        states |= {axis: f"P({op})" for axis, op in self.partial}
        return f"({', '.join(f'{axis}: ' + states.get(axis, 'R') for axis in self.axis_names)})"

    def axis_size(self, axis: str) -> int:
        return self.mesh_shape[self.axis_names.index(axis)]

    def shard_count(self, dim: int) -> int:
        return math.prod(map(self.axis_size, self.dims[dim]))

    def sharding_axes(self, dims: Collection[int] | None = None) -> list[str]:
        """The axes that shard `dims`, or any dimension, dimension by dimension."""
        return [a for d, axes in enumerate(self.dims) if dims is None or d in dims for a in axes]

    def with_dims(self, dims: Sequence[Sequence[str]]) -> Layout:
        """Another tensor's layout on the same mesh, with nothing left to reduce."""
        return Layout(self.mesh_shape, self.axis_names, tuple(map(tuple, dims)))

    def replicated(self, dims: Collection[int] | None = None) -> Layout:
        """This layout, reduced, and with `dims` or all the dimensions whole on every rank."""
        return self.with_dims(
            [() if dims is None or d in dims else a for d, a in enumerate(self.dims)]
        )

    def extent(self, dim: int, size: int, coordinate: Mapping[str, int]) -> tuple[int, int]:
        """Where one rank's shard of a dimension begins, and its length.

        Each axis in turn cuts pieces as long as the first, so the last ones are short or empty.
        """
        begin = 0
        for axis in self.dims[dim]:
            piece = (size + self.axis_size(axis) - 1) // self.axis_size(axis)
            skipped = min(piece * coordinate[axis], size)
            begin, size = begin + skipped, min(piece, size - skipped)
        return begin, size

    def largest_shard(self, shape: Sequence[int]) -> list[int]:
        first = dict.fromkeys(self.axis_names, 0)
        return [self.extent(dim, size, first)[1] for dim, size in enumerate(shape)]
