"""The cases of `benchmarks.cpu` for nonzero and x[mask]."""

from collections.abc import Iterator
from functools import partial

import numpy as np
import torch

from benchmarks.cases import Case
from examples.timing import compiled

SWEEP = [2**power for power in range(9)]
MEAN_RUN = 2048


def nonzero(x):
    return x.nonzero()


def above(x, threshold):
    return x[x > threshold]


def doubled_above(x, threshold):
    return x[x > threshold] * 2


def raised(x, mask):
    return x[mask].exp() + 1


def combined(x, y, mask):
    return x[mask] * 2 - y[mask]


def rows(x, mask):
    return x[mask]


def columns(x, mask):
    return x[:, mask]


def clustered(*shape):
    """Uniform in [0, 1) like `torch.rand`, but in runs of one value, of random lengths."""
    runs = (torch.rand(shape).view(-1) < 1 / MEAN_RUN).cumsum(0)
    count = int(runs[-1]) + 1
    return ((torch.randperm(count) + 0.5) / count)[runs].view(shape)


KINDS = {"": torch.rand, ", clustered": clustered}


def nonzero_case(work, draws, dtype, density):
    import polars

    x = ((draws < density) * (torch.rand(draws.shape) + 1)).to(dtype)
    array = x.numpy()
    others = {"numpy": lambda: np.nonzero(array)}
    if x.dim() == 1:
        others = {"numpy": lambda: np.flatnonzero(array), "polars": polars.Series(array).arg_true}
        others["read"] = array.view(np.int64).max  # a bare read of the mask
    return Case(work, density, nonzero, (x,), others)


def above_case(work, x, density):
    import polars

    # A tensor threshold lets one compiled function serve every density.
    threshold = torch.tensor((1 - density) * (1 if x.is_floating_point() else 99)).to(x.dtype)
    array, limit = x.numpy(), threshold.numpy()[()]
    others = {"numpy": lambda: array[array > limit]}
    if x.is_contiguous() and x.dtype != torch.float16:
        series = polars.Series(array.reshape(-1))
        others["polars"] = lambda: series.filter(series > limit.item())
    return Case(work, density, above, (x, threshold), others)


def masked_case(work, function, x, density):
    mask = torch.rand(x.shape[function is columns]) < density
    array, keep = x.numpy(), mask.numpy()
    others = {"numpy": lambda: function(array, keep)}
    return Case(work, density, function, (x, mask), others)


def targets(density: float) -> Iterator[Case]:
    for kind, draw in KINDS.items():
        yield above_case(f"x[x > t], float32 2^20{kind}", draw(2**20), density)
        yield nonzero_case(f"nonzero, bool 2^20{kind}", draw(2**20), torch.bool, density)
        work = f"nonzero, float32 (256, 128, 32){kind}"
        yield nonzero_case(work, draw(256, 128, 32), torch.float32, density)
    yield nonzero_case("nonzero, bool 128", torch.rand(128), torch.bool, density)
    yield above_case("x[x > t], float32 128", torch.rand(128), density)


def copy(source, result, threads):
    before = torch.get_num_threads()
    torch.set_num_threads(threads)
    result.copy_(source)
    torch.set_num_threads(before)


def large(density: float) -> Iterator[Case]:
    for kind, draw in KINDS.items():
        x, threads = draw(2**24), torch.get_num_threads()
        case = above_case(f"x[x > t], float32 2^24{kind}", x, density)
        copies = {"copy on one": 1, "copy": threads} if threads > 1 else {"copy": 1}
        case.others |= {name: partial(copy, x, x.clone(), n) for name, n in copies.items()}
        case.alone = True
        yield case
    yield nonzero_case("nonzero, bool 2^24", torch.rand(2**24), torch.bool, density)


def consumers(density: float) -> Iterator[Case]:
    """Pointwise work on a selection, against the same with a second pass over the result."""
    for power in (20, 24):
        x, y = torch.rand(2, 2**power)
        works = {
            "x[x > t] * 2": (doubled_above, x, torch.tensor(1 - density)),
            "x[m].exp() + 1": (raised, x, y < density),
            "x[m] * 2 - y[m]": (combined, x, y, y < density),
        }
        for work, (function, *inputs) in works.items():
            apart = compiled(function, backend="nzpass", options={"disable": ["fuse_consumers"]})
            others = {"disabled": partial(apart, *inputs)}
            yield Case(f"{work}, 2^{power}", density, function, tuple(inputs), others, exact=False)


def sweep(density: float) -> Iterator[Case]:
    for k in SWEEP:
        yield nonzero_case(f"nonzero, k = {k}", torch.rand(k, 128, 32), torch.float32, density)
        yield above_case(f"x[x > t], k = {k}", torch.rand(k, 128, 32), density)


def layouts(density: float) -> Iterator[Case]:
    for power in (16, 20):
        n, size = 2**power, f"2^{power}"
        sources = {
            "uint8": torch.randint(100, [n], dtype=torch.uint8),
            "float16": torch.rand(n).half(),
            "float64": torch.rand(n).double(),
            "transposed": torch.rand(2 ** (power // 2), 2 ** (power // 2)).t(),
            "channels-last": torch.rand(4, 64, n // 2**14, 64).to(
                memory_format=torch.channels_last
            ),
        }
        for kind, x in sources.items():
            yield above_case(f"x[x > t], {size}, {kind}", x, density)
        work = f"nonzero, {size}, last dimension 2"
        yield nonzero_case(work, torch.rand(n // 2, 2), torch.bool, density)
        for width in (4, 512):
            x = torch.rand(n // width, width)
            yield masked_case(f"x[mask], {size}, rows of {width}", rows, x, density)
        x = torch.rand(2, n // 2)
        yield masked_case(f"x[:, mask], {size}, 2 rows", columns, x, density)
