import torch


def inputs():
    x, w = (torch.arange(n * 64.0).view(n, 64) % 3 for n in (512, 64))
    return x, w, torch.arange(512) % 7 == 0


def example(x, w, mask):
    return (x @ w).relu()[mask]


def near_miss(x, w, mask):
    return (x @ w).softmax(0)[mask]
