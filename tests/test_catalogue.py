"""The top-level passes/ catalogue is what the passes do. EXPECTTEST_ACCEPT=1 regenerates it."""

import inspect
import runpy
from pathlib import Path

import expecttest
import pytest
import torch
from torch.fx.experimental.proxy_tensor import make_fx

from nzpass import passes
from nzpass._torch import patches
from nzpass.config import Options
from nzpass.kernels.triton import tuning
from nzpass.passes.context import Context
from tests.harness import assert_same
from tests.sharded import fake_mesh, traced
from tests.verifier import verify

CATALOGUE = Path(__file__).parent.parent / "passes"
HELPERS = ("inputs", "backward", "distribute_tensor")


def listing(module):
    """One line for each node, in a form that does not depend on torch's version."""
    lines = []
    for node in module.graph.nodes:
        fake = node.meta.get("val", node.meta.get("example_value"))
        is_tensor = isinstance(fake, torch.Tensor)
        kind = f": {str(fake.dtype)[6:]}{list(fake.shape)}" if is_tensor else ""
        kind += "".join(f" {placement}" for placement in getattr(fake, "placements", ()))
        if node.op == "placeholder":
            lines.append(f"{node}{kind}")
        elif node.op == "output":
            lines.append(f"return {node.args[0]}")
        else:
            name = (
                node.target
                if hasattr(node.target, "namespace")
                else getattr(node.target, "__name__", node.target)
            )
            lines.append(f"{node}{kind} = {name}({', '.join(map(repr, node.args))})")
    return "\n".join(lines) + "\n"


def test_every_pass_has_an_entry():
    assert {page.parent.name for page in CATALOGUE.glob("*/README.md")} == set(passes.NAMES)


def check_entry(name, earlier_passes, trace):
    """`trace` gives a function's graph, and what to check of it once the pass has run."""
    program = runpy.run_path(str(CATALOGUE / name / "program.py"))
    texts = {"before.txt": "", "after.txt": ""}
    names = [n for n, f in program.items() if inspect.isfunction(f) and n not in HELPERS]
    assert names[:2] == ["example", "near_miss"]
    for function in map(program.get, names):
        module, check = trace(function, program["inputs"])
        options = Options(**program.get("OPTIONS", {}))
        compiling = name in (*passes.BEFORE_LOWERING, "spell_companions")
        context = Context(options, compiling=compiling)
        for earlier in earlier_passes[: earlier_passes.index(name)]:
            getattr(passes, earlier)(module, context)
        texts["before.txt"] += f"# {function.__name__}\n{listing(module)}\n"
        report = getattr(passes, name)(module, context)
        verify(name, module.graph)
        check()
        notes = [line.strip() for site in report.sites for line in str(site).splitlines()]
        for decision in report.decisions:
            if decision.pass_name == name:
                notes.append(f"{'applied' if decision.applied else 'declined'}: {decision.reason}")
        comments = "".join(f"# {note}\n" for note in notes)
        texts["after.txt"] += f"# {function.__name__}\n{listing(module)}{comments}\n"

    for file, text in texts.items():
        if expecttest.ACCEPT:
            (CATALOGUE / name / file).write_text(text)
        assert (CATALOGUE / name / file).read_text() == text


ON_ATEN = (*passes.ON_ATEN_GRAPH, *passes.BEFORE_LOWERING)


@pytest.mark.parametrize("name", ON_ATEN)
def test_selection_entry(name, monkeypatch):
    monkeypatch.setattr(
        "nzpass.kernels.triton.triton_interprets", lambda: True
    )  # nothing is lowered
    if name == "fuse_single_pass":
        monkeypatch.setattr(tuning, "SINGLE_PASS_FROM", 8)

    def trace(function, inputs):
        with torch.fx.traceback.preserve_node_meta(), patches.applied(patches.right_dtypes):
            module = make_fx(function, tracing_mode="fake")(*inputs())
        for node in module.graph.nodes:
            node.meta |= node.meta.pop("custom", {})
            node.meta.pop("stack_trace", None)  # a check's message would quote this path
        if name in ("store_before_reshapes", "split_arg_reductions"):  # only Inductor runs these
            return module, module.graph.lint
        return module, lambda: assert_same(module(*inputs()), function(*inputs()))

    check_entry(name, ON_ATEN, trace)


@pytest.mark.skipif(torch.__version__ < "2.13", reason="DTensor needs torch 2.13")
@pytest.mark.parametrize("name", passes.ON_DYNAMO_GRAPH)
def test_layout_entry(name):
    def trace(function, inputs):
        module = traced(function, *inputs(mesh))
        return module, module.graph.lint  # a fake process group has no values to compare

    with fake_mesh(4) as mesh:
        check_entry(name, passes.ON_DYNAMO_GRAPH, trace)


def test_a_pass_runs_on_its_own():
    module = make_fx(lambda x: x[x > 0], tracing_mode="fake")(torch.zeros(5))
    (site,) = passes.spell(module.graph).sites
    assert site.action == "lowered"
    assert module.graph.find_nodes(op="call_function", target=torch.ops.nzpass.compress.default)
