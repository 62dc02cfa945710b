"""Between DTensors, layouts and local shards."""

from collections.abc import Sequence
from typing import Any

import torch
from torch import Tensor

from nzpass._torch import dtensors
from nzpass._torch.symbols import is_data_dependent
from nzpass.layout import Layout


def layout_of(tensor: Any) -> Layout:
    mesh = tensor.device_mesh
    return Layout.from_placements(mesh.shape, tensor.placements, tensor.dim(), mesh.mesh_dim_names)


def shape_of(tensor: Tensor) -> list[Any]:
    """The shape, as constants: every rank has to plan from the same numbers. This adds guards."""
    return [size if is_data_dependent(size) else int(size) for size in tensor.shape]


def coordinate_of(tensor: Any) -> dict[str, int]:
    """This rank's place on the tensor's mesh."""
    return dict(zip(layout_of(tensor).axis_names, tensor.device_mesh.get_coordinate(), strict=True))


def wrap(local: Tensor, like: Any, layout: Layout, shape: Sequence[Any]) -> Any:
    """A DTensor on the mesh of `like`. `shape` is read only at the sharded dimensions."""
    whole = [shape[d] if axes else local.shape[d] for d, axes in enumerate(layout.dims)]
    return dtensors.from_local(local, like.device_mesh, layout.to_placements(), whole)


def own_part(whole: Tensor, like: Any, layout: Layout) -> Tensor:
    """This rank's shard, under `layout`, of a tensor that it holds whole."""
    for dim, size in enumerate(shape_of(whole)):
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
    whole = mask.to_local()
    if list(whole.shape) != shape_of(source)[masked]:
        whole = whole.expand(shape_of(source)[masked])
    return own_part(whole, source, layout.with_dims(layout.dims[masked]))


def redistribute(tensor: Any, dims: Sequence[Sequence[str]]) -> Any:
    """`tensor`, reduced, and with its dimensions sharded over the axes in `dims`."""
    layout = layout_of(tensor)
    wanted = layout.with_dims(dims)
    if wanted == layout:
        return tensor
    if tensor.dtype == torch.bool and not layout.partial:  # Inductor would send bools as int64
        return redistribute(tensor.to(torch.uint8), dims).bool()
    return tensor.redistribute(placements=wanted.to_placements())


class _Summand(torch.autograd.Function):
    """One rank's part of a sum that only the first rank holds. Each part has the sum's gradient."""

    @staticmethod
    def forward(ctx: Any, local: Tensor, first: bool) -> Tensor:
        return local.clone() if first else torch.zeros_like(local)

    @staticmethod
    def backward(ctx: Any, grad: Tensor) -> tuple[Tensor, None]:  # type: ignore[override]
        return grad, None


def write_back(target: Any, written: Any) -> None:
    """Copies `written`, which is reduced, into `target`, which keeps its layout."""
    layout = layout_of(target)
    written = redistribute(written, layout.dims)
    if layout.partial:
        first = all(coordinate_of(target)[axis] == 0 for axis, op in layout.partial if op == "sum")
        written = wrap(_Summand.apply(written.to_local(), first), target, layout, shape_of(target))
    target.copy_(written)
