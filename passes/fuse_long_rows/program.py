import torch


def inputs():
    return torch.arange(512.0).view(4, 128), torch.arange(4) != 1


def example(x, mask):
    return x[mask] * 2


def near_miss(x, mask):
    return x[:, :2][mask] * 2
