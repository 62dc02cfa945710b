"""What only a real GPU can show."""

import pytest
import torch

import nzpass
from nzpass.backend import Backend
from nzpass.report import Report
from tests import differential, groups
from tests.harness import CUDA, numbered, random_mask
from tests.programs import control_flow, whole_family

pytestmark = pytest.mark.gpu


def above(x, threshold):
    return x[x > threshold]


def test_stress():
    """Many sizes and densities, while another stream competes for the multiprocessors."""
    fast = torch.compile(above, backend=Backend(Report()), dynamic=True)
    pool, busy = torch.rand(2**25, device="cuda"), torch.rand(2048, 2048, device="cuda")
    other = torch.cuda.Stream()
    for round_ in range(3000):
        size = int(2 ** (4 + 21 * torch.rand(())))
        x, threshold = pool[-size:].clone(), torch.rand((), device="cuda") * 1.2 - 0.1
        if round_ % 2:
            with torch.cuda.stream(other):
                busy @ busy
        assert torch.equal(fast(x, threshold), above(x, threshold))


def test_more_than_2_to_the_31_elements():
    if torch.cuda.mem_get_info()[0] < 24 << 30:
        pytest.skip("needs 24 GiB of free GPU memory")
    x = torch.full((2**31 + 5000,), 9, dtype=torch.uint8, device="cuda")
    places = [7, 2**31 - 1, 2**31, 2**31 + 4999]
    x[places] = torch.tensor([1, 2, 3, 4], dtype=torch.uint8, device="cuda")

    def select(x):
        return (x < 9).view(2, -1).nonzero(), x[x != 2], x.view(-1, 8)[x[::8] != 3]

    pairs, values, rows = torch.compile(select, backend=Backend(Report()))(x)
    assert pairs.tolist() == [list(divmod(place, len(x) // 2)) for place in places]
    assert torch.equal(values[: 2**31 - 1], x[: 2**31 - 1])
    assert torch.equal(values[2**31 - 1 :], x[2**31 :])
    assert torch.equal(rows.view(-1)[2**31 :], x[2**31 + 8 :])


def test_kernels_run_on_the_current_stream():
    fast, threshold = nzpass.compile(above), torch.tensor(0.5, device="cuda")
    x = torch.zeros(2**22, device="cuda")
    fast(x, threshold)
    torch.cuda.synchronize()
    with torch.cuda.stream(torch.cuda.Stream()):
        torch.cuda._sleep(10**8)
        x[::2] = 1
        assert len(fast(x, threshold)) == 2**21


def test_scans_that_are_ready_together_wait_once():
    fast = nzpass.compile(lambda x: [x[x > limit] for limit in (0.2, 0.4, 0.6)])
    x = torch.rand(5000, device="cuda")
    fast(x)
    torch.cuda.set_sync_debug_mode("warn")
    try:
        with pytest.warns(UserWarning, match="synchronizing") as waits:
            fast(x)
    finally:
        torch.cuda.set_sync_debug_mode("default")
    assert len(waits) == 1


def test_input_that_is_not_aligned():
    fast, x = nzpass.compile(above), torch.rand(20_000, device="cuda")
    for offset in (0, 1, 3):
        view = x[offset : offset + 16384]
        assert torch.equal(fast(view, x[0]), above(view, x[0]))


@pytest.mark.parametrize("options", [{"triton.cudagraphs": True}, {"cpp_wrapper": True}], ids=str)
def test_inductors_options(options):
    check = CUDA.compile(lambda x, m: (x[m] * 2, x[:, m[0]], (x > 50).nonzero()), options)
    for density in (0.5, 0, 0.1, 1):
        check(numbered((70, 90)), random_mask((70, 90), density))


def test_two_devices():
    x, mask = numbered([9]), random_mask(9, 0.5)
    report = nzpass.explain(lambda x, m: x[m])(x.cuda(), mask)
    assert "different devices" in report.sites[0].reason
    assert torch.equal(nzpass.compile(lambda x, m: x[m])(x.cuda(), mask).cpu(), x[mask])
    for select in (lambda x, m: x[m], lambda x, m: x.masked_select(m)):
        with pytest.raises(RuntimeError, match="device"):
            nzpass.compile(select)(x, mask.cuda())
    with pytest.raises(nzpass.OptionError, match="auto"):
        nzpass.compile(above, options={"kernels": "cpp"})(x.cuda(), 1)


@pytest.mark.parametrize("seed", range(240))
def test_generated_programs(seed):
    if all(words in whole_family(seed).source for words in ("torch.int8) *", "s, accumulate=True")):
        pytest.skip("stock Inductor too adds bytes atomically, which Triton refuses")
    differential.check(seed, device="cuda")


@pytest.mark.parametrize("seed", range(50))
def test_generated_programs_with_loops_and_branches(seed):
    differential.check(seed, control_flow, "cuda")


@pytest.mark.parametrize("seed", range(110))
def test_generated_loops_over_groups(seed):
    if seed == 100 and torch.__version__ < "2.12":
        pytest.skip("this torch runs the loop round by round, also on the CPU")
    groups.run(seed, CUDA)


def test_a_nan_with_a_minus_sign_among_members_and_keys():
    def program(x, keys, members):
        sums = torch.stack([x[keys == k].sum() for k in keys.unique()])
        return sums.sum(), torch.isin(x, members)

    check = CUDA.compile(program, exact=False, lowered=False)
    for length in (40, 400, 9000):
        odd = torch.arange(length).float().masked_fill(torch.arange(length) % 3 > 0, -torch.nan)
        assert odd[1].signbit()
        check(numbered([400]), odd[torch.arange(400) % 40], odd)
