import torch


def inputs():
    x = torch.arange(12.0).view(4, 3)
    return x, x % 2 == 0


def example(x, mask):
    return x[x > 4], x.masked_select(x > 4)


def near_miss(x, mask):
    first = x[mask]
    mask.logical_not_()
    return first, x[mask]
