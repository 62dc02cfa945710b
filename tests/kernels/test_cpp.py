"""What is particular to the C++ kernels: instruction sets, threads, memory and wrappers."""

import functools
import os
import re
import shutil
import sys
from pathlib import Path

import expecttest
import pytest
import sympy
import torch
from torch._inductor.cpu_vec_isa import valid_vec_isa_list
from torch.profiler import ProfilerActivity, profile

import nzpass
from nzpass._torch import patches
from nzpass.kernels.cpp import sources as kernels
from nzpass.kernels.strides import Dims, Operand
from nzpass.ops.predicate import Step
from tests.api.test_api import python
from tests.harness import numbered, quick, random_mask, relaid


@pytest.mark.parametrize("bits", [1, 256, 512], ids=["plain", "avx2", "avx512"])
def test_instruction_set(cpp, bits):
    if bits > 1 and bits not in [isa.bit_width() for isa in valid_vec_isa_list()]:
        pytest.skip("this CPU does not have it")

    def select(byte, half, single, double, brain, keep):
        mask = (
            (half * 3 > -1) & (brain + 1 < 900) & (double.exp() > 0) & (single > byte - 200) & keep
        )
        short = (half.view(torch.int16) != 0).nonzero()
        return (
            byte[mask],
            half[mask],
            single[mask],
            double[mask],
            mask,
            short,
            keep.view(-1, 5).nonzero(),
        )

    check = cpp.compile(select, {"cpp.simdlen": bits})
    dtypes = torch.int8, torch.float16, torch.float32, torch.float64, torch.bfloat16
    for density in (0, 0.01, 0.04, 0.5, 0.95, 1):
        mask = random_mask(9000, density)
        check(*(numbered([9000], dtype) * random_mask(9000, 0.9) for dtype in dtypes), mask)


@pytest.mark.parametrize("bits", [256, pytest.param(1, marks=pytest.mark.slow)])
def test_sets_and_writes_on_a_lower_instruction_set(cpp, bits):
    def family(ids, x, members):
        found = torch.isin(ids, members) | torch.isin(x, members.float())
        return (
            x.masked_scatter(found, x),
            ids.masked_scatter(found, ids),
            x.repeat_interleave(ids % 11),
        )

    check = cpp.compile(family, {"cpp.simdlen": bits}, dynamic=True)
    for spread, size in [(1, 5), (1, 60), (2**40 + 1, 60)]:
        ids = torch.randint(100, [9000]) * spread
        check(ids, numbered([9000]), ids[:size].clone())


def test_the_first_build_of_a_process_keeps_the_instruction_set(tmp_path):
    code = """
import torch, nzpass
from torch._inductor.cpu_vec_isa import valid_vec_isa_list
nzpass.explain(lambda x: x[x > 0])(torch.rand(9))
print(len(valid_vec_isa_list()), "sets")
"""
    assert python(code, tmp_path).endswith(f"{len(valid_vec_isa_list())} sets")


def test_sort_and_repeat_on_threads(cpp):
    def family(ids, x):
        counts = ids % 4
        rows = x.view(-1, 1).expand(-1, 3).repeat_interleave(counts, 0)
        return ids.unique(), x.unique(return_inverse=True), x.repeat_interleave(counts), rows

    torch.set_num_threads(3)
    check = cpp.compile(family)
    for bound in (1000, 2**23, 2**62):
        check(torch.randint(-bound, bound, [200_003]), torch.randn(200_003))


@pytest.mark.parametrize("threads", quick([3], [2, 3, 16]))
def test_threads(cpp, threads):
    def select(x, mask):
        flat = mask.view(-1)
        return (
            flat.nonzero(),
            mask.nonzero(),
            x[mask],
            x[mask[:, 0]],
            x[:, mask[0]],
            x.t()[x.t() > 50],
        )

    torch.set_num_threads(threads)
    check = cpp.compile(select, dynamic=True)
    # Around the sizes at which a second and a third thread join, and one that all join.
    for shape in [(255, 257), (256, 258), (383, 257), (385, 256), (7, 90_001), (1031, 1027)]:
        for density in (0.003, 0.5, 1):
            mask = random_mask(shape, density)
            check(numbered(shape).requires_grad_(), mask)
            mask[: shape[0] // 2] = False
            check(numbered(shape).requires_grad_(), mask)


@pytest.mark.parametrize("select", [lambda x: x[x.sigmoid() > 0.5], lambda x: x.nonzero()])
def test_memory_beyond_the_result(select):
    x, fast = torch.randn(512, 512), nzpass.compile(select)
    fast(x)
    with profile(activities=[ProfilerActivity.CPU], profile_memory=True) as run:
        result = fast(x)
    events = run.profiler.kineto_results.events()
    allocated = sum(max(event.nbytes(), 0) for event in events if event.name() == "[memory]")
    assert result.nbytes < allocated <= result.nbytes + x.numel() / 4


def test_cpp_wrapper(cpp):
    check = cpp.compile(lambda x: (x[x > 50] * 2, (x > 9).nonzero()), {"cpp_wrapper": True})
    check(numbered((40, 50)).requires_grad_())


@pytest.mark.slow
def test_more_than_2_to_the_31_elements():
    x = torch.zeros(2**31 + 5000, dtype=torch.uint8)
    places = [7, 2**31 - 1, 2**31, 2**31 + 4999]
    x[places] = torch.tensor([1, 2, 3, 4], dtype=torch.uint8)
    fast = nzpass.compile(lambda x: (x.nonzero(), x.view(2, -1).nonzero(), x[x > 1]))
    flat, pairs, values = fast(x)
    assert flat[:, 0].tolist() == places
    assert pairs.tolist() == [list(divmod(place, len(x) // 2)) for place in places]
    assert values.tolist() == [2, 3, 4]


def test_generated_entry():
    predicate = [
        Step("load", torch.float32, (0,)),
        Step("load", torch.float32, (1,)),
        Step("gt", torch.bool, (0, 1)),
    ]
    size = sympy.Symbol("n")
    operands = [Operand(torch.float32, Dims((size,), (stride,))) for stride in (1, 0)]
    source = kernels.scan(predicate, operands, size).source("kernel")
    expecttest.assert_expected_inline(
        re.search(r'extern "C".*', source, re.DOTALL)[0],
        """\
extern "C" void kernel(const float* t0, const float* t1, int64_t* t2, const int64_t k0, const int64_t k1, const int64_t k2, const int64_t k3) {
  using namespace nzpass;
  constexpr int W = kVectorBytes / 4;
  const auto predicate = [&](auto in0, auto in1) __attribute__((always_inline)) {
    const auto v0 = nzpass::load<W>(in0);
    const auto v1 = nzpass::load<W>(in1);
    const auto v2 = nzpass::gt(v0, v1);
    return v2;
  };
  scan<W>(t2, k0, 0, predicate,
       Strided(t0, Dims<1>{ {k1}, {k2} }),
       uniform<W>(t1, k3));
}
""",
    )


@pytest.mark.parametrize("dtype", [torch.uint8, torch.float32], ids=str)
def test_large_transposed_and_channels_last_tensors(cpp, dtype):
    check = cpp.compile(lambda x, y, t: (x[x > t], y[y > t]))
    torch.set_num_threads(2)
    x, y = numbered((301, 523), dtype), numbered((3, 70, 30, 21), dtype)
    for threshold in (110, 50, 0):
        check(relaid(x, "transposed"), relaid(y, "channels_last"), torch.tensor(threshold))


@pytest.mark.parametrize("dtype", [torch.float32, torch.float64], ids=str)
@pytest.mark.parametrize("in_scan", [True, False], ids=["scan", "inductor"])
def test_log1p_is_within_a_few_roundings(in_scan, dtype):
    limits = torch.finfo(dtype)
    sizes = torch.logspace(-44, 38, 20_000, dtype=dtype)
    special = torch.tensor([0, -1, torch.inf, -torch.inf, torch.nan, limits.max], dtype=dtype)
    x = torch.cat([sizes, -sizes, special])
    mask = torch.ones(len(x), dtype=torch.bool)

    def select(x, mask):
        return (x[mask] if in_scan else x[mask].flip(0)).log1p()

    code = nzpass.explain(select)(x, mask).code
    assert "log1p(" not in re.sub("#.*", "", code)
    assert ("nzpass::log(" in code) == in_scan
    got = nzpass.compile(select)(x, mask)
    torch.testing.assert_close(
        got, select(x, mask), rtol=3 * limits.eps, atol=limits.tiny, equal_nan=True
    )


def test_a_clamp_keeps_the_sign_of_a_zero(cpp):
    check = cpp.compile(lambda x, y, m: (x[m].relu(), y[m].clamp_max(0.0)))
    x, mask = torch.tensor([-0.0, 0.0, -1.0, 1.0]).repeat(50), random_mask(200, 0.5)
    low, high = check(x, x.clone(), mask)
    assert torch.equal(low.signbit(), x[mask].relu().signbit())
    assert torch.equal(high.signbit(), x[mask].clamp_max(0.0).signbit())
    assert check.calls("compress_map") == 2


@pytest.mark.skipif(not shutil.which("clang++"), reason="needs the packages clang and libomp-dev")
def test_clang_builds_again_after_a_reinstall(tmp_path):
    """Which gives every file a new modification time, and leaves Inductor's cache."""
    shutil.copytree(Path(nzpass.__file__).parent, tmp_path / "nzpass")
    code = """
import torch, nzpass
x = torch.randn(5000)
fast = nzpass.compile(lambda x: x[x {} 0.5], options={{"strict": True}})
assert torch.equal(fast(x), x[x {} 0.5]) and nzpass.__file__.startswith({!r})
"""
    own = str(tmp_path)
    environment = {"CXX": "clang++", "TMPDIR": own, "TORCHINDUCTOR_CACHE_DIR": f"{own}/cache"}
    for stamp, comparison in ((10**9, ">"), (2 * 10**9, "<")):
        os.utime(tmp_path / "nzpass" / "kernels" / "cpp" / "plain.h", (stamp, stamp))
        python(code.format(comparison, comparison, str(tmp_path)), tmp_path, **environment)


@pytest.mark.skipif(not shutil.which("clang++"), reason="it needs clang")
def test_clangs_threads_share_the_work(tmp_path):
    """Its OpenMP runtime is another than torch's, to which each thread is the first."""
    code = """
import torch, nzpass
torch.set_num_threads(2)
x = torch.rand(2_000_000, dtype=torch.float64)
f = lambda x: (x.sin().sum(), x[x > 0.5], x[:200_000].unique())
torch.testing.assert_close(nzpass.compile(f, options={"strict": True})(x), f(x))
"""
    # Inductor's precompiled header lies under TMPDIR, and clang refuses that of an earlier install.
    own = str(tmp_path)
    python(code, tmp_path, CXX="clang++", TMPDIR=own, TORCHINDUCTOR_CACHE_DIR=own)


def test_msvc_is_not_given_vector_extensions(monkeypatch):
    kernel = "#include <cpp_prefix.h>\nvoid kernel(bool* out) { VecMask<float, 1> mask; }"
    add = functools.partial(patches.vector_masks.replacement, lambda: kernel, "extensions")
    assert "extensions" in add()
    monkeypatch.setattr(sys, "platform", "win32")
    assert add() == kernel
