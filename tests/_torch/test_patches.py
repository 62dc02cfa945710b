"""Each patch to torch has a program here that is right with it, and wrong without it."""

import logging
import re
import signal
import subprocess
import sys
import threading
import traceback
from concurrent.futures import ThreadPoolExecutor, wait
from logging.handlers import BufferingHandler
from pathlib import Path
from unittest import mock

import pytest
import torch
import torch.nn.functional as F
from torch._inductor import codecache, cpp_builder
from torch.fx.experimental.proxy_tensor import make_fx

import nzpass
from nzpass._torch import VERSION, patches
from nzpass._torch.patching import TABLE
from tests import faults, meaning
from tests.api import test_api
from tests.capture import test_branches, test_eager_fallback, test_limits
from tests.capture.test_capture import doubled
from tests.capture.test_eager_fallback import with_counts
from tests.harness import CPP, EMULATED, numbered, quick, relaid
from tests.kernels import test_emulation
from tests.runtime import test_calls
from tests.sites import test_writes

COMPILE = cpp_builder.run_compile_cmd
ROOT = Path(__file__).parents[2]


def whole(function, **arguments):
    check = CPP.compile(function, exact=False, fullgraph=True, lowered=False, strides=False)
    assert None in with_counts(check, **arguments)
    return check.report


def sample(case):
    function, inputs = case()
    check = CPP.compile(function, exact=False, fullgraph=True, lowered=False, strides=False)
    for arguments in inputs:
        check(*arguments)
    return check.report


def scenario(make):
    function, use = make()
    torch.testing.assert_close(use(nzpass.compile(function)), use(function))


def in_own_process(name, row):
    """For a program of tests/meaning.py, whose fault ends the process."""
    code = f"""
from nzpass._torch import patches
from nzpass.runtime import accounts
from tests import guard_pages, harness, meaning
from tests.capture import test_meaning
accounts.may_time = lambda: False
patches.{row}.versions = {ROWS[row].versions}
with guard_pages.guard_pages(), harness.torch._inductor.config.patch(fx_graph_cache=False):
    if {name!r} in meaning.CASES:
        test_meaning.test_case(harness.CPP, {name!r})
    else:
        test_meaning.test_scenario({name!r})
"""
    run = subprocess.run([sys.executable, "-c", code], capture_output=True, text=True, cwd=ROOT)
    assert run.returncode >= 0, f"it ends with {signal.Signals(-run.returncode).name}"
    assert run.returncode == 0, run.stderr


def compiling_a_frame():
    CPP.compile(lambda x: x[x > 50] * 2)(numbered([30]))


def wrapping_a_function():
    test_api.test_a_function_that_stock_gave_up_on_compiles(loaded=False)


def calls():
    whole(lambda x, m: x[m].roll(1), training=False)


def light_calls():
    test_calls.test_a_call_passes_torchs_wrappers_by()


def deadlines():
    test_limits.test_a_frame_past_its_budget_runs_in_eager_and_the_report_says_so()


def cached_functions():
    scenario(meaning.cached_function)


def parallel_errors():
    in_own_process("index_out_of_range_in_every_kind_of_loop", "parallel_errors")


def masked_loads():
    in_own_process("padding_of_every_kind", "masked_loads")


def checked_divisions():
    in_own_process("division_by_a_selected_zero", "checked_divisions")


def kept_all_to_alls():
    if torch.__version__ < "2.13":
        pytest.skip("DTensor needs torch 2.13")
    from tests.distributed import test_sharded

    with pytest.MonkeyPatch.context() as monkeypatch:
        test_sharded.test_a_rank_with_an_empty_shard_keeps_its_all_to_all(monkeypatch, False)


def whole_functions():
    if not hasattr(F, "linear_cross_entropy"):
        pytest.skip("this torch has no linear_cross_entropy")
    from tests import sweep

    sweep.check_consumer("nn.functional.linear_cross_entropy", True)


def emulation():
    pytest.importorskip("triton")
    if torch.cuda.is_available():
        pytest.skip("the emulation needs a machine with no GPU")
    from tests.emulation.gpu import emulated_gpu

    return emulated_gpu()


def uncaptured_counts():
    with emulation() as gpu:
        test_emulation.test_no_cuda_graph_is_recorded_for_each_count(gpu)


def unpadded_sorts():
    with emulation():
        EMULATED.compile(lambda x, m: x[m].sort(0).values)(numbered((6, 4)), torch.arange(6) < 3)


def checks_first():
    with emulation():
        test_emulation.test_no_kernel_runs_before_the_check_that_guards_it(None)


def fixed_counts():
    check = CPP.compile(lambda x, m: torch.ones(len(x[m])) @ x[:3], lowered=False)
    for count in (3, 4):
        check.agrees(numbered([6]), torch.arange(6) < count)


def channels_last_batches():
    x, w = relaid(torch.randn(4, 3, 7, 7), "channels_last").requires_grad_(), torch.ones(2, 3, 1, 1)
    layers = [lambda x: F.adaptive_max_pool2d(x, (5, 3)), lambda x: F.conv2d(x, w)]
    for layer in layers:
        check = CPP.compile(lambda x, m, f=layer: f(x[m]), exact=False, strides=False)
        for count in (3, 1, 0):
            check.agrees(x, torch.arange(4) < count)


def channels_last_convolutions():
    def program(x, m, w):
        y = F.conv2d(x[m], w)
        y.permute(0, 2, 3, 1).reshape(-1, 2).mul_(0)
        return y.abs().sum()

    x, check = relaid(torch.randn(4, 4, 5, 5), "channels_last"), CPP.compile(program)
    for count in (3, 1, 0):
        check(x, torch.arange(4) < count, torch.randn(2, 4, 3, 3))


def stored_targets():
    def program(x, m):
        kept, out = x[m], x.new_zeros(6, 2, 4)
        out[: len(kept), 1] = kept
        return out + 1

    CPP.compile(program, lowered=False)(numbered((6, 4)), torch.arange(6) < 2)


def vector_masks():
    if torch.backends.cpu.get_cpu_capability() not in ("AVX2", "AVX512"):
        pytest.skip("the masks are for x86")

    def program(x, flags, m):
        tests = x[m].exp() > 2, x[m].double().exp() > 2, (x[m].long() * 3 + 1) % 7 > 2
        return tests, torch.where(flags, x.sin(), x)

    check = CPP.compile(program, exact=False, fullgraph=True)
    for count in (0, 7, 33, 100):
        check(torch.randn(100) * 3, torch.rand(100) < 0.5, torch.arange(100) < count)
    assert "store_mask" in check.report.code


def scalar_gathers():
    check = CPP.compile(lambda x, i: x[i[i > 3]], fullgraph=True)
    check(numbered([100]), torch.arange(100).flip(0))
    assert "tmpbuf" not in check.report.code


def finished_graphs():
    test_branches.test_export_refuses_the_same("only one arm")


def dense_gradients():
    test_branches.test_a_branch_is_one_graph(CPP, "empty loss", True)


def resuming_at_counts():
    test_branches.test_a_selection_before_a_break_on_its_count_keeps_its_kernel(CPP)


def rewritten_functions():
    test_branches.test_reported_branches(CPP, "branch_on_mask_all")


def resuming_at_operators():
    check = CPP.compile(lambda x, m: (x[m] + x[~m]).sin().nonzero())
    check(numbered([6]), torch.arange(6) < 3)
    assert check.report.graphs == 2


def quiet_fakes():
    logger, handler = logging.getLogger("torch._subclasses.fake_tensor"), BufferingHandler(100)
    logger.addHandler(handler)
    try:
        nzpass.explain(lambda x: x[x > 50].cummax(0))(numbered([30]))
    finally:
        logger.removeHandler(handler)
    assert not handler.buffer


def right_dtypes():
    def count(x, ids):
        return x.unique(return_counts=True)[1] * 2, ids.bincount(x.half()) * 2

    CPP.compile(count, fullgraph=True)(numbered([9]), torch.arange(9, dtype=torch.int32))


def small_counts():
    sample(faults.single_row_scalar_training)


@torch.library.custom_op("nzpass_tests::positive", mutates_args=())
def positive(x: torch.Tensor) -> torch.Tensor:
    return x[x > 0]


positive.register_fake(lambda x: x.new_empty(torch.library.get_ctx().create_unbacked_symint()))


def small_results():
    CPP.compile(lambda x: positive(x) * 2, lowered=False)(torch.tensor([1.0, -1.0, -2.0]))


def unsharded_counts():
    if torch.__version__ < "2.13":
        pytest.skip("DTensor needs torch 2.13")
    from torch.distributed.tensor import Replicate, Shard
    from torch.distributed.tensor._ops import utils

    from tests.sharded import distribute, fake_mesh

    # A compile recovers from a question that has no answer, so the result alone would not show one.
    answers, ask = [], utils.is_tensor_shardable

    def recorded(*args, **kwargs):
        answers.append(None)
        answers[-1] = ask(*args, **kwargs)
        return answers[-1]

    with fake_mesh(2, 2) as mesh, mock.patch.object(utils, "is_tensor_shardable", recorded):
        x = distribute(numbered((6, 4)), mesh, [Shard(1), Replicate()])
        mask = distribute(torch.ones(6) > 0, mesh, [Replicate()] * 2)
        nzpass.compile(
            lambda x, mask: (x[mask].mean(), x[mask].gather(1, x[mask].long() * 0)), fullgraph=True
        )(x, mask)
    assert answers and None not in answers


def derivatives():
    def program(x, m):
        twice = doubled(x[m])
        return twice.sin()

    notes = [d.reason for d in whole(program).decisions if d.pass_name == "capture"]
    assert len(notes) == 1 and "doubled" in notes[0]


def late_asserts():
    whole(test_eager_fallback.CALLS["a backward that asserts"])


def product_strides():
    report = whole(lambda x, m: x[m].t() @ x[m].t().contiguous().t())
    assert "_eager" not in report.code


def renamed_counts():
    whole(lambda x, m: (x[m] * 2).t_() + 1, training=False)


def own_decompositions():
    CPP.compile(lambda x: torch.isin(x, x[:3]))(numbered([30]))


def undonated():
    scenario(faults.backward_twice)


def reading_afresh():
    whole(test_eager_fallback.read_twice, training=False)


def exact_extremes():
    whole(lambda x, m: x[m][:, 0].outer(x[m][:, 1]).diagonal(1) * 2, training=False)


def slices_wait():
    whole(lambda x, m: (x[m][:3] * 2, x[m][-2:] * 2, x[m][1:].sum()), training=False)


def buffered_copies():
    sample(faults.shift_rows_around_a_selection)


def direct_writes():
    def pad(x, m, out):
        kept = x[m]
        out[1, : len(kept)] = kept

    check = CPP.compile(pad, fullgraph=True)
    check(numbered([30]), numbered([30]) > 50, torch.zeros(2, 40))
    assert "cpp_fused" not in check.report.code or VERSION < (2, 13)


def safe_scatters():
    def rotate(x, m):
        kept, old = x[m], x.clone()
        x[(torch.arange(len(x)) + 1) % len(x)] = old
        return kept

    whole(rotate, training=False)
    test_writes.test_selected_rows_are_written_straight_into_a_slice(CPP)


def warm_builds():
    for warm in (False, True):
        torch._dynamo.reset()
        for cache in (codecache._precompile_header, codecache.CppPythonBindingsCodeCache):
            cache.cache_clear()
        codecache.PyCodeCache.cache_clear()
        with mock.patch.object(cpp_builder, "run_compile_cmd", wraps=COMPILE) as compiler:
            CPP.compile(lambda x: (x[x > 50], x * 3 + 1))(numbered([30]))
        assert not (warm and compiler.called)


ROWS = {row.replacement.__name__: row for row in TABLE}
# What shows without each row: a pattern for the error's type and message, or for the failing line.
SYMPTOMS = {
    "compiling_a_frame": r"assert self.report.compiles or",
    "wrapping_a_function": r"assert not EAGER_OPS",
    "calls": r"UserError: Could not guard on data-dependent expression Eq\(4\*u\d+, 0\)",
    "light_calls": r'assert "output_code.py" not in',
    "deadlines": r"\(limit,\) = report.limits",
    "cached_functions": r"Mismatched elements: 3 / 3",
    "whole_functions": r"This `if` depends on the data",
    "resuming_at_operators": r"assert check.report.graphs == 2",
    "resuming_at_counts": r"torch cannot compile the code after (it|this selection)",
    "rewritten_functions": r"UnsupportedError: This `if` depends on the data",
    "finished_graphs": r"DID NOT RAISE .*UnsupportedError",
    "quiet_fakes": r"failed while attempting to run meta",
    "right_dtypes": r"one float32 or float64 weight for each bin",
    "small_counts": r"tensor a \(7\) must match the size of tensor b \(u\d+\)",
    "small_results": r"u\d+ >= 2",
    "unsharded_counts": r"assert answers and None not in answers",
    "derivatives": r"Could not extract specialized integer",
    "late_asserts": r"RuntimeError\('u\d+ >= 4",
    "renamed_counts": "is not tracked with proxy",
    "product_strides": r'assert "_eager" not in',
    "dense_gradients": r"expected b_val == 1 when a_val == 1",
    "kept_all_to_alls": r"assert first == last",
    "own_decompositions": r"nzpass found no site",
    "undonated": r"non-empty donated buffers",
    "reading_afresh": r"defines u\d+ again|AssertionError: u\d+ -> u\d+",
    "exact_extremes": r"Size\(\[0\]\) != torch.Size\(\[3\]\)",
    "slices_wait": r"UnboundLocalError.*'u\d+'",
    "buffered_copies": r"Mismatched elements: \d+ / 35",
    "direct_writes": r'assert "cpp_fused" not in',
    "safe_scatters": r"Mismatched elements: \d+ / 24"
    if VERSION < (2, 15)
    else r'assert "cpp_fused"',
    "fixed_counts": "DID NOT RAISE",
    "channels_last_batches": r"expected size 3==3, stride 1==49",
    "channels_last_convolutions": "Scalars are not equal",
    "stored_targets": r"Mismatched elements",
    "unpadded_sorts": r"Mismatched elements",
    "checks_first": r"device-side assert",
    "uncaptured_counts": r"assert gpu.graphs == 1",
    "vector_masks": r'assert "store_mask" in',
    "parallel_errors": r"it ends with SIGABRT",
    "masked_loads": r"it ends with SIGSEGV",
    "checked_divisions": r"it ends with SIGFPE",
    "scalar_gathers": r'assert "tmpbuf" not in',
    "warm_builds": r"assert not \(warm and compiler.called\)",
}
PERMANENT = ("compiling_a_frame", "wrapping_a_function")


@pytest.mark.parametrize("name", ROWS)
def test_a_row_names_its_fault_and_has_a_program(name):
    assert ROWS[name].replacement.__doc__ and callable(globals()[name]) and SYMPTOMS[name]


@pytest.mark.filterwarnings("ignore")
@pytest.mark.parametrize(
    "name", quick(["own_decompositions", "buffered_copies", "vector_masks", "warm_builds"], ROWS)
)
def test_the_fault_shows_without_the_patch(name, monkeypatch):
    program, row = globals()[name], ROWS[name]
    with torch._inductor.config.patch(fx_graph_cache=False):
        program()
        if not row.is_needed():
            return
        torch._dynamo.reset()
        monkeypatch.setattr(row, "versions", ())
        for owner, attribute in row.targets if name in PERMANENT else ():
            monkeypatch.setattr(owner, attribute, getattr(owner, attribute).__wrapped__)
        with pytest.raises((Exception, pytest.fail.Exception)) as fault:
            program()
    line = traceback.extract_tb(fault.tb)[-1].line
    assert re.search(SYMPTOMS[name], f"{fault.typename}: {fault.value}\n{line}"), fault.value


def attributes():
    targets = (target for row in TABLE for target in row.targets)
    return [getattr(owner, name) for owner, name in targets if not isinstance(owner, str)]


def test_a_compile_undoes_its_patches_even_if_it_fails():
    before = attributes()
    nzpass.explain(test_api.above)(numbered([30]))
    with pytest.raises(nzpass.UnsupportedError):
        nzpass.compile(lambda x: x.unique(dim=0), options={"strict": True})(numbered([30]))
    assert all(now is old for now, old in zip(attributes(), before, strict=True))


def test_explain_and_rewrite_wait_for_a_compile_on_another_thread():
    x, compiling, started = numbered([30]), threading.Event(), threading.Barrier(3)
    graph, before = make_fx(test_api.above, tracing_mode="fake")(x), attributes()

    def later(work):
        compiling.wait()
        started.wait()
        return work()

    def stock(module, inputs):
        compiling.set()
        started.wait()
        assert not wait(others, timeout=1).done
        assert all(now is old for now, old in zip(attributes(), before, strict=True))
        return torch._inductor.compile(module, inputs)

    with ThreadPoolExecutor(2) as pool:
        works = lambda: nzpass.explain(test_api.above)(x), lambda: nzpass.rewrite(graph)
        others = [pool.submit(later, work) for work in works]
        torch.compile(lambda x: F.softplus(x), backend=stock)(x)
        report, rewritten = (other.result() for other in others)
    assert report.code.count("def call(") == 1 and "cpp_nzpass_compress" in report.code
    torch.testing.assert_close(rewritten(x), test_api.above(x))


def test_patches_are_undone_in_order():
    before = attributes()
    with patches.applied(patches.derivatives([]), patches.derivatives([])):
        assert attributes() != before
    assert attributes() == before
