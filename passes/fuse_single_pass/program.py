import torch


def inputs():
    return torch.arange(12.0), torch.arange(12.0) % 3


def example(x, y):
    return x[x > y]


def near_miss(x, y):
    return x[y > 1]
