import torch


def inputs():
    return torch.arange(16.0).view(4, 4), torch.arange(4) != 1


def example(x, mask):
    return (x[mask] + 1).view(-1)


def near_miss(x, mask):
    return (x[mask] + 1).view(-1, 2, 2)
