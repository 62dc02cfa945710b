"""The plans of sharding="auto" against "replicate", on gloo processes.

    torchrun --standalone --nproc-per-node 2 -m benchmarks.sharded
    python -m benchmarks.sharded      # the time to plan for 1024 ranks

Bytes are read off the collectives that ran: each one's input, as a ring would send it. Memory is
the most that a step holds at once, besides its inputs. A step includes its backward.
"""

import itertools
import math
import os
import statistics
import time

import torch
import torch.distributed as dist
import torch.nn.functional as F
from torch.distributed.device_mesh import init_device_mesh
from torch.distributed.tensor import Replicate, Shard, distribute_tensor
from torch.profiler import ProfilerActivity, profile
from torch.utils._pytree import tree_leaves

import nzpass
from benchmarks.tables import table
from examples.timing import compiled

ROWS, WIDTH, CLASSES = 20_001, 64, 128
ITEM_BYTES = {"float": 4, "double": 8, "long int": 8, "int": 4, "unsigned char": 1, "bool": 1}


def update(h, y, w):
    out = h.clone()
    out[y >= 0] = F.gelu(h[y >= 0] @ w[:WIDTH])
    return out


WORKS = {
    "masked loss": lambda h, y, w: F.cross_entropy(F.linear(h[y >= 0], w), y[y >= 0]),
    "max and var": lambda h, y, w: h[y >= 0].max() + h[y >= 0].var(),
    "out[m] = f(h[m])": update,
    "bincount": lambda h, y, w: torch.bincount(y[y >= 0]),
    "unique": lambda h, y, w: y.unique(return_counts=True),
    "topk of 100": lambda h, y, w: h[h > -1].topk(100).values.mean(),
    "median": lambda h, y, w: h[h > -1].median(),
    "quantile": lambda h, y, w: h[h > -1].quantile(0.99),
    "h[m], returned": lambda h, y, w: h[y >= 0],
    "nonzero": lambda h, y, w: (h > 2).nonzero(),
}


def sample(rows, mesh):
    """Sharded activations, labels of which half are -1, and a replicated weight."""
    torch.manual_seed(0)
    h, w = torch.randn(rows, WIDTH, requires_grad=True), torch.randn(CLASSES, WIDTH)
    y = (torch.arange(rows) % CLASSES).masked_fill(torch.rand(rows) < 0.5, -1)
    placed = (h, Shard(0)), (y, Shard(0)), (w.requires_grad_(), Replicate())
    return [distribute_tensor(t, mesh, [p] * mesh.ndim, src_data_rank=None) for t, p in placed]


def stepping(function, inputs):
    def step():
        # Reading a shard waits for a collective that is still in flight.
        result = tree_leaves(function(*inputs))[0].to_local()[...]
        if result.requires_grad:
            torch.autograd.grad(result.sum(), inputs[::2], allow_unused=True)
        return result

    return step


def traffic(call):
    """The bytes that this rank sends in one call, and the most that it holds at once."""
    nzpass.empty_cache()  # A storage that was kept would not show in the profile.
    with profile(activities=[ProfilerActivity.CPU], record_shapes=True, profile_memory=True) as run:
        call()
    ranks, sent = dist.get_world_size(), 0
    events = sorted(run.profiler.kineto_results.events(), key=lambda event: event.start_ns())
    for event in events:
        if event.name().startswith("gloo:"):
            size = math.prod(event.shapes()[0]) * ITEM_BYTES[event.dtypes()[0]]
            sent += size * (ranks - 1) * (1 if "gather" in event.name() else 2 / ranks)
    changes = (event.nbytes() for event in events if event.name() == "[memory]")
    return round(sent), max(itertools.accumulate(changes))


def race(calls, rounds=11):
    """Median seconds. The ranks have to make the same calls, so their number is fixed."""
    times = {name: [] for name in calls}
    for _ in range(rounds):
        for name, call in calls.items():
            dist.barrier()
            start = time.perf_counter()
            call()
            times[name].append(time.perf_counter() - start)
    return {name: statistics.median(values) for name, values in times.items()}


def on_gloo():
    dist.init_process_group("gloo")
    inputs = sample(ROWS, init_device_mesh("cpu", (dist.get_world_size(),)))
    lines, modes = [], ("auto", "replicate")
    for work, function in WORKS.items():
        fast = {m: compiled(function, backend="nzpass", options={"sharding": m}) for m in modes}
        steps = {mode: stepping(each, inputs) for mode, each in fast.items()}
        torch.testing.assert_close(*(step() for step in steps.values()), rtol=1e-4, atol=1e-4)
        seconds = race(steps)
        sent, held = zip(*map(traffic, steps.values()), strict=True)
        speed = f"{seconds['auto'] * 1e3:.1f}", f"{seconds['replicate'] / seconds['auto']:.1f}x"
        lines.append([work, *speed, *(f"{n:,}" for n in sent), *(f"{n / 1e6:.2f}" for n in held)])
    if dist.get_rank() == 0:
        header = ["work", "auto, ms", "vs replicate", "bytes sent", "by replicate"]
        print(table([*header, "peak MB", "of replicate"], lines))
    dist.destroy_process_group()


def planning():
    from torch.testing._internal.distributed.fake_pg import FakeStore

    dist.init_process_group("fake", store=FakeStore(), rank=0, world_size=1024)
    for shape in [(1024,), (32, 32)]:
        inputs = sample(ROWS, init_device_mesh("cpu", shape))
        for work in ("masked loss", "nonzero"):
            module = torch.fx.symbolic_trace(WORKS[work])
            for node, value in zip(module.graph.nodes, inputs, strict=False):
                node.meta["example_value"] = value
            start = time.perf_counter()
            nzpass.rewrite(module)
            print(f"The layout passes, {work}, mesh {shape}: {time.perf_counter() - start:.2f} s")


if __name__ == "__main__":
    on_gloo() if "RANK" in os.environ else planning()
