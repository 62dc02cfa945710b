"""The top-level passes/ catalogue is what the passes do. EXPECTTEST_ACCEPT=1 regenerates it."""

import contextlib
import inspect
import runpy
from pathlib import Path

import expecttest
import pytest
import torch
from torch.fx.experimental.proxy_tensor import make_fx

import nzpass
from nzpass import passes
from nzpass._torch import patches
from nzpass.config import Options
from nzpass.kernels.cpp import tuning
from nzpass.passes.context import Context
from tests.harness import assert_same, without_code_generation
from tests.sharded import fake_mesh, traced
from tests.verifier import verify

CATALOGUE = Path(__file__).parents[2] / "passes"
HELPERS = ("inputs", "backward", "distribute_tensor")
STAGES = {name: getattr(passes, name).stage for name in passes.NAMES}
# These act on what only a real compile has, such as Dynamo's notes or the partitioner's graphs.
IN_A_COMPILE = [
    name
    for name, stage in STAGES.items()
    if stage == "captured"
    or (stage != "late" and not (getattr(passes, name).storable or getattr(passes, name).optional))
]
ON_ATEN, ON_DTENSORS = (
    [name for name, stage in STAGES.items() if stage in stages and name not in IN_A_COMPILE]
    for stages in (("forward", "joint", "late"), ("dynamo",))
)


def listing(graph):
    """One line for each node, in a form that does not depend on torch's version."""
    lines = []
    for node in graph.nodes:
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
        compiling = STAGES[name] == "late" or name == "spell_companions"
        context = Context(options, compiling=compiling)
        for earlier in earlier_passes[: earlier_passes.index(name)]:
            getattr(passes, earlier)(module, context)
        texts["before.txt"] += f"# {function.__name__}\n{listing(module.graph)}\n"
        report = getattr(passes, name)(module, context)
        verify(name, module.graph)
        check()
        notes = [line.strip() for site in report.sites for line in str(site).splitlines()]
        for decision in report.decisions:
            if decision.pass_name == name:
                notes.append(f"{'applied' if decision.applied else 'declined'}: {decision.reason}")
        comments = "".join(f"# {note}\n" for note in notes)
        texts["after.txt"] += f"# {function.__name__}\n{listing(module.graph)}{comments}\n"
    compare(name, texts)


def compare(name, texts):
    for file, text in texts.items():
        if expecttest.ACCEPT:
            (CATALOGUE / name / file).write_text(text)
        assert (CATALOGUE / name / file).read_text() == text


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
        return module, lambda: assert_same(module(*inputs()), function(*inputs()))

    check_entry(name, ON_ATEN, trace)


@pytest.mark.skipif(torch.__version__ < "2.13", reason="DTensor needs torch 2.13")
@pytest.mark.parametrize("name", ON_DTENSORS)
def test_layout_entry(name):
    def trace(function, inputs):
        module = traced(function, *inputs(mesh))
        return module, module.graph.lint  # a fake process group has no values to compare

    with fake_mesh(4) as mesh:
        check_entry(name, ON_DTENSORS, trace)


def marks(graph):
    """What a pass may write on nodes without changing them."""
    for node in graph.nodes:
        for key, mark in node.meta.items():
            pins = key == "partitioner_tag" and mark.startswith("must")
            if pins or key in ("recompute", "nzpass_read_by_eager", "nzpass_bases"):
                yield f"# {node}: {key.removeprefix('nzpass_')} = {mark}\n"


@pytest.mark.skipif(not torch.__version__.startswith("2.13"), reason="its graphs are torch 2.13's")
@pytest.mark.parametrize("name", IN_A_COMPILE)
def test_entry_of_a_compile(name, monkeypatch):
    program, own = runpy.run_path(str(CATALOGUE / name / "program.py")), getattr(passes, name)
    texts, run = {"before.txt": "", "after.txt": ""}, own.run

    def watched(graph, context):
        before = listing(graph) + "".join(marks(graph))
        run(graph, context)
        seen.append((before, listing(graph) + "".join(marks(graph))))

    monkeypatch.setattr(own, "run", watched)
    sharded = bool(inspect.signature(program["inputs"]).parameters)
    with fake_mesh(4) if sharded else contextlib.nullcontext() as mesh, without_code_generation():
        for function in (program["example"], program["near_miss"]):
            seen = []
            nzpass.explain(function, dynamic=False)(*program["inputs"](*[mesh] * sharded))
            for file, text in zip(texts, seen[0], strict=True):
                texts[file] += f"# {function.__name__}\n{text}\n"
            assert name == "note_memory" or (len({*seen[0]}) == 2) == (
                function is program["example"]
            )
    compare(name, texts)


def test_a_pass_runs_on_its_own():
    module = make_fx(lambda x: x[x > 0], tracing_mode="fake")(torch.zeros(5))
    (site,) = passes.spell(module.graph).sites
    assert site.action == "lowered"
    assert module.graph.find_nodes(op="call_function", target=torch.ops.nzpass.compress.default)
