import torch


def inputs():
    x = torch.arange(12.0).view(4, 3)
    return x, x % 2 == 0


def example(x, mask):
    return x[mask.nonzero(as_tuple=True)], x[mask[:, 0].nonzero()]


def near_miss(x, mask):
    return x[mask[:2].nonzero(as_tuple=True)]
