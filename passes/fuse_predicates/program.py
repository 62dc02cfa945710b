import torch


def inputs():
    x = torch.arange(12.0).view(4, 3)
    return x, x % 2 == 0


def example(x, mask):
    keep = (x * 2 > 5) & mask
    return x[keep], keep


def near_miss(x, mask):
    return x[mask.any(1)]
