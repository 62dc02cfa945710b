"""Masked writes against eager, on every kind of kernel."""

import pytest
import torch

import nzpass
from nzpass._torch import patches
from tests.harness import DTYPES, numbered, quick, random_mask, relaid


def exactly(count, shape):
    """A random mask with a given count."""
    size = torch.Size(shape).numel()
    return (torch.randperm(size) < count).view(shape)


def test_values_of_a_fixed_length(target):
    def write(x, y, mask, rows, values, row_values):
        x[mask] = values
        y[rows] += row_values
        y = y.t().contiguous()
        y[:, rows] = row_values[:, :1].t()[None]
        return y, x.index_put((mask,), values, accumulate=True)

    check = target.compile(write)
    for _ in range(2):
        masks = exactly(3000, (70, 90)), exactly(9, [70])
        check(numbered((70, 90)), numbered((70, 5)), *masks, -numbered([3000]), numbered((9, 5)))
    assert check.report.graphs == 1


def test_gradients_of_writes(target):
    def write(x, mask, values, row, source):
        rows = mask[:, 0]
        return (
            x.index_put((mask,), values),
            x.index_put((rows,), row),
            x.index_put((rows,), row[0], accumulate=True),
            x.masked_scatter(mask, source),
            x.masked_scatter(rows[:, None], source),
        )

    x, values, row, source = (numbered(s).requires_grad_() for s in [(9, 5), [20], [5], (7, 7)])
    target.compile(write)(x, exactly(20, (9, 5)), values, row, source)


def test_one_value_for_every_place_needs_no_selection(cpp):
    def fill(x, mask, row):
        x[mask] = 3
        x[mask[:, 0]] = row
        x[:, mask[0]] = x[:, :1] + 1
        return x.t().index_put((mask.t(),), row[0], accumulate=True)

    check = cpp.compile(fill)
    check(numbered((9, 5)), random_mask((9, 5), 0.5), -numbered([5]))
    assert {site.action for site in check.report.sites} == {"removed"}
    assert check.calls("scan") == 0


def test_values_from_another_mask_may_be_one(target):
    def move(x, y, to, source):
        x[to] = y[source]
        return x

    check = target.compile(move)
    for places, values in [(4, 4), (4, 1), (0, 1), (0, 0), (1, 1)]:
        check(numbered((9, 3)), -numbered((7, 3)), exactly(places, [9]), exactly(values, [7]))
    for places, values in [(4, 3), (1, 2), (2, 0)]:
        check.raises(numbered((9, 3)), numbered((7, 3)), exactly(places, [9]), exactly(values, [7]))
    assert check.report.graphs == 1


def test_mask_mixed_with_other_indices(target):
    def write(x, mask, labels):
        x[mask, labels[mask]] = 1.0
        x[mask, labels[:1]] += 2
        return x.index_put((labels[:2, None], mask[:5]), x[0, 0])

    check = target.compile(write)
    for density in (0.5, 0, 1):
        check(numbered((9, 5)), random_mask(9, density), torch.arange(9) * 3 % 5)


@pytest.mark.parametrize("layout", quick(["transposed"], ["contiguous", "sliced"]))
def test_masked_scatter(target, layout):
    def scatter(x, mask, source):
        wide = x[0].masked_scatter(mask, source), x.masked_scatter(mask[0], source)
        rows = torch.masked_scatter(x, mask[:, :1].expand_as(x), source)
        x.masked_scatter_(mask, source)
        return *wide, rows, x[0, 0].masked_scatter(mask[0, 0], source)

    check = target.compile(scatter)
    for density in (0.5, 0, 1):
        inputs = numbered((70, 90)), random_mask((70, 90), density), -numbered((71, 91))
        check(*(relaid(tensor, layout) for tensor in inputs))


@pytest.mark.parametrize("dtype", quick([torch.int8, torch.complex64], DTYPES), ids=str)
def test_every_dtype(target, dtype):
    check = target.compile(lambda x, mask, source: x.masked_scatter(mask, source))
    for density in (0.01, 0.5, 1):
        check(numbered([6200], dtype) * False, random_mask(6200, density), numbered([6200], dtype))


def test_a_write_to_an_input_copies_nothing(cpp):
    def write(x, mask, values):
        x[mask] = values

    check = cpp.compile(write)
    check(relaid(numbered((50, 7)), "sliced"), exactly(3, [50]), -numbered((3, 7)))
    assert "cpp_fused" not in check.report.code


def assign(x, mask, values):
    x[mask] = values


@pytest.mark.parametrize("write", [assign, lambda x, mask, values: x.masked_scatter_(mask, values)])
def test_too_few_values_raise_before_anything_is_written(target, write):
    check = target.compile(write)
    check(numbered([9]), exactly(4, [9]), -numbered([4]))
    error = check.raises(numbered([9]), exactly(6, [9]), -numbered([4]))
    assert " 6 places" in str(error) and f'File "{__file__}"' in str(error)


def test_the_users_line_stays_text_in_generated_code(tmp_path):
    path = tmp_path / "it's \\n {0} é.py"
    line = "x[mask] = values  # \"\"\" ''' \\ {x} %s ??/ é <number>"
    path.write_text(f"def write(x, mask, values):\n    {line}\n")
    scope = {"__name__": __name__}
    exec(compile(path.read_text(), str(path), "exec"), scope)
    for options in ({}, {"cpp_wrapper": True}):
        with pytest.raises(RuntimeError) as error:
            nzpass.compile(scope["write"], options=options)(
                numbered([9]), exactly(6, [9]), numbered([4])
            )
        assert line in str(error.value) and str(path) in str(error.value)


def test_selected_rows_are_written_straight_into_a_slice(cpp):
    def pad(x, counts, out):
        for i in range(2):
            kept, repeated = x[i][counts[i] > 0], x[i].repeat_interleave(counts[i], 0)
            out[i, : len(kept)] = kept
            out[i + 2, 3 : 3 + len(repeated)] = repeated

    check, x = cpp.compile(pad, fullgraph=True), numbered((2, 900, 5))
    for most in (1, 2, 3):
        check(x, torch.randint(most, (2, 900)), -torch.ones(4, 1200, 5))
    assert "cpp_fused" not in check.report.code or not patches.direct_writes.is_needed()
    whole = torch.zeros(5, 1200, 5)
    with pytest.raises(RuntimeError, match="expanded size"):
        check.compiled(x, torch.tensor([[1], [2]]).repeat(1, 900), whole[:4])
    assert not whole[4].any()


def test_rows_that_change_before_they_are_written_into_a_slice(cpp):
    def shift(x, y, mask):
        kept, others = x[0][mask], y[0][mask]
        y[0, ::2] = 0
        x[0, 1 : 1 + len(kept)] = kept
        x[1, : len(others)] = others
        first = x[1][mask][:9]
        y[1, : len(first)] = first

    check = cpp.compile(shift, fullgraph=True)
    check(numbered((2, 5000)), numbered((2, 5000)) + 1, random_mask(5000, 0.9))


def test_writes_through_a_view_of_another_dtype(cpp):
    def write(x, mask):
        doubled = x * 2
        bits = doubled.view(torch.int32)
        kept = bits[1][mask]
        bits[1, 3 : 3 + len(kept)] = kept
        bits[2][mask] = kept
        return doubled

    cpp.compile(write, fullgraph=True)(numbered((3, 100)), random_mask(100, 0.5))
