"""The kernels under sanitizers and emulation; threads, caches, memory and bad arguments."""

import os
import platform
import shutil
import signal
import subprocess
import sys
import time
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path

import pytest
import torch
from torch.utils.cpp_extension import include_paths

import nzpass
from nzpass.kernels.cpp import sources as kernels
from tests.harness import numbered, quick, random_mask

ops = torch.ops.nzpass

SANITIZERS = ["-fsanitize=address,undefined", "-fno-sanitize-recover=all"]
AVX512 = ["-DCPU_CAPABILITY_AVX512", *(f"-mavx512{part}" for part in ("f", "bw", "dq", "vl"))]
# For each instruction set: what /proc/cpuinfo has to say, and the compiler's flags.
SETS = {
    "plain": ("", []),
    "avx2": ("avx2", ["-DCPU_CAPABILITY_AVX2", "-mavx2", "-mfma", "-mf16c"]),
    "avx512": ("avx512vl", [*AVX512, "-mfma", "-mf16c"]),
    "avx512 vbmi2": ("avx512_vbmi2", [*AVX512, "-mavx512vbmi2", "-mfma", "-mf16c"]),
}


def run_kernels(directory, compiler, flags, launcher=()):
    (directory / "all_kernels.h").write_text(kernels.headers(*kernels.LABELS))
    program, source = directory / "kernels", Path(__file__).parents[1] / "kernels.cpp"
    includes = [f"-I{path}" for path in (directory, *include_paths())]
    command = [compiler, "-std=c++20", "-O1", "-fopenmp", "-w", "-DCPU_CAPABILITY=TESTED"]
    subprocess.run([*command, *flags, *includes, source, "-o", program], check=True)
    # Threads asked for, threads granted, and whether to run the large sizes.
    for asked, granted, large in [(1, 1, 0), (2, 2, 1), (3, 3, 1), (16, 16, 1), (16, 3, 1)]:
        environment = {"OMP_THREAD_LIMIT": str(granted), "OMP_WAIT_POLICY": "passive"}
        run = subprocess.run(
            [*launcher, program, str(asked), str(large)],
            env=os.environ | environment | {"ASAN_OPTIONS": "detect_leaks=0"},
            capture_output=True,
            text=True,
        )
        assert (run.stdout, run.stderr, run.returncode) == ("all agree\n", "", 0)


@pytest.mark.skipif(sys.platform != "linux", reason="it reads /proc/cpuinfo")
@pytest.mark.parametrize("name", quick(["plain"], SETS))
def test_kernels_under_sanitizers_and_at_guard_pages(tmp_path, name):
    feature, flags = SETS[name]
    if feature not in Path("/proc/cpuinfo").read_text():
        pytest.skip("this CPU does not have it")
    run_kernels(tmp_path, "g++", [*SANITIZERS, *flags])


@pytest.mark.slow
def test_neon_kernels_under_emulation(tmp_path):
    compiler, emulator = "aarch64-linux-gnu-g++", "qemu-aarch64"
    if platform.machine() == "aarch64" or not all(map(shutil.which, (compiler, emulator))):
        pytest.skip("needs the packages g++-aarch64-linux-gnu and qemu-user")
    run_kernels(tmp_path, compiler, [], [emulator, "-L", "/usr/aarch64-linux-gnu"])


def family(x, ids):
    return (
        x[x > 50],
        x.masked_scatter(x > 20, x * 2),
        ids.unique(),
        x[torch.isin(ids, ids[:30])].sum(),
    )


def test_eight_threads_call_one_function():
    fast = nzpass.compile(family)
    inputs = [(numbered([50_000]) - n, torch.randint(900, [50_000])) for n in range(8)]
    fast(*inputs[0])

    def agrees(arguments):
        wanted = family(*arguments)
        for _ in range(20):
            torch.testing.assert_close(fast(*arguments), wanted)

    with ThreadPoolExecutor(8) as threads:
        list(threads.map(agrees, inputs))


@pytest.mark.skipif(sys.platform != "linux", reason="it reads /proc")
def test_ten_thousand_calls_do_not_grow_memory():
    fast, inputs = nzpass.compile(family), (numbered([2000]), torch.randint(2**40, [2000]))

    def resident_bytes_after(calls):
        for _ in range(calls):
            fast(*inputs)
        return int(Path("/proc/self/statm").read_text().split()[1]) * os.sysconf("SC_PAGE_SIZE")

    before = resident_bytes_after(500)
    assert resident_bytes_after(10_000) - before < 2**20


SELECT = """
import torch, nzpass
x = torch.arange(99.0)
assert nzpass.compile(lambda x: (x[x > 96], (x > 97).nonzero()))(x)[0].tolist() == [97, 98]
"""


TRAIN = """
import torch, nzpass
from torch._dynamo.utils import counters

def loss(x, target):
    return (x[x > 2].roll(1) * target[x > 2]).sum()

x, target = torch.arange(6.0, requires_grad=True), torch.arange(6.0)
total = nzpass.compile(loss)(x, target)
target.zero_()
total.backward()
print(x.grad.tolist(), counters["aot_autograd"]["autograd_cache_hit"])
"""


@pytest.mark.slow
def test_a_second_process_compiles_from_a_warm_cache(tmp_path):
    environment = os.environ | {"TORCHINDUCTOR_CACHE_DIR": str(tmp_path)}
    for hits in (0, 1):
        printed = subprocess.check_output([sys.executable, "-c", TRAIN], env=environment, text=True)
        assert printed == f"[0.0, 0.0, 0.0, 4.0, 5.0, 3.0] {hits}\n"


@pytest.mark.slow
def test_processes_share_a_cache_and_one_may_be_killed(tmp_path):
    def start():
        environment = os.environ | {"TORCHINDUCTOR_CACHE_DIR": str(tmp_path)}
        return subprocess.Popen(
            [sys.executable, "-c", SELECT], env=environment, start_new_session=True
        )

    doomed = start()
    while not any("nzpass" in path.read_text() for path in tmp_path.rglob("*.main.cpp")):
        assert doomed.poll() is None
        time.sleep(0.05)
    time.sleep(0.5)  # the compiler is now at work on one of our kernels
    os.killpg(doomed.pid, signal.SIGKILL)
    assert doomed.wait() != 0
    together = [start() for _ in range(3)]
    assert [process.wait() for process in together] == [0, 0, 0]
    assert start().wait() == 0


def test_a_result_that_is_too_large_raises_and_the_process_lives():
    fast = nzpass.compile(lambda x, counts: (x.repeat_interleave(counts), counts.bincount()))
    x = numbered([2])
    with pytest.raises(RuntimeError, match="can't allocate memory"):
        fast(x, torch.tensor([2**50, 1]))
    assert fast(x, torch.tensor([2, 1]))[0].tolist() == [1, 1, 8]


def forged(selection, place, number):
    return selection.index_put((torch.tensor(place),), torch.tensor(number))


def test_a_selection_that_does_not_match_its_tensor_is_an_error(target):
    def use(selection, x):
        return ops.compress_static(selection, x, 0, 1, 2000)

    check, x = target.compile(use, lowered=False), numbered([1500])
    selection = ops.scan(random_mask(1500, 0.5))
    check(selection, x)
    for wrong in (
        ops.scan(torch.ones(2000)),
        forged(selection, -2, 10**9),
        forged(selection, 3, -1),
    ):
        assert "not a selection" in str(check.raises(wrong, x))


FULL, SELECTION, COUNTS = numbered((3, 4)), ops.scan(torch.ones(3)), torch.ones(3).long()
BAD_ARGUMENTS = {
    "longer tensor": lambda s, x, c: ops.compress(s, x.repeat(999, 1), 0, 1, 3),
    "selection of floats": lambda s, x, c: ops.compress(s.float(), x, 0, 1, 3),
    "dimension": lambda s, x, c: ops.compress(s, x, 2, 1, 3),
    "shape": lambda s, x, c: ops.coordinates(s, [5000], 3),
    "narrow values": lambda s, x, c: ops.expand(s, x[:, :2], x, 0, 1),
    "values of bytes": lambda s, x, c: ops.expand_static(s, x.byte(), x, 0, 1),
    "too few rows": lambda s, x, c: ops.repeat(ops.tally(c), c, x[:2], 0, 3),
    "short tally": lambda s, x, c: ops.repeat(c[:1], c, None, 0, 3),
    "too few weights": lambda s, x, c: ops.histogram(c, x[0, :2], 3),
    "float bins": lambda s, x, c: ops.histogram(x[0], None, 3),
    "place": lambda s, x, c: ops.check(c, 3, 0, 1, ""),
    "two dtypes": lambda s, x, c: ops.isin(x, c),
}


@pytest.mark.parametrize("name", BAD_ARGUMENTS)
def test_the_ops_check_their_arguments(name):
    for function in (BAD_ARGUMENTS[name], nzpass.compile(BAD_ARGUMENTS[name], fullgraph=True)):
        with pytest.raises(RuntimeError, match="nzpass: "):
            function(SELECTION, FULL, COUNTS)


@pytest.mark.parametrize("names", quick([["nn.functional.pad.constant", "cat"]], [[]]), ids=str)
def test_inductors_kernels_at_guard_pages(names):
    """For OpInfo's operators as consumers of a selection, with none, one and several selected."""
    pytest.importorskip("expecttest")
    command = "-m", "tests.sweep", "consumer", *names, "--guard-pages", "--mode", "fullgraph"
    run = subprocess.run(
        [sys.executable, *command], cwd=Path(__file__).parents[2], capture_output=True, text=True
    )
    assert run.returncode == 0 and "'agree': 0" not in run.stdout, run.stdout + run.stderr
