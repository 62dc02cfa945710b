import torch


def inputs():
    return torch.arange(12.0).view(6, 2), torch.tensor([2, 0, 2, 5, 0, 2])


def example(x, labels):
    total = 0
    for k in labels.unique():
        total = total + x[labels == k].mean(0)
    return total


def near_miss(x, labels):
    total = 0
    for k in (0, 2):
        total = total + x[labels == k].mean(0)
    return total
