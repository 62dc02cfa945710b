import torch


def inputs():
    return torch.arange(16.0).view(4, 2, 2), torch.arange(4) != 1


def example(x, mask):
    return torch.bmm(x[mask], x[mask])


def near_miss(x, mask):
    return torch.bmm(x, x)[mask]
