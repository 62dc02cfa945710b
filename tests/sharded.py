"""Programs on DTensors, and their comparison with one device."""

import contextlib
from unittest import mock

import torch
import torch.distributed as dist
from torch.distributed.device_mesh import init_device_mesh
from torch.distributed.tensor import DTensor, Replicate, distribute_tensor
from torch.distributed.tensor.debug import _clear_sharding_prop_cache
from torch.testing._internal.distributed.fake_pg import FakeStore
from torch.utils._pytree import tree_leaves, tree_map_only

from tests.harness import numbered


def distribute(tensor, mesh, placements):
    """Every rank has `tensor`. Under Partial, each holds a part that differs from the sum."""
    plain = [Replicate() if placement.is_partial() else placement for placement in placements]
    local = distribute_tensor(tensor.detach(), mesh, plain, src_data_rank=None).to_local().clone()
    for axis, placement in enumerate(placements):
        if placement.is_partial():
            first = mesh.get_coordinate()[axis] == 0
            local = local - (mesh.size(axis) - 1) if first else torch.ones_like(local)
    shape = {"shape": tensor.shape, "stride": tensor.contiguous().stride()}
    return DTensor.from_local(local, mesh, placements, **shape).requires_grad_(tensor.requires_grad)


def compare(run, function, mesh, *pairs, ours_alone=True, gradients=True):
    """Checks `run` on (tensor, placements) pairs against `function` on one device.

    Unless a gradient comes through `ours_alone`, DTensor's own operations choose its layout.
    """
    plain = [tensor.detach().clone().requires_grad_(tensor.requires_grad) for tensor, _ in pairs]
    sharded = [distribute(tensor, mesh, placements) for tensor, placements in pairs]
    result, wanted = run(*sharded), function(*plain)
    whole = tree_map_only(DTensor, DTensor.full_tensor, result)
    torch.testing.assert_close(whole, wanted, equal_nan=True)

    gradients &= any(getattr(each, "requires_grad", False) for each in tree_leaves(wanted))
    if gradients:
        for outputs in (whole, wanted):
            differentiable = [t for t in tree_leaves(outputs) if getattr(t, "requires_grad", False)]
            sum((t * numbered(t.shape)).sum() for t in differentiable).backward()
    for ours, theirs in zip(sharded, plain, strict=True):
        torch.testing.assert_close(ours.full_tensor(), theirs)
        if theirs.grad is not None:
            torch.testing.assert_close(ours.grad.full_tensor(), theirs.grad, equal_nan=True)
            if ours_alone and not any(placement.is_partial() for placement in ours.placements):
                assert ours.grad.placements == ours.placements
    return result


def as_one_node():
    """Has a program with several results compiled, for `compare`, which differentiates them all."""
    return mock.patch("nzpass.capture.results.results_fed", lambda graph: {})


def traced(function, *inputs):
    """A graph as Dynamo's is, with values on its inputs alone."""
    module = torch.fx.symbolic_trace(function)
    for node, value in zip(module.graph.find_nodes(op="placeholder"), inputs, strict=True):
        node.meta["example_value"] = value
    return module


@contextlib.contextmanager
def fake_mesh(*shape, rank=0):
    """A mesh whose collectives do nothing, for looking at plans."""
    dist.init_process_group(
        "fake", store=FakeStore(), rank=rank, world_size=torch.Size(shape).numel()
    )
    try:
        yield init_device_mesh("cpu", shape, mesh_dim_names=("dp", "tp", "sp")[: len(shape)])
    finally:
        dist.destroy_process_group()
        _clear_sharding_prop_cache()
