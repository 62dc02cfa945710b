"""What each real process of test_sharded_gloo.py runs, under torchrun."""

import sys

import pytest
import torch
import torch.distributed as dist
import torch.nn.functional as F
from torch.distributed.device_mesh import init_device_mesh
from torch.distributed.tensor import Partial, Replicate, Shard
from torch.utils._pytree import tree_leaves
from torch.utils.checkpoint import checkpoint

import nzpass
from nzpass.backend import Backend
from tests.harness import numbered, ops_run, random_mask
from tests.sharded import as_one_node, compare, distribute

R, S0, S1 = Replicate(), Shard(0), Shard(1)


def checked(function, mesh, *pairs, sharding="auto", **arguments):
    report = nzpass.Report()
    options = {"sharding": sharding, "strict": True}
    fast = torch.compile(
        function, backend=Backend(report), options=options, fullgraph=True, **arguments
    )
    result = compare(fast, function, mesh, *pairs)
    inputs = [distribute(tensor, mesh, placements) for tensor, placements in pairs]
    assert "aten::nonzero" not in ops_run(lambda: fast(*inputs))
    return result, report


def everything(x, rows):
    filled = x * 2
    filled[rows] = 7.0
    return (
        *((x % 3).nonzero(), torch.where(x > 50), x[x > 50], x[rows], x[x < 30].sum()),
        *(x[x < 30].mean(), filled, x[:, 2:5], x[1:4], torch.isin(x, x[0:1])),
    )


def same_in_both_modes(mesh, placements, row_placements):
    pairs = (numbered((9, 31)).requires_grad_(), placements), (random_mask(9, 0.5), row_placements)
    (auto, cheap), (plain, costly) = (
        checked(everything, mesh, *pairs, sharding=mode) for mode in ("auto", "replicate")
    )
    assert [t.placements for t in tree_leaves(auto)] == [t.placements for t in tree_leaves(plain)]
    assert "bitmap" not in str(costly) and "bitmap" in str(cheap)


def on_a_line():
    mesh = init_device_mesh("cpu", (2,), mesh_dim_names=("tp",))
    same_in_both_modes(mesh, [S0], [S0])
    x, rows = numbered((9, 31)).requires_grad_(), torch.arange(9) % 3 > 0

    def consumers(x, y, rows, weight):
        loss = F.mse_loss(x[rows], y[rows]) + checkpoint(
            lambda v: v[v > 50].square().mean(), x, use_reentrant=False
        )
        counted = x * x[x > 50].shape[0] * (x > 90).nonzero().numel()
        return loss, (x[rows] @ weight).relu(), counted, x[rows.nonzero()[:, 0]], x[rows, 2:4]

    checked(
        consumers, mesh, (x, [S0]), (x.detach() * 2, [S0]), (rows, [S0]), (numbered((31, 4)), [S1])
    )
    checked(lambda x: (x.nonzero(), x[x > 50]), mesh, (x.detach() - 8, [Partial()]))

    # Bools travel as one byte each, as the cost model says.
    for mode in ("auto", "replicate"):
        flags = [(random_mask(900, 0.5), [S0]) for _ in range(2)]
        fast = nzpass.compile(lambda a, b: a[b], options={"sharding": mode})
        compare(fast, lambda a, b: a[b], mesh, *flags)
        with torch.profiler.profile(record_shapes=True) as run:
            fast(*(distribute(tensor, mesh, placements) for tensor, placements in flags))
        events = run.profiler.kineto_results.events()
        sent = {e.dtypes()[0] for e in events if e.name() == "gloo:all_gather"}
        assert sent == {"unsigned char"} | ({"long int"} if mode == "auto" else set())

    def write(x, rows):
        x[rows] = x[rows].flip(0)
        x[x > 100] = -1

    compare(nzpass.compile(write), write, mesh, (x.detach(), [S0]), (rows, [R]))

    # The first rank's shard has 5 rows for both 10 and 9, and the second's is empty for 1.
    def select(x):
        return x[x > 50], x.nonzero()

    for dynamic in (None, True):
        torch._dynamo.reset()
        fast = nzpass.compile(select, dynamic=dynamic)
        for length in (8, 10, 9, 1, 10) if dynamic else (8, 10, 9, 1, 2, 3, 4, 5, 6, 7, 9):
            compare(fast, select, mesh, (numbered((length, 12)), [S0]))

    # An error is raised on every rank, so that they can all go on.
    with pytest.raises(nzpass.LayoutError, match="dimension 0"):
        nzpass.compile(lambda x: x.nonzero(), options={"sharding": "forbid"})(
            distribute(x, mesh, [S0])
        )
    dist.barrier()


def writes_and_columns():
    mesh = init_device_mesh("cpu", (2,), mesh_dim_names=("tp",))
    x, columns = numbered((5, 4)).requires_grad_(), torch.tensor([1, 0, 1, 1]).bool()
    checked(lambda x, m: (x[:, m], x[:, m].square().sum()), mesh, (x, [S0]), (columns, [R]))

    def fill(x, mask, value=7.0):
        y = x * 2
        y[mask] = value
        return y + 0

    compare(nzpass.compile(fill), fill, mesh, (x, [Partial()]), (x > 50, [R]))
    value, inputs = (
        torch.tensor(3.0, requires_grad=True),
        [distribute(t, mesh, [S0]) for t in (x, x > 50)],
    )
    nzpass.compile(fill)(*inputs, value).full_tensor().sum().backward()
    assert value.grad == (x > 50).sum()

    with pytest.raises(nzpass.LayoutError, match="would not reach"):
        nzpass.compile(lambda x: (x * 1)[1:4].add_(1))(inputs[0])


def on_a_square():
    mesh = init_device_mesh("cpu", (2, 2), mesh_dim_names=("dp", "tp"))
    same_in_both_modes(mesh, [S0, S1], [S0, R])
    checked(
        lambda x: (x.nonzero(), x[x > 50]), mesh, (numbered((5, 30)).requires_grad_(), [S0, S0])
    )


if __name__ == "__main__":
    dist.init_process_group("gloo")
    torch.manual_seed(0)
    with as_one_node():
        globals()[sys.argv[1]]()
    print(f"rank {dist.get_rank()} is done", flush=True)
    dist.destroy_process_group()
