import torch


def inputs():
    return torch.arange(12.0), torch.arange(12) % 3 == 0


def example(x, mask):
    return x[mask]


def near_miss(x, mask):
    return x * mask
