import torch


def inputs():
    x = torch.arange(12.0).view(4, 3)
    return x, x % 2 == 0


def example(x, mask):
    return x[mask], mask.nonzero()


def near_miss(x, mask):
    return x.unique(dim=0), torch.where(mask, x, 0)
