"""DTensor, and Dynamo's graphs of it. torch.distributed is imported only once a program has."""

import sys
from collections.abc import Sequence
from typing import Any

import torch
from torch import fx
from torch._dynamo.guards import GuardBuilder, install_guard
from torch._dynamo.source import AttrSource
from torch._prims_common import make_contiguous_strides_for
from torch._subclasses import FakeTensorMode
from torch.fx.experimental.symbolic_shapes import ShapeEnv

from nzpass.errors import LayoutError, UnsupportedError

FAKE = "example_value"  # where Dynamo keeps a node's fake value
SUPPORTED = torch.__version__ >= "2.13"


def is_dtensor(value: object) -> bool:
    module = sys.modules.get("torch.distributed.tensor")
    return module is not None and isinstance(value, module.DTensor)


def is_view(tensor: torch.Tensor) -> bool:
    return tensor._is_view()


def is_supported(tensor: Any) -> bool:
    usual = all(type(p).__name__ in ("Shard", "Replicate", "Partial") for p in tensor.placements)
    return SUPPORTED and usual and tensor._spec.is_default_device_order(tensor._spec.shard_order)


def require_support(tensor: Any) -> None:
    if not SUPPORTED:
        raise UnsupportedError(
            f"nzpass needs torch 2.13 or later for DTensor, and this is {torch.__version__}.",
            fix="Upgrade torch, or select from `tensor.full_tensor()`.",
        )
    if not tensor._spec.is_default_device_order(tensor._spec.shard_order):
        raise LayoutError("nzpass does not know placements that shard out of the mesh's order.")


def from_local(
    local: torch.Tensor, mesh: Any, placements: Any, shape: Sequence[Any], stride: Any = None
) -> Any:
    """A DTensor of a shard, contiguous unless a stride is given. Shards may be uneven."""
    from torch.distributed.tensor import DTensor

    if all(placement.is_replicate() for placement in placements):
        return DTensor.from_local(local, mesh, placements)
    if stride is None:
        local, stride = local.contiguous(), make_contiguous_strides_for(tuple(shape))
    return DTensor.from_local(local, mesh, placements, shape=torch.Size(shape), stride=stride)


def all_gather(local: torch.Tensor, mesh: Any, axis: int) -> torch.Tensor:
    """Every rank's `local` along one mesh axis, stacked on a new first dimension."""
    if local.dtype == torch.bool:  # Inductor would send bools as int64
        return all_gather(local.to(torch.uint8), mesh, axis).bool()
    collectives, size = torch.ops._c10d_functional, mesh.size(axis)
    name = mesh.get_group(axis).group_name
    return collectives.wait_tensor(
        collectives.all_gather_into_tensor(local[None].contiguous(), size, name)
    )


def guard_global_shapes(graph: fx.Graph) -> None:
    """Dynamo guards only local shapes, so with uneven shards some ranks would not recompile."""
    for node in graph.find_nodes(op="placeholder"):
        if is_dtensor(node.meta.get(FAKE)):
            source = AttrSource(node._dynamo_source, "shape")
            install_guard(source.make_guard(GuardBuilder.EQUALS_MATCH))


def fresh_fakes(values: Sequence[Any]) -> list[Any]:
    """Fake copies of real or fake inputs, with constant sizes, in a mode of their own."""
    mode = FakeTensorMode(shape_env=ShapeEnv(), allow_non_fake_inputs=True)

    def constant(sizes: Sequence[Any]) -> list[int]:
        return [size.node.hint if isinstance(size, torch.SymInt) else size for size in sizes]

    def fake(value: Any) -> Any:
        if is_dtensor(value):
            local = fake(value._local_tensor)
            with mode:
                shape, stride = torch.Size(constant(value.shape)), tuple(constant(value.stride()))
                mesh, placements = value.device_mesh, value.placements
                return type(value).from_local(local, mesh, placements, shape=shape, stride=stride)
        if not isinstance(value, torch.Tensor):
            return constant([value])[0]
        with mode:
            geometry = constant(value.shape), constant(value.stride())
            return torch.empty_strided(*geometry, dtype=value.dtype, device=value.device)

    return [fake(value) for value in values]
