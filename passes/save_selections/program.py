import torch


def inputs():
    x = torch.arange(12.0).view(4, 3)
    return x, x % 2 == 0


def backward(function, *args):
    """Marks a call as AOTAutograd marks those of a joint graph's backward."""
    with torch.fx.traceback.annotate({"partitioner_tag": "is_backward"}):
        return function(*args)


def example(x, mask):
    return x[mask], backward(torch.where, mask, 0.0, x)


def near_miss(x, mask):
    return x[mask], backward(torch.where, ~mask, 0.0, x)
