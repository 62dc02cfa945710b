import torch


def inputs():
    return (torch.arange(1.0, 13.0),)


def example(x):
    return x.to(torch.uint8).amin()


def near_miss(x):
    return x.to(torch.int16).amin()
