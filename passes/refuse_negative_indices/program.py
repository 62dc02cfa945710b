import torch


def inputs():
    return torch.arange(8.0), torch.tensor([3, 0, 5])


def example(x, index):
    # This is how a compile traces x.index_select(0, index).
    with torch.fx.traceback.annotate({"original_aten": torch.ops.aten.index_select.default}):
        return x[index]


def near_miss(x, index):
    return x[index]
