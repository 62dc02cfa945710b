"""What a compiled call costs, and how the time of a compile grows with the rounds of a loop.

python -m benchmarks.overheads [calls | compiles]
"""

import functools
import sys
import tempfile

import torch

from benchmarks.streams import processor_seconds
from benchmarks.tables import table
from examples.timing import compiled, race

ROUNDS = 200


def select(x):
    return x[x > 0.5]


def select_often(x, rounds):
    for _ in rounds.tolist():
        kept = x[x > 0.5]
    return kept


def calls():
    x, rounds, rows = torch.rand(128), torch.arange(ROUNDS), []
    # Flattened, the loop would be one call in all.
    options = {"strict": True, "disable": ["flatten_loops"]}
    for work, function, inputs, count in [
        ("a whole function", select, (x,), 1),
        ("a part of a loop", lambda x, n: select_often(x, n[n >= 0]), (x, rounds), ROUNDS),
    ]:
        forms = {
            "nzpass": compiled(function, backend="nzpass", options=options),
            "stock": compiled(function, fullgraph=count == 1),
            "eager": function,
        }
        seconds = race({name: functools.partial(f, *inputs) for name, f in forms.items()}, 45)
        ratios = [f"{seconds[peer] / seconds['nzpass']:.2f}" for peer in ("eager", "stock")]
        rows.append([work, f"{seconds['nzpass'] / count * 1e6:.1f}", *ratios])
    print(table(["`x[x > t]` on 128 elements, as", "µs", "eager", "stock"], rows))


def kmeans(x, rounds):
    centres = x[:10].clone()
    for _ in range(rounds):
        nearest = torch.cdist(x, centres).argmin(1)
        for k in range(10):
            centres[k] = x[nearest == k].mean(0)
    return centres


def history(x, rounds):
    means = []
    for _ in range(rounds):
        x = x * 0.9 + x.sin() * 0.1
        means.append(x.mean().item())
    return means


def listed(x, length):
    sizes = (torch.arange(len(x)) % length).bincount().tolist()
    return x.split(sizes)[0] * 2, max(sizes)


def compile_seconds(function, *calls):
    """Those of the first call, and of all, with an empty cache."""
    with tempfile.TemporaryDirectory() as cache, torch._inductor.utils.fresh_cache(dir=cache):
        torch.compiler.reset()
        fast, start, seconds = torch.compile(function, backend="nzpass"), processor_seconds(), []
        for arguments in calls:
            fast(*arguments)
            seconds.append(processor_seconds() - start)
    return seconds[0], seconds[-1]


def ranked(scores, boxes):
    keep = scores > 0.5
    return boxes[keep][scores[keep].argsort()], (scores[keep] * 9).long().bincount()


def compiles():
    torch._inductor.config.compile_threads, x, rows = 1, torch.rand(20_000, 8), []
    compile_seconds(kmeans, (x, 1))  # loads the compiler
    for work, function, few in [
        ("k-means with 10 clusters, 5 and 50 rounds", kmeans, 5),
        ("30 and 300 rounds of `x.mean().item()`", history, 30),
        ("`tolist()` of 30 and 300 sizes", listed, 30),
    ]:
        rows.append((work, *(compile_seconds(function, (x, n))[0] for n in (few, 10 * few))))
    stream = [(torch.rand(n), torch.rand(n, 4)) for n in (9000, 7000, 12001, 500, 8000, 3000)]
    rows.append(
        ("a filter, a sort and a count, on one size and on six", *compile_seconds(ranked, *stream))
    )
    cells = [[work, f"{few:.1f}", f"{many:.1f}", f"{many / few:.2f}"] for work, few, many in rows]
    print(table(["compile", "s, the smaller", "s, the larger", "ratio"], cells))


if __name__ == "__main__":
    torch.set_num_threads(1)
    print(f"torch {torch.__version__}")
    for name in sys.argv[1:] or ["calls", "compiles"]:
        {"calls": calls, "compiles": compiles}[name]()
