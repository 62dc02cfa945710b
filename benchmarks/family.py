"""The cases of `benchmarks.cpu` for isin, unique, repeat_interleave and training."""

from collections.abc import Iterator

import numpy as np
import torch

from benchmarks.cases import Case

SIZE = 2**20


def isin(x, members):
    return torch.isin(x, members)


def unique(x):
    return x.unique()


def unique_in_full(x):
    return x.unique(return_inverse=True, return_counts=True)


def unique_consecutive(x):
    return x.unique_consecutive(return_counts=True)


def repeat(x, counts):
    return x.repeat_interleave(counts)


def repeat_numbers(counts):
    return torch.repeat_interleave(counts)


def bincount(x):
    return x.bincount()


def doubled(x, mask):
    return x[mask] * 2


def scatter(x, mask, source):
    return x.masked_scatter(mask, source)


def unmasked() -> Iterator[Case]:
    import polars

    for kind, bound in (("ids below 200,000", 200_000), ("wide int64", 2**62)):
        pool = torch.randint(bound, [200_000]) if bound > 200_000 else torch.arange(bound)
        x = pool[torch.randint(len(pool), [SIZE])]
        series = polars.Series(x.numpy())
        for size in (4, 64, 4096, 100_000):
            members = pool[torch.randperm(len(pool))[:size]]
            listed = polars.Series(members.numpy()).implode()
            others = {
                "numpy": lambda x=x, m=members: np.isin(x.numpy(), m.numpy()),
                "polars": lambda s=series, m=listed: s.is_in(m),
            }
            yield Case(f"isin, {kind}, {size} members", None, isin, (x, members), others)

    ids = torch.randint(200_000, [SIZE])
    inputs = {
        "ids below 200,000": ids,
        "float32": torch.randn(SIZE),
        "wide int64": torch.randint(2**62, [SIZE]),
    }
    for kind, x in inputs.items():
        others = {"polars": polars.Series(x.numpy()).unique}
        yield Case(f"unique, {kind}", None, unique, (x,), others)
        yield Case(f"unique with inverse and counts, {kind}", None, unique_in_full, (x,), {})
    yield Case("unique_consecutive with counts", None, unique_consecutive, (ids.sort().values,), {})
    yield Case("bincount", None, bincount, (ids,), {"numpy": lambda: np.bincount(ids.numpy())})

    x, counts = torch.rand(SIZE), torch.randint(4, [SIZE])
    others = {"numpy": lambda: np.repeat(x.numpy(), counts.numpy())}
    yield Case("repeat_interleave of float32, counts 0 to 3", None, repeat, (x, counts), others)
    numbers = np.arange(SIZE)
    others = {"numpy": lambda: np.repeat(numbers, counts.numpy())}
    yield Case("repeat_interleave(counts), 0 to 3", None, repeat_numbers, (counts,), others)


def family(density: float) -> Iterator[Case]:
    x, mask = torch.rand(SIZE), torch.rand(SIZE) < density
    leaf = x.clone().requires_grad_()
    yield Case("x[mask] * 2, forward and backward", density, doubled, (leaf, mask), {})
    yield Case("masked_scatter", density, scatter, (x, mask, torch.rand(SIZE)), {})
    if density == 0.5:
        yield from unmasked()
