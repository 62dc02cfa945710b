"""A mixture-of-experts layer of transformers on a GPU, in bfloat16 and with a real model's sizes.

    python -m benchmarks.experts [names...]

nzpass compiles the library's loop over the experts. The peers are that loop in eager, and the
library's own form without a loop, `experts_implementation="grouped_mm"`.
"""

import functools
import sys
import time

import torch

from benchmarks.tables import table
from examples.timing import race

# The experts, those that a token takes, the layer's width, and the width inside an expert.
LAYERS = {"many": (128, 8, 2048, 768), "few": (8, 2, 2048, 5632)}
# The tokens of a call, and whether it has a backward.
CALLS = {"decode": (4, False), "prefill": (4096, False), "train": (4096, True)}


def layer(name, implementation):
    from transformers import MixtralConfig
    from transformers.models.mixtral.modeling_mixtral import MixtralSparseMoeBlock

    fields = "num_local_experts", "num_experts_per_tok", "hidden_size", "intermediate_size"
    sizes = dict(zip(fields, LAYERS[name], strict=True))
    config = MixtralConfig(**sizes, experts_implementation=implementation)
    with torch.device("cuda"):
        block = MixtralSparseMoeBlock(config).eval().bfloat16()
    torch.manual_seed(0)
    for parameter in block.parameters():
        parameter.data.normal_(std=0.02)
    return block


def step(block, x, trains):
    with torch.set_grad_enabled(trains):
        result = block(x)
        leaves = [x, *block.parameters()]
        return result, *(torch.autograd.grad(result, leaves, x.detach()) if trains else ())


def peak_bytes(call):
    torch.cuda.reset_peak_memory_stats()
    before = torch.cuda.memory_allocated()
    call()
    return torch.cuda.max_memory_allocated() - before


def measure(name, use):
    torch.compiler.reset()
    (tokens, trains), loop = CALLS[use], layer(name, "eager")
    x = torch.randn(4, tokens // 4, LAYERS[name][2]).cuda().bfloat16().requires_grad_(trains)
    forms = {"nzpass": torch.compile(loop, backend="nzpass"), "eager": loop}
    forms["grouped_mm"] = layer(name, "grouped_mm")
    calls = {form: functools.partial(step, block, x, trains) for form, block in forms.items()}
    start, results = time.perf_counter(), calls["nzpass"]()
    compiling = time.perf_counter() - start
    for got, wanted in zip(results, calls["eager"](), strict=True):
        assert (got - wanted).norm() < 0.02 * wanted.norm()  # bfloat16 keeps 8 bits
    del results, got, wanted
    seconds = race(calls, rounds=5, finish=torch.cuda.synchronize)
    ours = seconds.pop("nzpass")
    ratios = (f"{peer / ours:.2f}x" for peer in seconds.values())
    memory = (f"{peak_bytes(calls[form]) / 2**20:.0f}" for form in ("nzpass", "eager"))
    return [name, use, f"{ours * 1e3:.2f}", *ratios, *memory, f"{compiling:.0f}"]


if __name__ == "__main__":
    rows = [measure(name, use) for name in sys.argv[1:] or LAYERS for use in CALLS]
    header = ["experts", "use", "ms", "vs eager", "vs grouped_mm", "MiB", "eager's", "compile, s"]
    print(f"torch {torch.__version__}, {torch.cuda.get_device_name()}\n\n{table(header, rows)}")
