"""The cases of `benchmarks.cpu` for sorts, ranks, distinct rows, scatters and suppression."""

import importlib.util
from collections.abc import Iterator

import numpy as np
import torch

from benchmarks.cases import Case

SIZE = 2**20


def _selected(name, ours, theirs, x, mask):
    others = {"numpy": lambda a=x.numpy(), m=mask.numpy(): theirs(a[m])}  # noqa: B008
    return Case(name, None, ours, (x, mask), others)


def _searched(x, mask, bounds):
    return torch.searchsorted(bounds, x[mask])


def _pooled(x, ids):
    distinct, inverse = ids.unique(return_inverse=True)
    return x.new_zeros(len(distinct), x.shape[1]).index_add(0, inverse, x)


def _largest_of_runs(x, counts):
    places = torch.repeat_interleave(counts)[:, None].expand_as(x)
    return x.new_zeros(len(counts), x.shape[1]).scatter_reduce(0, places, x, "amax")


def orders(density: float) -> Iterator[Case]:
    if density != 0.5:
        return
    x, mask = torch.randn(SIZE), torch.rand(SIZE) < 0.5
    works = {
        "sort, values": (lambda x, m: x[m].sort().values, np.sort),
        "argsort, stable": (lambda x, m: x[m].argsort(stable=True), np.argsort),
        "sort, descending": (
            lambda x, m: x[m].sort(descending=True, stable=True),
            lambda a: a[np.argsort(-a)],
        ),
        "quantile": (lambda x, m: x[m].quantile(0.9), lambda a: np.quantile(a, 0.9)),
        "median": (lambda x, m: x[m].median(), lambda a: np.partition(a, len(a) // 2)),
        "kthvalue": (lambda x, m: x[m].kthvalue(1000).values, lambda a: np.partition(a, 999)),
        "topk of 100": (lambda x, m: x[m].topk(100), lambda a: np.argpartition(a, -100)),
        "first 100 of a sort": (
            lambda x, m: x[m].sort().values[:100],
            lambda a: np.sort(np.partition(a, 99)[:100]),
        ),
    }
    for name, (ours, theirs) in works.items():
        yield _selected(name, ours, theirs, x, mask)
    arranged = {
        "sorted": x.sort().values,
        "reversed": -x.sort().values,
        "constant": x * 0 + 1,
        "few values": x.round() + 9,
    }
    for name, values in arranged.items():
        yield _selected(f"argsort, {name}", *works["argsort, stable"], values, mask)
    yield _selected(
        "argsort, ten times the size",
        *works["argsort, stable"],
        torch.randn(10 * SIZE),
        mask.repeat(10),
    )
    for width in (64, 1024):
        rows = x.view(-1, width)
        yield _selected(
            f"argsort, rows of {width}", *works["argsort, stable"], rows, mask[: len(rows)]
        )

    for size in (64, 2**16):
        inputs, work = (x, mask, torch.randn(size).sort().values), f"among {size:,} bounds"
        yield Case(f"searchsorted, {work}", None, _searched, inputs, {})
        yield Case(f"bucketize, {work}", None, lambda x, m, b: torch.bucketize(x[m], b), inputs, {})

    both = {"return_inverse": True, "return_counts": True}
    rows = torch.randint(40, (2**16, 3))
    numpy = {"numpy": lambda: np.unique(rows.numpy(), axis=0, **both)}
    yield Case("unique rows", None, lambda x: x.unique(dim=0, **both), (rows,), numpy)
    yield Case(
        "unique rows, too spread for one key",
        None,
        lambda x: x.unique(dim=0, **both),
        (rows * 2**50,),
        {},
    )
    yield Case(
        "consecutive rows", None, lambda x: x.unique_consecutive(dim=0, **both), (rows // 20,), {}
    )
    ids = torch.randint(200_000, [SIZE])
    numpy = {"numpy": lambda: np.unique(ids.numpy(), return_inverse=True)}
    yield Case("unique ids, inverse", None, lambda x: x.unique(return_inverse=True), (ids,), numpy)
    values, counts = torch.randint(9, (2**16, 32)).float(), torch.tensor([1, 7]).repeat(2**13)
    yield Case("index_add through an inverse", None, _pooled, (values, ids[: 2**16] % 5000), {})
    yield Case("scatter_reduce through runs", None, _largest_of_runs, (values, counts), {})

    if importlib.util.find_spec("torchvision"):
        from torchvision.ops import batched_nms, nms

        corner, scores = torch.rand(5000, 2) * 600, torch.randperm(5000) / 5000  # with no ties
        boxes = torch.cat([corner, corner + 20 + torch.rand(5000, 2) * 100], 1), scores
        yield Case("nms", None, lambda b, s: nms(b, s, 0.5), boxes, {})
        for classes in (3, 80):
            inputs = *boxes, torch.randint(classes, [5000])
            yield Case(
                f"batched_nms, {classes} classes",
                None,
                lambda b, s, c: batched_nms(b, s, c, 0.5),
                inputs,
                {},
            )
