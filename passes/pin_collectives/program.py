import torch
from torch.distributed.tensor import Shard, distribute_tensor


def inputs(mesh):
    x = distribute_tensor(torch.arange(24.0).view(8, 3), mesh, [Shard(0)])
    return x.requires_grad_(), distribute_tensor(torch.arange(8) % 2 == 0, mesh, [Shard(0)])


def example(x, mask):
    return x[mask].sum()


def near_miss(x, mask):
    return x * mask[:, None]
