import torch


def inputs():
    x = torch.arange(12.0).view(4, 3)
    return x, x % 2 == 0


def example(x, mask):
    return x[mask], x[:, mask[0]], mask.nonzero()


def near_miss(x, mask):
    return x.index_put((mask[:, 0], torch.arange(2)), x[0, 0])


def masked_write(x, mask):
    return x.index_put((mask,), x.flatten()[:6]), x.index_put((mask[:, 0],), x[0])


def masked_scatter(x, mask):
    return x.masked_scatter(mask[:, :1], x)


def isin(x, mask):
    return torch.isin(x, torch.arange(3), invert=True)


def unique_consecutive(x, mask):
    return mask.unique_consecutive(return_counts=True)


def unique(x, mask):
    return (x % 5).unique(return_inverse=True)


def repeat_interleave(x, mask):
    return x.repeat_interleave(mask.sum(1), 0)


def bincount(x, mask):
    return mask.sum(1).bincount(x[:, 0], minlength=4)


def count_nonzero(x, mask):
    return x.count_nonzero()


def nonzero_static(x, mask):
    return mask.nonzero_static(size=8)
