"""The cases of `benchmarks.cpu` for nonzero and x[mask]."""

from collections.abc import Iterator

import numpy as np
import torch

from benchmarks.cases import Case

SWEEP = [2**power for power in range(9)]
MEAN_RUN = 2048


def nonzero(x):
    return x.nonzero()


def above(x, threshold):
    return x[x > threshold]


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


def nonzero_case(work, draws, dtype, density, targets):
    import polars

    x = ((draws < density) * (torch.rand(draws.shape) + 1)).to(dtype)
    array = x.numpy()
    others = {"numpy": lambda: np.nonzero(array)}
    if x.dim() == 1:
        others = {"numpy": lambda: np.flatnonzero(array), "polars": polars.Series(array).arg_true}
    return Case(work, density, nonzero, (x,), others, dict(targets))


def above_case(work, x, density, targets):
    import polars

    # A tensor threshold lets one compiled function serve every density.
    threshold = torch.tensor((1 - density) * (1 if x.is_floating_point() else 99)).to(x.dtype)
    array, limit = x.numpy(), threshold.numpy()[()]
    others = {"numpy": lambda: array[array > limit]}
    if x.is_contiguous() and x.dtype != torch.float16:
        series = polars.Series(array.reshape(-1))
        others["polars"] = lambda: series.filter(series > limit.item())
    return Case(work, density, above, (x, threshold), others, dict(targets))


def masked_case(work, function, x, density, targets):
    mask = torch.rand(x.shape[function is columns]) < density
    array, keep = x.numpy(), mask.numpy()
    others = {"numpy": lambda: function(array, keep)}
    return Case(work, density, function, (x, mask), others, dict(targets))


def targets(density: float) -> Iterator[Case]:
    for kind, draw in KINDS.items():
        work = f"x[x > t], float32 2^20{kind}"
        yield above_case(work, draw(2**20), density, {"eager": 10, "polars": 1})
        work = f"nonzero, bool 2^20{kind}"
        yield nonzero_case(work, draw(2**20), torch.bool, density, {"numpy": 3})
        work = f"nonzero, float32 (256, 128, 32){kind}"
        yield nonzero_case(work, draw(256, 128, 32), torch.float32, density, {"eager": 10})
    within_a_tenth = {"stock": 1 / 1.1}
    yield nonzero_case("nonzero, bool 128", torch.rand(128), torch.bool, density, within_a_tenth)
    yield above_case("x[x > t], float32 128", torch.rand(128), density, within_a_tenth)


def large(density: float) -> Iterator[Case]:
    for kind, draw in KINDS.items():
        x = draw(2**24)
        case = above_case(f"x[x > t], float32 2^24{kind}", x, density, {"polars": 1, "clone": 1})
        case.others["clone"], case.alone = x.clone, 1.4
        yield case


def sweep(density: float) -> Iterator[Case]:
    for k in SWEEP:
        shape, wanted = (k, 128, 32), {"stock": 1, "eager": 1} if k >= 4 else {"stock": 1}
        yield nonzero_case(f"nonzero, k = {k}", torch.rand(shape), torch.float32, density, wanted)
        yield above_case(f"x[x > t], k = {k}", torch.rand(shape), density, wanted)


def layouts(density: float) -> Iterator[Case]:
    wanted = {"eager": 1}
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
            yield above_case(f"x[x > t], {size}, {kind}", x, density, wanted)
        work = f"nonzero, {size}, last dimension 2"
        yield nonzero_case(work, torch.rand(n // 2, 2), torch.bool, density, wanted)
        for width in (4, 512):
            x = torch.rand(n // width, width)
            yield masked_case(f"x[mask], {size}, rows of {width}", rows, x, density, wanted)
        x = torch.rand(2, n // 2)
        yield masked_case(f"x[:, mask], {size}, 2 rows", columns, x, density, wanted)
