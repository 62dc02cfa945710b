import torch


def inputs():
    x = torch.arange(12.0).view(4, 3)
    return x.requires_grad_(), x % 2 == 0


def example(x, mask):
    return x[mask].sin().sum()


def near_miss(x, mask):
    return x.sin()[mask].sum()
