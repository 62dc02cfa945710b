import torch


def inputs():
    return torch.arange(8.0), torch.arange(8) != 1


def example(x, mask):
    return x[mask] * 2


def near_miss(x, mask):
    return x[mask] * 2, x[mask]
