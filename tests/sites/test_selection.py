"""Every form of selection against eager, on every kind of kernel."""

import pytest
import torch

from tests.harness import DTYPES, numbered, quick, random_mask, relaid

DENSITIES = [0, 0.01, 0.04, 0.5, 0.9, 1]
# Around a vector, a word, a block, a tile, and several tiles.
BOUNDARIES = [n + d for n in (8, 16, 32, 64, 128, 1024, 2048, 4096, 8192) for d in (-1, 0, 1)]


def both(x, mask):
    return mask.nonzero(), x[mask]


def test_every_spelling(target):
    def spellings(x, mask):
        return (
            torch.nonzero(x),
            x.nonzero(as_tuple=True),
            torch.argwhere(mask),
            mask.argwhere(),
            torch.where(mask),
            x.masked_select(mask),
            torch.masked_select(input=x, mask=mask[0]),
            x[0].masked_select(mask),
            x[mask],
            x[mask[:, :, 0]],
            x[mask[:, 0, 0]],
            x[:, mask[0]],
            x[..., mask[0, 0]],
            x[1, mask[0, :, 0], 2:],
            x[None, :, mask[0, :, 0]],
        )

    check = target.compile(spellings)
    for density in DENSITIES:
        check(numbered((5, 7, 9)) * random_mask((5, 7, 9), 0.5), random_mask((5, 7, 9), density))
    assert check.report.graphs == 1
    assert not check.report.blockers


@pytest.mark.parametrize("dtype", DTYPES, ids=str)
def test_every_dtype(target, dtype):
    check = target.compile(lambda x, values, mask: (x.nonzero(), values[mask]))
    for density in DENSITIES:
        mask = random_mask(6200, density)
        check(numbered([6200], dtype) * mask, numbered([6200], dtype), mask)


@pytest.mark.parametrize("dtype", [torch.float16, torch.float32, torch.complex64], ids=str)
def test_nan_is_nonzero_and_minus_zero_is_not(target, dtype):
    tiny = torch.finfo(dtype).smallest_normal / 2
    values = [0.0, -0.0, float("nan"), float("inf"), tiny, 1.0, 0.0]
    if dtype.is_complex:
        values += [1j, complex(0, -0.0), complex(0, float("nan"))]
    found = target.compile(lambda x: x.nonzero())(torch.tensor(values, dtype=dtype))
    assert found[:4, 0].tolist() == [2, 3, 4, 5]


def test_any_byte_but_zero_is_true(target):
    if target.name == "portable":
        pytest.skip("Inductor's own C++ misreads these bytes")
    mask = torch.tensor([0, 2, 255, 0, 128, 1] * 30, dtype=torch.uint8).view(torch.bool)
    found = torch.compile(lambda m: m.nonzero(), backend="nzpass", options=target.options)
    assert found(mask.to(target.device))[:5, 0].tolist() == [1, 2, 4, 5, 7]


def test_sizes_around_every_boundary(target):
    check = target.compile(both, dynamic=True)
    for size in BOUNDARIES:
        for density in (0.01, 0.5, 1):
            check(numbered([size]), random_mask(size, density))
    assert check.report.graphs == 1


def test_coordinates_of_long_and_short_dimensions(target):
    check = target.compile(lambda mask: mask.nonzero(), dynamic=True)
    for shape in [
        (3, 5, 2049),
        (2, 2047, 3),
        (2, 4099, 2),
        (2500, 2, 3),
        (2, 2, 2048),
        (2, 3, 5000),
    ]:
        for density in (0.002, 0.6, 1):
            check(random_mask(shape, density))


def test_expanded_inputs(target):
    check = target.compile(lambda x, mask: (*both(x, mask), x[mask[:, 0]]))
    check(numbered((1, 70)).expand(40, 70), random_mask((40, 1), 0.5).expand(40, 70))
    check(torch.tensor(3.0).expand(40, 70), torch.tensor(True).expand(40, 70))


@pytest.mark.parametrize("flag", [True, False])
def test_zero_dimensions(target, flag):
    def select(scalar, x, mask):
        return (
            *(mask.nonzero(), mask.nonzero(as_tuple=True), torch.where(mask), scalar[mask]),
            *(scalar.masked_select(mask), x.masked_select(mask), x[mask], x[:, mask]),
        )

    check = target.compile(select)
    check(torch.tensor(2.0), numbered((3, 4)), torch.tensor(flag))
    assert not check.report.blockers


@pytest.mark.parametrize("shape", [(0,), (3, 0), (0, 3), (2, 0, 4)], ids=str)
def test_empty_inputs(target, shape):
    def select(x, mask, rows):
        return *both(x, mask), x.masked_select(mask), x[rows]

    target.compile(select)(numbered(shape), random_mask(shape, 1), random_mask(shape[0], 1))


@pytest.mark.parametrize("layout", ["contiguous", "transposed"])
def test_eighteen_dimensions(target, layout):
    shape = (2, 1, 2, 3, 1, 2, 1, 2, 2, 1, 2, 1, 2, 1, 3, 1, 2, 2)
    x, mask = numbered(shape), random_mask(shape, 0.3)
    target.compile(both)(relaid(x, layout), relaid(mask, layout))


@pytest.mark.parametrize("width", [1, 2, 3, 33, 700])
def test_rows_of_every_length(target, width):
    check = target.compile(lambda x, mask: x[mask])
    for density in DENSITIES:
        check(
            numbered((2300 if width < 100 else 70, width)),
            random_mask(2300 if width < 100 else 70, density),
        )


def test_no_count_recompiles(target):
    check = target.compile(lambda x, mask: (x[mask].sum(0), x[mask] * 2, mask.nonzero() + 1))
    for count in (5, 0, 1, 2, 9):
        check(numbered((9, 3)), torch.arange(9) < count)
    assert check.report.graphs == 1


def test_selection_of_a_selection(target):
    def twice(x):
        kept = x[x > 30]
        return kept[kept < 80], (kept > 50).nonzero()

    check = target.compile(twice)
    for scale in (1, 0, 0.3):
        check((numbered((50, 60)) * scale).requires_grad_())


MIXED = {
    "same count": lambda x, m, i: x[m, i[m]],
    "one index": lambda x, m, i: x[m, :, i[:1]],
    "column of indices": lambda x, m, i: x[m, i[:3, None]],
    "mask twice": lambda x, m, i: x[m, m],
    "three indices": lambda x, m, i: x[m, i[:3]],
    "list": lambda x, m, i: x[:, m, [0, 2, 1]],
    "two masks": lambda x, m, i: x[m, ..., i > 2],
    "range": lambda x, m, i: x[m, range(3)],
    "python bool": lambda x, m, i: x[m, True],
}


@pytest.mark.parametrize("name", quick(list(MIXED)[::2], MIXED))
def test_mask_mixed_with_other_indices(target, name):
    check = target.compile(MIXED[name])
    x, index = numbered((6, 6, 6)).requires_grad_(), torch.tensor([1, 0, 5, 3, 2, 4])
    for count in (3, 1):  # a count of one broadcasts
        check(x, torch.tensor([5, 0, 4, 1, 3, 2]) < count, index)
    assert check.report.graphs == 1


@pytest.mark.filterwarnings("ignore:indexing with dtype torch.uint8")
def test_uint8_mask(target):
    mask = torch.tensor([0, 2, 0, 255], dtype=torch.uint8)
    target.compile(lambda x, m: x[m])(numbered((4, 3)), mask)


@pytest.mark.parametrize("dtype", quick([torch.float32], [torch.complex64]), ids=str)
@pytest.mark.parametrize("layout", ["contiguous", "transposed"])
def test_gradients(target, dtype, layout):
    def select(x, mask):
        rows = mask[:, 0]
        return x[mask] * 2, x[rows], x[:, mask[0]], x.masked_select(mask[0]), x[rows.nonzero()]

    check = target.compile(select)
    for density in (0.5, 0, 1):
        x = relaid(numbered((70, 45), dtype), layout).requires_grad_()
        check(x, random_mask((70, 45), density))


def test_write_of_selected_values(target):
    def update(x, y, mask):
        out = y.clone()
        out[mask] = x[mask] * 2
        out[mask[:, 0]] += x[mask[:, 0]]
        return out, y.index_put((mask,), x[mask], accumulate=True)

    check = target.compile(update)
    for density in (0.5, 0, 1):
        x, y = (numbered((70, 45)).add(shift).requires_grad_() for shift in (0, 1000))
        check(x, y, random_mask((70, 45), density))


def test_conjugate_and_negative_views(target):
    def select(x, mask):
        return x.conj()[mask], x.conj().imag[mask], x.conj().nonzero()

    inputs = numbered((9, 5), torch.complex64), random_mask((9, 5), 0.5)
    target.compile(select, fullgraph=True)(*inputs)
    target.compile(select, lowered=False)(*inputs)  # where the negative view is left to eager
