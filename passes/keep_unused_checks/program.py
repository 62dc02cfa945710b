import torch


def inputs():
    x = torch.arange(12.0).view(4, 3)
    return x, torch.tensor([1, 2])


def example(x, ids):
    x[ids]
    return x[x > 3]


def near_miss(x, ids):
    x.exp()
    return x[x > 3]
