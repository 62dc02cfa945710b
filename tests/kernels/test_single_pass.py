"""The single pass on the CPU, whose result is sized from a sample."""

import pytest
import torch

import nzpass
from benchmarks.selections import clustered
from nzpass.kernels.cpp import tuning
from tests.harness import REAL_DTYPES, numbered, quick, random_mask

LENGTH = tuning.SINGLE_PASS_FROM + 1234


def above(x, threshold):
    return x[x > threshold]


def spare_bytes(result):
    stored = torch.empty(0, dtype=torch.uint8).set_(result.untyped_storage())
    assert not stored[result.nbytes :].any()
    return len(stored) - result.nbytes


@pytest.mark.parametrize("dtype", quick([torch.float32, torch.uint8], REAL_DTYPES[1:]), ids=str)
def test_every_density_within_the_bound_on_memory(cpp, dtype):
    check, x = cpp.compile(above, dynamic=True), torch.randint(1, 101, [LENGTH]).to(dtype)
    for source in (x, x.sort().values, x[:70_001].clone(), x[:5].clone()):
        for threshold in (100, 99, 96, 50, 10, 0):
            kept = check(source, torch.tensor(threshold, dtype=dtype))
            assert spare_bytes(kept) <= min(kept.nbytes, len(source) / 10)
    assert (check.calls("select"), check.calls("scan")) == (2, 0)


def test_a_sample_that_misleads(cpp):

    check, half = cpp.compile(above), torch.tensor(0.5)
    spares = []
    # With runs of a sample's stride, the estimate is off by a few hundredths, either way.
    for _ in range(30):
        x = torch.rand(LENGTH // 1024 + 1).repeat_interleave(1024)[:LENGTH].roll(512)
        spares.append(spare_bytes(check(x * random_mask(LENGTH, 0.9), half)))
    assert 0 in spares and 0 < max(spares) <= LENGTH / 10


def test_a_long_clustered_source_is_estimated_closely_enough():
    fast, half = nzpass.compile(above), torch.tensor(0.5)
    for _ in range(8):
        x = clustered(2**24)
        kept = fast(x, half)
        assert torch.equal(kept, above(x, half))
        assert spare_bytes(kept) > 0  # a second pass or a copy would have left none
        nzpass.empty_cache()


def test_other_uses_of_the_selection_and_gradients(cpp):
    def select(x, y):
        mask = (x > 50) & (y < 100)
        kept = x.view(-1)[mask.view(-1)]
        x = x.clone()
        x[mask] = kept.flip(0)
        return y[mask], kept, mask.nonzero(), x[mask] + 1

    check = cpp.compile(select)
    check(numbered((1025, 1024)).requires_grad_(), numbered((1025, 1024), torch.int16).flip(1))
    assert check.calls("select") == 2


def test_a_source_that_changes_after_its_scan(cpp):
    def select(x):
        mask = x > 50
        x += 1
        return x[mask]

    cpp.compile(select)(numbered([LENGTH]))


def test_several_threads_take_two_passes_over_a_short_source(cpp):
    torch.set_num_threads(2)
    check = cpp.compile(above)
    check(numbered([LENGTH]), torch.tensor(50.0))
    assert (check.calls("select"), check.calls("scan")) == (0, 1)


@pytest.mark.parametrize("threads", [1, 3])
@pytest.mark.parametrize("dtype", quick([torch.float32], [torch.bfloat16, torch.int64]), ids=str)
def test_pointwise_work_and_threads(cpp, dtype, threads):
    torch.set_num_threads(threads)
    check = cpp.compile(lambda x, t: (x[x > t] * 2 - 7).relu(), dynamic=True)
    x = torch.randint(1, 101, [2 * tuning.THREADED_PASS_FROM + 1234]).to(dtype)
    for source in (x, x[:LENGTH].sort().values, x[:5].clone()):
        for threshold in (100, 99, 50, 0):
            spare_bytes(check(source, torch.tensor(threshold, dtype=dtype)))
    assert check.calls("select") == 2 and "cpp_fused" not in check.report.code
