import torch
from torch.distributed.tensor import Replicate, Shard, distribute_tensor


def inputs(mesh):
    x = torch.zeros(64, 32)
    return [distribute_tensor(x, mesh, [placement]) for placement in (Shard(0), Replicate())]


def example(sharded, replicated):
    return (sharded * 2).nonzero(), sharded[:, :4]


def near_miss(sharded, replicated):
    return torch.where(sharded > 0, sharded, replicated)
