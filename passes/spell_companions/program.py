import torch


def inputs():
    return (torch.tensor([3.0, -1.0, 4.0, 1.5, -5.0, 9.0]),)


def example(x):
    return x[x > 0].sort().values * 2


def near_miss(x):
    return x.sort().values * 2
