"""The plans of sharding="auto" against "replicate", on gloo processes.

    torchrun --standalone --nproc-per-node 2 -m benchmarks.sharded
    python -m benchmarks.sharded      # the time to plan for 1024 ranks

Bytes are read off the collectives that ran: each one's input, as a ring would send it.
"""

import math
import os
import statistics
import time

import torch
import torch.distributed as dist
from torch.distributed.device_mesh import init_device_mesh
from torch.distributed.tensor import DTensor, Shard
from torch.profiler import ProfilerActivity, profile

import nzpass
from benchmarks.tables import table
from examples.timing import compiled

LENGTH = 2**24
ITEM_BYTES = {"float": 4, "long int": 8, "int": 4, "unsigned char": 1, "bool": 1}
WORKS = {
    "nonzero": (lambda x: x.nonzero(), 2),
    "x[mask]": (lambda x: x[x > 0], None),
    "x[mask].sum()": (lambda x: x[x > 0].sum(), 20),
}


def traffic(call):
    """The bytes that this rank sends in one call, and the largest tensor that it allocates."""
    with profile(activities=[ProfilerActivity.CPU], record_shapes=True, profile_memory=True) as run:
        call()
    ranks, sent = dist.get_world_size(), 0
    events = run.profiler.kineto_results.events()
    for event in events:
        if event.name() in ("gloo:all_gather", "gloo:all_reduce"):
            size = math.prod(event.shapes()[0]) * ITEM_BYTES[event.dtypes()[0]]
            sent += size * (ranks - 1) * (1 if "gather" in event.name() else 2 / ranks)
    return round(sent), max(event.nbytes() for event in events if event.name() == "[memory]")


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
    mesh = init_device_mesh("cpu", (dist.get_world_size(),))
    torch.manual_seed(dist.get_rank())
    lines = []
    for work, (function, target) in WORKS.items():
        modes = ("auto", "replicate")
        fast = {m: compiled(function, backend="nzpass", options={"sharding": m}) for m in modes}
        for density in (0.01, 0.5, 0.9):
            local = (torch.rand(LENGTH // mesh.size()) - (1 - density)).clamp(min=0)
            x = DTensor.from_local(local, mesh, [Shard(0)])
            # Reading the shard waits for a collective that is still in flight.
            calls = {mode: lambda f=f, x=x: f(x).to_local()[...] for mode, f in fast.items()}
            for call in calls.values():
                torch.testing.assert_close(call(), function(x.full_tensor()), rtol=1e-4, atol=0)
            seconds = race(calls)
            (sent, largest), (plainly_sent, _) = (traffic(calls[mode]) for mode in modes)
            ratio = seconds["replicate"] / seconds["auto"]
            verdict = f"{target}x: {'met' if ratio >= target else 'MISSED'}" if target else ""
            cells = [
                f"{seconds['auto'] * 1e3:.1f}",
                f"{ratio:.1f}x",
                f"{sent:,}",
                f"{plainly_sent:,}",
            ]
            lines.append([work, f"{density:.0%}", *cells, f"{largest / 2**20:.1f}", verdict])
    if dist.get_rank() == 0:
        header = ["work", "selected", "auto, ms", "vs replicate", "bytes sent", "by replicate"]
        print(table([*header, "largest tensor, MiB", "target"], lines))
    dist.destroy_process_group()


def planning():
    from torch.testing._internal.distributed.fake_pg import FakeStore

    dist.init_process_group("fake", store=FakeStore(), rank=0, world_size=1024)
    for shape, placements in [((1024,), [Shard(0)]), ((32, 32), [Shard(0), Shard(1)])]:
        x = DTensor.from_local(torch.zeros(128, 128), init_device_mesh("cpu", shape), placements)
        module = torch.fx.symbolic_trace(lambda x: (x.nonzero(), x[x > 0], x[x > 1].sum()))
        next(iter(module.graph.nodes)).meta["example_value"] = x
        start = time.perf_counter()
        nzpass.rewrite(module)
        seconds = time.perf_counter() - start
        print(f"The layout passes, three sites, mesh {shape}: {seconds:.2f} s (target: 2 s)")


if __name__ == "__main__":
    on_gloo() if "RANK" in os.environ else planning()
