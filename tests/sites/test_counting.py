"""repeat_interleave, bincount, count_nonzero, nonzero_static, out= and data-dependent slices."""

import pytest
import torch

import nzpass
from tests.harness import DTYPES, EMULATED, numbered, quick, random_mask, relaid


def test_repeat_interleave(target):
    def repeat(x, counts):
        return (
            torch.repeat_interleave(counts),
            torch.repeat_interleave(counts.int()),
            x.repeat_interleave(counts, 0),
            x.t().repeat_interleave(counts, -1),
            x[:, 0].repeat_interleave(counts),
            x[:2].repeat_interleave(counts[0]),
        )

    check = target.compile(repeat)
    for most in (4, 1, 30):
        check(numbered((70, 3)).requires_grad_(), torch.randint(most, [70]))
    assert check.report.graphs == 1


@pytest.mark.parametrize("dtype", quick([torch.bool, torch.complex64], DTYPES), ids=str)
def test_repeat_every_dtype(target, dtype):
    check = target.compile(lambda x, counts: x.repeat_interleave(counts))
    check(numbered([300], dtype) * random_mask(300, 0.5), torch.randint(11, [300]))


def test_bad_repeats(target):
    check = target.compile(lambda x, counts: x.repeat_interleave(counts, output_size=6) * 2)
    x = numbered([4])
    check(x, torch.tensor([2, 0, 3, 1]))
    assert "add up to 7" in str(check.raises(x, torch.tensor([2, 1, 3, 1])))
    assert "add up to 0" in str(check.raises(x, torch.tensor([0, 0, 0, 0])))
    assert "one is -1" in str(check.raises(x, torch.tensor([7, -1, 0, 0])))
    with pytest.raises(RuntimeError):  # these add up to 6, modulo 2^64
        check.compiled(
            x.to(check.device), torch.tensor([2**63 - 1] * 2 + [8, 0], device=check.device)
        )


def test_bincount(target):
    def count(bins, weights):
        return (
            bins.bincount(),
            torch.bincount(bins.to(torch.uint8)[::2], minlength=40),
            bins.bincount(weights, 3),
            bins.int().bincount(weights.half()),
            bins[bins > 20].bincount(minlength=2),
        )

    # On a GPU, Inductor leaves the portable kernels' sums of int64 to ATen.
    check = target.compile(count, lowered=target.name != "cuda-portable")
    for most in (100, 1, 9):
        check(torch.randint(most, [1500]), numbered([1500]))
    assert check.report.graphs == 1
    assert "one is -4" in str(check.raises(torch.arange(1500) - 4, numbered([1500])))


def test_empty_counts(target):
    def count(counts, x):
        repeated = torch.repeat_interleave(counts), x.repeat_interleave(counts)
        return *repeated, counts.bincount(minlength=3), counts.bincount(x)

    target.compile(count)(torch.zeros(0, dtype=torch.int64), torch.zeros(0))


def test_count_nonzero_and_nonzero_static(target):
    def fixed(x):
        return (
            x.count_nonzero(),
            torch.count_nonzero(x > 50, 1),
            torch.nonzero_static(x, size=1500),
            x[0].nonzero_static(size=3, fill_value=7),
            x.nonzero_static(size=0),
            x[:0].nonzero_static(size=2),
            x[0, 0].nonzero_static(size=2),
        )

    # On CUDA, eager's nonzero_static has other strides than on the CPU.
    check = target.compile(fixed, strides=target is not EMULATED)
    for density in (0.1, 0, 1):
        check(relaid(numbered((70, 60)) * random_mask((70, 60), density), "transposed"))
    assert ".item()" not in check.report.code


def test_a_count_that_the_program_reads_bounds_a_slice(cpp):
    check = cpp.compile(lambda x, m: (x[m], x[m.count_nonzero() :] * 2), fullgraph=True)
    for count in (5, 0, 9):
        check(numbered((9, 3)).requires_grad_(), torch.arange(9) < count)


def test_slices_with_a_data_dependent_bound(target):
    def slices(x, mask):
        count, kept = mask.sum(), x[mask]
        cleared = x.clone()
        cleared[count:] = 0
        cut = (
            x[:count],
            x[count:],
            x[count - 4 :: 2],
            x[:, : count - 2],
            kept[:2],
            kept[1:-1],
            kept[-3:],
        )
        return cleared, mask.nonzero()[:3], *(part * 2 for part in cut)

    check, training = target.compile(slices, fullgraph=True), torch.__version__ >= "2.13"
    for count in (5, 0, 1, 2, 9):
        check(numbered((9, 3)).requires_grad_(training), torch.arange(9) < count)
    assert check.report.graphs == 1


def into(mask, out):
    torch.nonzero(mask > 0, out=out)
    return out + 1


def test_nonzero_keeps_an_out_of_the_right_size_and_resizes_another():
    mask, fast = torch.eye(4), nzpass.compile(into)
    out = torch.zeros(4, 4, dtype=torch.int64)[:, ::2]
    place, strides = out.data_ptr(), out.stride()
    assert torch.equal(fast(mask, out), mask.nonzero() + 1)
    assert torch.equal(out, mask.nonzero()) and (out.data_ptr(), out.stride()) == (place, strides)
    out = torch.zeros(0, dtype=torch.int64)
    assert torch.equal(fast(mask, out), mask.nonzero() + 1) and torch.equal(out, mask.nonzero())
    assert "out=" in nzpass.explain(into)(mask, out).blockers[0].reason


BAD_OUT = {
    "int32": lambda x: torch.nonzero(x, out=torch.empty(0, dtype=torch.int32)),
    "another device": lambda x: torch.nonzero(x, out=x.new_empty(0, device="meta")),
    "overlap": lambda x: torch.nonzero(x, out=x.view(-1, 1)),
    "as_tuple": lambda x: torch.nonzero(x, as_tuple=True, out=x.new_empty(0)),
}


@pytest.mark.parametrize("name", BAD_OUT)
def test_a_bad_out_raises_as_in_eager(name):
    x = torch.arange(1, 5)
    with pytest.raises((RuntimeError, TypeError)) as eager:
        BAD_OUT[name](x)
    with pytest.raises(eager.type):
        nzpass.compile(BAD_OUT[name])(x)
    assert x.tolist() == [1, 2, 3, 4]
