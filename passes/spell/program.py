import torch


def inputs():
    x = torch.arange(12.0).view(4, 3)
    return x, x % 2 == 0


def example(x, mask):
    return x[mask], x[:, mask[0]], mask.nonzero()


def near_miss(x, mask):
    return x.index_put((mask,), x.flatten()[:6])
