import torch


def inputs():
    return (torch.arange(64.0).view(4, 16).sin(),)


def example(x):
    return x.argmin(1).nonzero()


def near_miss(x):
    return x.argmin(0).nonzero()
