import torch


def inputs():
    x = torch.arange(12.0).view(4, 3)
    return (x,)


def example(x):
    return x * torch.ones_like(x), x[x > 3]


def near_miss(x):
    return x.t(), x[x > 3]
