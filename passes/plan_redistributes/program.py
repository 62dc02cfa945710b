import torch
from torch.distributed.tensor import Replicate, Shard, distribute_tensor


def inputs(mesh):
    x = torch.zeros(64, 32)
    return [distribute_tensor(x, mesh, [placement]) for placement in (Shard(0), Replicate())]


def example(sharded, replicated):
    return sharded.nonzero(), sharded[sharded > 0], sharded[sharded > 1].sum()


def near_miss(sharded, replicated):
    return replicated.nonzero(), sharded[:, :4]
