"""The entry points and their options."""

import copy
import inspect
import os
import pickle
import shutil
import subprocess
import sys
from pathlib import Path
from unittest import mock

import pytest
import torch
from torch import nn
from torch._dynamo.testing import CompileCounter
from torch._inductor.custom_graph_pass import CustomGraphPass

import nzpass
from tests.harness import EAGER_OPS, numbered, ops_run


def above(x):
    return x[x > 50] * 2


class Head(nn.Module):
    def __init__(self):
        super().__init__()
        self.linear, self.norm = nn.Linear(4, 3), nn.BatchNorm1d(4)
        self.limit = 0.0

    def forward(self, x):
        x = self.norm(x)
        return self.linear(x[x[:, 0] > self.limit])


def python(code, directory, **environment):
    done = subprocess.run(
        [sys.executable, "-c", code],
        cwd=directory,
        env={**os.environ, **environment},
        capture_output=True,
        text=True,
    )
    assert done.returncode == 0, done.stderr
    return done.stdout.strip()


CACHED = """
import torch
from torch._dynamo.utils import counters
def run(options):
    counters.clear(); torch._dynamo.reset()
    x = torch.arange(9.0)
    fast = torch.compile(lambda x: x.masked_select(x > 6), backend="nzpass", options=options)
    assert fast(x).tolist() == [7, 8] and counters["stats"]["unique_graphs"] == 1
    hits = counters["aot_autograd"]["autograd_cache_hit"], counters["inductor"]["fxgraph_cache_hit"]
    print(*hits, end=" ")
run({})
"""


def test_backend_needs_no_import_and_its_cache_follows_source_and_options(tmp_path):
    # A copy of the package, with a source that no earlier run has cached.
    shutil.copytree(Path(nzpass.__file__).parent, tmp_path / "nzpass")
    (tmp_path / "nzpass" / "unique.py").write_text(f"# {os.urandom(8).hex()}")
    assert python(CACHED, tmp_path) == "0 0"
    assert python(CACHED + 'run({"disable": ["fuse_gathers"]})', tmp_path) == "1 1 0 0"
    with (tmp_path / "nzpass/kernels/cpp/unpack.h").open("a") as header:
        header.write("\n")
    assert python(CACHED, tmp_path) == "0 0"


def test_other_compiles_are_unaffected():
    stock = CompileCounter()
    inner = torch.compile(lambda x: (x + 1)[x > 50] + 1, backend=stock)

    @nzpass.compile
    def outer(x):
        return torch.compiler.disable(lambda v: inner(v), recursive=True)(above(x))

    outer(numbered([30]))
    assert stock.frame_count == 2  # it broke at its own mask, even inside an nzpass call
    assert not torch._dynamo.config.capture_dynamic_output_shape_ops
    assert torch._inductor.config.joint_custom_pre_pass is None


def test_decorator_with_and_without_arguments():
    x = numbered([30])
    for decorate in (nzpass.compile, nzpass.compile(options={"strict": True}, dynamic=True)):
        fast = decorate(above)
        torch.testing.assert_close(fast(x), above(x))
        assert fast.__name__ == "above"
        assert not EAGER_OPS & ops_run(lambda fast=fast: fast(x))


def test_a_module_stays_a_module():
    model, x = Head(), torch.randn(20, 4)
    reference, fast = copy.deepcopy(model), nzpass.compile(model)
    assert isinstance(fast, Head)
    assert list(fast.state_dict()) == list(model.state_dict())
    assert dict(fast.named_parameters()) == dict(model.named_parameters())
    assert inspect.signature(fast.forward) == inspect.signature(model.forward)

    torch.testing.assert_close(fast(x), reference(x))
    torch.testing.assert_close(model.state_dict(), reference.state_dict())
    assert fast.eval() is fast
    fast.limit = reference.eval().limit = 0.5
    assert (model.training, model.limit) == (False, 0.5)
    torch.testing.assert_close(fast(x), reference(x))
    assert not EAGER_OPS & ops_run(lambda: fast(x))

    other = Head().state_dict()
    nn.ModuleDict({"head": fast}).load_state_dict({f"head.{k}": v for k, v in other.items()})
    torch.testing.assert_close(model.state_dict(), other)
    for clone in (copy.deepcopy(fast), pickle.loads(pickle.dumps(fast))):
        assert clone.linear.weight is not model.linear.weight
        torch.testing.assert_close(clone(x), model(x))


def test_a_modules_hooks_run_once():
    model, calls = Head().eval(), []
    fast = nzpass.compile(model)
    fast.register_forward_hook(lambda module, inputs, output: calls.append(1))
    fast(torch.randn(20, 4))
    assert calls == [1]


class Spy(CustomGraphPass):
    def __init__(self):
        self.seen = []

    def __call__(self, graph):
        self.seen.append((torch._inductor.config.max_autotune, torch._inductor.config.cpp.threads))

    def uuid(self):
        return None


def test_inductors_options_mode_and_hooks_pass_through():
    spy, mode = Spy(), "max-autotune-no-cudagraphs"
    options = {"joint_custom_pre_pass": spy, "cpp.threads": 1, "strict": True}
    fast = nzpass.compile(above, mode=mode, options=options)
    fast(numbered([30]))
    assert not EAGER_OPS & ops_run(lambda: fast(numbered([30])))
    with torch._inductor.config.patch(joint_custom_pre_pass=spy):
        torch.compile(above, backend="nzpass", mode=mode)(numbered([30]))
    assert spy.seen == [(True, 1), (True, -1)]


def test_explain():
    def model(x):
        kept = x[x > 50]
        found = torch.where(x > 50)
        if kept.numel() > 2:
            return kept.unique(dim=0), found
        return None

    line = model.__code__.co_firstlineno
    for _ in range(10):  # past Dynamo's recompile limit, and with warm caches
        report = nzpass.explain(model)(numbered([30]))
    assert report.graphs == 2
    assert [(s.op, s.file, s.line - line, s.action) for s in report.sites] == [
        ("index", __file__, 1, "lowered"),
        ("where", __file__, 2, "shared"),
        ("unique", __file__, 4, "fallback"),
    ]
    assert [(b.file, b.line - line) for b in report.blockers] == [(__file__, 3)]
    assert "cpp_nzpass_compress" in report.code and "def call(" in report.code
    assert "kept = x[x > 50]" in str(report) and "no kernel" in str(report)


def test_explain_leaves_compiled_functions_compiled():
    fast, x = nzpass.compile(above), numbered([30])
    fast(x)
    nzpass.explain(above)(x)
    with torch.compiler.set_stance("fail_on_recompile"):
        fast(x)


@pytest.mark.parametrize("loaded", [True, False], ids=["beside nzpass", "before nzpass"])
def test_a_function_that_stock_gave_up_on_compiles(loaded):
    def looping(x):
        for _ in range(2):
            x = x[x > 9] - 1
        return x

    x = numbered([30])
    compiler = torch._dynamo.convert_frame.ConvertFrameAssert
    nzpass.compile(looping)  # It loads the backend, and compiles nothing yet.
    call = compiler.__call__ if loaded else inspect.unwrap(compiler.__call__)
    with mock.patch.object(compiler, "__call__", call):
        torch.compile(looping, backend="eager")(x)
    fast = torch.compile(looping, backend="nzpass")
    torch.testing.assert_close(fast(x), looping(x))
    assert not EAGER_OPS & ops_run(lambda: fast(x))


def test_modules_derived_from_a_compiled_one_are_themselves():
    model, x = nn.Sequential(Head(), nn.Linear(3, 2)).eval(), torch.randn(20, 4)
    fast = nzpass.compile(model)
    torch.testing.assert_close(fast[:1](x), model[0](x))
    linear = nzpass.compile(nn.Linear(4, 4))
    wanted = linear(x)
    assert not torch.equal(type(linear)(4, 4)(x), wanted)
    torch.testing.assert_close(nn.utils.parametrizations.weight_norm(linear)(x), wanted)
