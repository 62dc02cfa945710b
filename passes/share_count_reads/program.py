import torch

OPTIONS = {"kernels": "triton"}


def inputs():
    return torch.arange(12.0), torch.arange(12) % 3 == 0


def example(x, mask):
    return x[mask], x[x > 4]


def near_miss(x, mask):
    return x[mask][x[mask] > 4]
