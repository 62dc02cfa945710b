"""The top-level passes/ catalogue is what the passes do. EXPECTTEST_ACCEPT=1 regenerates it."""

import runpy
from pathlib import Path

import expecttest
import pytest
import torch
from torch.fx.experimental.proxy_tensor import make_fx

from nzpass import passes
from nzpass.passes.context import Context
from tests.harness import assert_same
from tests.verifier import verify

CATALOGUE = Path(__file__).parent.parent / "passes"


def listing(module):
    """One line for each node, in a form that does not depend on torch's version."""
    lines = []
    for node in module.graph.nodes:
        fake = node.meta.get("val")
        is_tensor = isinstance(fake, torch.Tensor)
        kind = f": {str(fake.dtype)[6:]}{list(fake.shape)}" if is_tensor else ""
        if node.op == "placeholder":
            lines.append(f"{node}{kind}")
        elif node.op == "output":
            lines.append(f"return {node.args[0]}")
        else:
            name = node.target if hasattr(node.target, "namespace") else node.target.__name__
            lines.append(f"{node}{kind} = {name}({', '.join(map(repr, node.args))})")
    return "\n".join(lines) + "\n"


def test_every_pass_has_an_entry():
    assert {page.parent.name for page in CATALOGUE.glob("*/README.md")} == set(passes.NAMES)


@pytest.mark.parametrize("name", passes.NAMES)
def test_entry(name):
    program = runpy.run_path(str(CATALOGUE / name / "program.py"))
    texts = {"before.txt": "", "after.txt": ""}
    for function in (program["example"], program["near_miss"]):
        module = make_fx(function, tracing_mode="fake")(*program["inputs"]())
        context = Context()
        for earlier in passes.NAMES[: passes.NAMES.index(name)]:
            getattr(passes, earlier)(module, context)
        texts["before.txt"] += f"# {function.__name__}\n{listing(module)}\n"
        report = getattr(passes, name)(module, context)
        verify(name, module.graph)
        notes = [f"# {site.op}: {site.action}, {site.reason}\n" for site in report.sites]
        for decision in report.decisions:
            if decision.pass_name == name:
                notes.append(
                    f"# {'applied' if decision.applied else 'declined'}: {decision.reason}\n"
                )
        texts["after.txt"] += f"# {function.__name__}\n{listing(module)}{''.join(notes)}\n"
        assert_same(module(*program["inputs"]()), function(*program["inputs"]()))

    for file, text in texts.items():
        if expecttest.ACCEPT:
            (CATALOGUE / name / file).write_text(text)
        assert (CATALOGUE / name / file).read_text() == text


def test_a_pass_runs_on_its_own():
    module = make_fx(lambda x: x[x > 0], tracing_mode="fake")(torch.zeros(5))
    (site,) = passes.spell(module.graph).sites
    assert site.action == "lowered"
    assert module.graph.find_nodes(op="call_function", target=torch.ops.nzpass.compress.default)
