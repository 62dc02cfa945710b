"""Between DTensors, layouts and local shards."""

from collections.abc import Sequence
from typing import Any

import torch.nn.functional as F
from torch import Tensor

from nzpass._torch import dtensors
from nzpass.graph.sizes import same_size
from nzpass.layout import Layout

Dims = Sequence[Sequence[str]]  # for each dimension, the mesh axes that shard it


def layout_of(tensor: Any) -> Layout:
    """A DTensor's layout. For an irregular one, it tells only which axes shard what."""
    mesh, placements = tensor.device_mesh, tensor.placements
    if not dtensors.is_regular(tensor):
        placements = dtensors.unstrided(placements)
    return Layout.from_placements(mesh.shape, placements, tensor.dim(), mesh.mesh_dim_names)


def coordinate_of(tensor: Any) -> dict[str, int]:
    """This rank's place on the tensor's mesh."""
    return dict(zip(layout_of(tensor).axis_names, tensor.device_mesh.get_coordinate(), strict=True))


def wrap(local: Tensor, like: Any, layout: Layout, shape: Sequence[Any]) -> Any:
    """A DTensor on the mesh of `like`. `shape` is read only at the sharded dimensions."""
    whole = [shape[d] if axes else local.shape[d] for d, axes in enumerate(layout.dims)]
    return dtensors.from_local(local, like.device_mesh, layout.to_placements(), whole)


def own_part(whole: Tensor, like: Any, layout: Layout) -> Tensor:
    """This rank's shard, under `layout`, of a tensor that it holds whole."""
    for dim, size in enumerate(whole.shape):
        if layout.dims[dim]:
            whole = whole.narrow(dim, *layout.extent(dim, size, coordinate_of(like)))
    return whole


def local_mask(mask: Any, source: Any, dim: int, ndim: int) -> Tensor:
    """The part of a mask that covers this rank's shard of `ndim` dimensions of `source`.

    The mask is sharded as those dimensions are, or it is replicated and broadcasts to them.
    """
    layout, masked = layout_of(source), slice(dim, dim + ndim)
    if layout_of(mask).sharding_axes():
        return mask.to_local()
    whole = mask.to_local().expand(source.shape[masked])
    return own_part(whole, source, layout.with_dims(layout.dims[masked]))


def padded(local: Tensor, shape: Sequence[int]) -> Tensor:
    missing = [full - size for full, size in zip(shape, local.shape, strict=True)]
    if all(same_size(extra, 0) for extra in missing):
        return local
    if local.numel() == 0:  # zeros, through which a gradient still flows
        return local.sum().to(local.dtype).expand(shape)
    return F.pad(local, [side for extra in reversed(missing) for side in (0, extra)]).view(shape)


def interleaved(pieces: Tensor, layout: Layout) -> Tensor:
    """From [*axes, *shard] to [*axes of dimension 0, its shard, *axes of dimension 1, ...]."""
    axes = layout.sharding_axes()
    order = [
        place
        for dim, own_axes in enumerate(layout.dims)
        for place in (*map(axes.index, own_axes), len(axes) + dim)
    ]
    return pieces.permute(order)
