"""What nzpass does on a torch that it does not know, and the audit that prepares for one."""

import json
import re
from pathlib import Path

import pytest
import torch
from torch._inductor import lowering

from nzpass import audit
from nzpass._torch import NEWEST, OLDEST, VERSION, reliances
from tests.api.test_api import python

ROOT = Path(__file__).parents[2]
# A later torch, which has renamed one thing that nzpass patches and one that it imports.
LATER = """
import torch._inductor.compile_fx, torch._library.fake_impl, torch._dynamo.types
torch.__version__ = type(torch.__version__)("2.99.0")
"""
RENAMED = """
del torch._library.fake_impl.FakeImplCtx.create_unbacked_symint
del torch._dynamo.types.GuardedCode
"""


@pytest.mark.parametrize(
    "change",
    ["torch.__version__ = '2.9.0'", "import torch._dynamo; del torch._dynamo.utils.run_node"],
)
def test_a_torch_that_cannot_work_gets_one_clear_message(change, tmp_path):
    code = f"""
import torch
{change}
try:
    import nzpass
except RuntimeError as error:
    print(error)
"""
    assert "works with torch 2.11 to 2.16, and does not recognise" in python(code, tmp_path)


def test_a_later_torch_compiles_as_stock_and_says_so_once():
    code = f"""{LATER}{RENAMED}
import sys, warnings, pytest
from torch._dynamo import convert_frame
from torch._inductor.utils import run_and_get_code
before = convert_frame.ConvertFrameAssert.__call__
x, f = torch.arange(9.0), lambda x: x[x > 6] * 2
with warnings.catch_warnings(record=True) as caught:
    warnings.simplefilter("always")
    codes = []
    for backend in ("nzpass", "inductor"):
        torch._dynamo.reset()
        result, written = run_and_get_code(torch.compile(f, backend=backend), x)
        codes.append([text.partition("\\n")[2] for text in written])
        assert torch.equal(result, f(x))
    import nzpass
    torch._dynamo.reset()
    assert torch.equal(nzpass.compile(f, options={{"kernels": "cpp"}})(x), f(x))
    assert "this is torch 2.99.0" in str(nzpass.explain(f)(x))
assert codes[0] and codes[0] == codes[1]
assert convert_frame.ConvertFrameAssert.__call__ is before
assert "nzpass._torch.patches" not in sys.modules and "nzpass.lowering" not in sys.modules
with pytest.raises(nzpass.UnsupportedError, match="NZPASS_TRY_UNTESTED_TORCH"):
    nzpass.compile(f, options={{"strict": True}})
module = torch.nn.ReLU()
assert torch.equal(nzpass.rewrite(nzpass.export(module, (x,))).module()(x), x)
if {VERSION} >= (2, 13):
    from tests.stored.program import inputs, program
    loaded, given = torch.export.load("tests/stored/format1.pt2").module(), inputs(0.5)
    for run in (loaded, nzpass.compile(loaded)):
        torch.testing.assert_close(run(*given), program(*given))
print(sum("stock Inductor" in str(each.message) for each in caught))
"""
    assert python(code, ROOT) == "1"


@pytest.mark.skipif(VERSION != NEWEST, reason="a later torch gets the patches of the newest")
def test_the_switch_tries_nzpass_on_a_later_torch(tmp_path):
    code = f"{LATER}import nzpass; print(nzpass.explain(lambda x: x[x > 0])(torch.randn(9)))"
    assert "index: lowered" in python(code, tmp_path, NZPASS_TRY_UNTESTED_TORCH="1")


def test_the_audit_runs_where_nzpass_cannot(tmp_path):
    code = f"""{LATER}{RENAMED}
import runpy, sys
sys.argv[1:] = ["audit", "--since", "2.{VERSION[1]}"]
try:
    runpy.run_module("nzpass", run_name="__main__")
except SystemExit as stop:
    print("status", int(stop.code))
"""
    said = python(code, tmp_path)
    assert "FakeImplCtx.create_unbacked_symint is patched, and is gone" in said
    assert "GuardedCode is imported by _torch/bytecode.py, and is gone" in said
    assert said.endswith("status 1")


def test_this_torch_has_been_reviewed(capsys):
    assert audit.audit(f"2.{VERSION[1]}"), capsys.readouterr().out
    assert audit.reviewed_versions() == [f"2.{n}" for n in range(OLDEST[1], NEWEST[1] + 1)]


def test_every_patched_function_is_in_the_record(tmp_path, monkeypatch):
    copy, text = tmp_path / "reviewed.json", audit._RECORD.read_text()
    copy.write_text(text)
    monkeypatch.setattr(audit, "_RECORD", copy)
    audit.record()
    assert json.loads(copy.read_text()) == json.loads(text), "run python -m nzpass audit --record"


def test_the_audit_names_each_kind_of_change(monkeypatch, capsys):
    def mutate_to(changed, val, in_a_new_way): ...

    def run_node(tracer, node, args, kwargs, nnmodule): ...

    gone = [
        reliances.Reliance("torch._dynamo.exc", "never said", None),
        reliances.Reliance("torch.fx.interpreter:Interpreter.run", "never_bound", None),
    ]
    monkeypatch.setattr(lowering, "mutate_to", mutate_to)
    monkeypatch.setattr(torch._dynamo.utils, "run_node", run_node)
    monkeypatch.setattr(reliances, "TABLE", gone)
    assert not audit.audit()
    said = capsys.readouterr().out
    assert re.search(
        r"mutate_to is patched, and was .* but is \(changed, val, in_a_new_way\)", said
    )
    assert "run_node is patched, and its source has changed" in said
    assert "no longer says 'never said'" in said and "local variable 'never_bound'" in said


def test_the_pinned_pair_is_the_newest():
    pins = (ROOT / "requirements-newest.txt").read_text()
    assert "torch=={}.{}.".format(*NEWEST) in pins
