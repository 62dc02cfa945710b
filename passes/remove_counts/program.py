import torch


def inputs():
    x = torch.arange(12.0).view(4, 3)
    return x, x % 2 == 1


def example(x, mask):
    return x[mask].log().mean()


def near_miss(x, mask):
    return x[mask].cumsum(0).sum()


def write(x, mask):
    return x.index_put((mask,), 1 / x[mask])
