"""A model under FSDP2 and tensor parallelism, trained with a masked loss, beside one device.

torchrun --standalone --nproc-per-node 4 -m examples.tensor_parallel
"""

import copy

import torch
import torch.distributed as dist
import torch.nn.functional as F
from torch import nn
from torch.distributed.device_mesh import init_device_mesh
from torch.distributed.fsdp import fully_shard
from torch.distributed.tensor import DTensor, Shard, distribute_module, distribute_tensor
from torch.distributed.tensor.parallel import ColwiseParallel, RowwiseParallel, parallelize_module

import nzpass

BATCH, LENGTH, WIDTH, CLASSES = 4, 26, 32, 10


def masked_loss(head, hidden, labels):
    return F.cross_entropy(head(hidden[labels >= 0]), labels[labels >= 0])


def large_weights(weight):
    return weight[weight.abs() > 0.15]


def train(trunk, head, loss_of, batches):
    optimizers = [torch.optim.SGD(part.parameters(), lr=0.5) for part in (trunk, head)]
    losses = []
    for tokens, labels in batches:
        loss = loss_of(head, trunk(tokens), labels)
        loss.backward()
        for optimizer in optimizers:
            optimizer.step()
            optimizer.zero_grad()
        losses.append(loss.item())
    return losses


def main():
    dist.init_process_group("gloo")
    mesh = init_device_mesh("cpu", (dist.get_world_size() // 2, 2), mesh_dim_names=("dp", "tp"))
    torch.manual_seed(0)
    trunk = nn.Sequential(nn.Linear(WIDTH, 4 * WIDTH), nn.GELU(), nn.Linear(4 * WIDTH, WIDTH))
    head, batches = nn.Linear(WIDTH, CLASSES), []
    for _ in range(6):
        tokens = torch.randn(BATCH, LENGTH, WIDTH)
        labels = tokens[..., :CLASSES].argmax(-1).masked_fill(torch.rand(BATCH, LENGTH) < 0.4, -1)
        batches.append((tokens, labels))

    # The trunk's width is sharded over tp, and its output comes out sharded by position.
    plan = {"0": ColwiseParallel(), "2": RowwiseParallel(output_layouts=Shard(1))}
    parallel = parallelize_module(copy.deepcopy(trunk), mesh["tp"], plan)
    fully_shard(parallel, mesh=mesh["dp"])
    # The loss is already the mean over all ranks' tokens, so FSDP2 adds their gradients.
    parallel.set_force_sum_reduction_for_comms(True)
    parallel.set_gradient_divide_factor(1.0)
    replicated_head = distribute_module(copy.deepcopy(head), mesh)

    by_token, fast = [Shard(0), Shard(1)], nzpass.compile(masked_loss)
    own = [
        (
            x.chunk(mesh["dp"].size())[mesh.get_local_rank("dp")],
            distribute_tensor(y, mesh, by_token),
        )
        for x, y in batches
    ]

    def sharded_loss(head, hidden, labels):
        return fast(head, DTensor.from_local(hidden, mesh, by_token), labels)

    losses = train(parallel, replicated_head, sharded_loss, own)
    wanted = train(trunk, head, masked_loss, batches)
    torch.testing.assert_close(losses, wanted, rtol=1e-5, atol=1e-5)

    with torch.no_grad():  # this weight has FSDP2's strided shards
        large = nzpass.compile(large_weights)(parallel[0].weight)
        torch.testing.assert_close(large.to_local(), large_weights(trunk[0].weight))
        hidden = distribute_tensor(trunk(batches[0][0]), mesh, by_token)
    report = nzpass.explain(masked_loss)(replicated_head, hidden, own[0][1])
    if dist.get_rank() == 0:
        print(report, "\n\nstep  parallel  one device")
        for step, pair in enumerate(zip(losses, wanted, strict=True)):
            print("{:4}  {:8.5f}  {:10.5f}".format(step, *pair))
        print("The losses match.")
    dist.destroy_process_group()


if __name__ == "__main__":
    main()
