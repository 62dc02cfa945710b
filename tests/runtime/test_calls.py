"""After its first calls, a compiled function takes a shorter way, with the same meaning."""

import sys
import threading

import pytest
import torch
from torch import nn
from torch.fx.experimental.proxy_tensor import make_fx

import nzpass
from nzpass.backend import Backend
from tests.harness import EAGER_OPS, numbered, ops_run, without_code_generation

LIMIT = 50


def warmed(function, *inputs, **arguments):
    fast = torch.compile(function, backend=Backend(report := nzpass.Report()), **arguments)
    for _ in range(10):
        fast(*inputs)
    return fast, report


def files_run(call):
    """The source files of the Python functions that a call runs."""
    files = set()
    sys.setprofile(lambda frame, event, _: files.add(frame.f_code.co_filename))
    try:
        call()
    finally:
        sys.setprofile(None)
    return " ".join(files)


def above(x, scale=1):
    return x[x > LIMIT] * scale


def test_a_call_passes_torchs_wrappers_by():
    fast, _ = warmed(lambda x: above(x).sum(), x := numbered([30]))
    files = files_run(lambda: fast(x))
    assert "eval_frame.py" not in files
    assert "output_code.py" not in files or torch.__version__ < "2.13"


def test_every_guard_is_still_checked(monkeypatch):
    x = numbered([30])
    with without_code_generation():
        fast, report = warmed(above, x, dynamic=False)
        for arguments in [(x.double(),), (x, 2), (x[:9],), (x[:7],), (x.clone().requires_grad_(),)]:
            torch.testing.assert_close(got := fast(*arguments), above(*arguments))
        assert got.requires_grad and report.graphs == 6  # `dynamic=False` still holds
        monkeypatch.setitem(globals(), "LIMIT", 20)
        torch.testing.assert_close(fast(x, scale=1), above(x))
        torch.compiler.reset()
        torch.testing.assert_close(fast(x), above(x))
        assert report.graphs == 8


def test_stances_tracers_other_compiles_and_threads():
    fast, report = warmed(above, x := numbered([30]))
    with torch.compiler.set_stance("force_eager"):
        assert EAGER_OPS & ops_run(lambda: fast(x))
    with (
        torch.compiler.set_stance("fail_on_recompile"),
        pytest.raises(RuntimeError, match="recompile"),
    ):
        fast(x.double())
    assert not EAGER_OPS & ops_run(lambda: fast(x))
    torch.testing.assert_close(
        torch.compile(lambda x: fast(x) + 1, backend="eager")(x), above(x) + 1
    )
    torch.testing.assert_close(torch.compile(fast, backend="eager")(x), above(x))
    results = []
    (thread := threading.Thread(target=lambda: results.append(fast(x)))).start()
    thread.join()
    torch.testing.assert_close(results, [above(x)])
    torch.testing.assert_close(
        make_fx(lambda x: fast(x), tracing_mode="fake")(x)(x * 2), above(x * 2)
    )
    assert report.graphs == 1


def test_a_write_is_seen_by_autograd():
    def clear(x):
        x[x > LIMIT] = 0

    fast, _ = warmed(clear, x := numbered([30]))
    loss = (torch.ones(30, requires_grad=True) * x).sum()
    fast(x)
    with pytest.raises(RuntimeError, match="modified by an inplace operation"):
        loss.backward()


def test_parameters_without_gradients_and_modes_that_the_function_sets():
    class Head(nn.Linear):
        def forward(self, x):
            with torch.no_grad():
                return super().forward(x[x[:, 0] > LIMIT])

    head, x = Head(2, 2), numbered([30, 2])
    fast, _ = warmed(head, x)
    torch.testing.assert_close(got := fast(x), head(x))
    assert not got.requires_grad and torch.is_grad_enabled()


def test_an_error_leaves_dynamo_off_and_the_function_usable():
    def largest(x, log):
        log.append(1)
        return x[x > LIMIT].max()

    fast, _ = warmed(lambda x: largest(x, []), x := numbered([30]))
    with pytest.raises(RuntimeError, match="numel") as error:
        fast(-x)
    assert error.value.__context__ is None
    assert not any("Torch-Compiled" in op for op in ops_run(lambda: above(x)))
    assert fast(x) == x.max()
