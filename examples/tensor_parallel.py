"""A tensor-parallel model trained with a masked loss, beside the same run on one device.

torchrun --standalone --nproc-per-node 2 -m examples.tensor_parallel
"""

import copy

import torch
import torch.distributed as dist
import torch.nn.functional as F
from torch import nn
from torch.distributed.device_mesh import init_device_mesh
from torch.distributed.tensor import Shard, distribute_tensor
from torch.distributed.tensor.parallel import ColwiseParallel, RowwiseParallel, parallelize_module

import nzpass

TOKENS, WIDTH, CLASSES = 101, 32, 10


class Tagger(nn.Module):
    def __init__(self):
        super().__init__()
        self.up, self.down = nn.Linear(WIDTH, 4 * WIDTH), nn.Linear(4 * WIDTH, CLASSES)

    def forward(self, tokens, labels):
        logits = self.down(F.gelu(self.up(tokens)))
        labelled = labels >= 0
        return F.cross_entropy(logits[labelled], labels[labelled])


def train(model, batches):
    optimizer, losses = torch.optim.SGD(model.parameters(), lr=0.5), []
    for batch in batches:
        optimizer.zero_grad()
        loss = model(*batch)
        loss.backward()
        optimizer.step()
        losses.append(loss.item())
    return losses


def main():
    dist.init_process_group("gloo")
    mesh = init_device_mesh("cpu", (dist.get_world_size(),), mesh_dim_names=("tp",))
    torch.manual_seed(0)
    single = Tagger()
    batches = []
    for _ in range(6):
        tokens = torch.randn(TOKENS, WIDTH)
        labels = tokens[:, :CLASSES].argmax(1).masked_fill(torch.rand(TOKENS) < 0.4, -1)
        batches.append((tokens, labels))

    # The hidden width is sharded, and the logits come out sharded by token, unevenly.
    plan = {
        "up": ColwiseParallel(),
        "down": RowwiseParallel(output_layouts=Shard(0), use_local_output=False),
    }
    parallel = parallelize_module(copy.deepcopy(single), mesh, plan)
    sharded = [(tokens, distribute_tensor(labels, mesh, [Shard(0)])) for tokens, labels in batches]

    report = nzpass.explain(parallel)(*sharded[0])
    losses, wanted = train(nzpass.compile(parallel), sharded), train(single, batches)
    torch.testing.assert_close(losses, wanted, rtol=1e-5, atol=1e-5)
    if dist.get_rank() == 0:
        print(report, "\n\nstep  parallel  one device")
        for step, pair in enumerate(zip(losses, wanted, strict=True)):
            print("{:4}  {:8.5f}  {:10.5f}".format(step, *pair))
        print("The losses match.")
    dist.destroy_process_group()


if __name__ == "__main__":
    main()
