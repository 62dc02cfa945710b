"""The docs' examples run as pasted. EXPECTTEST_ACCEPT=1 rewrites the parts that are generated."""

import re
import shutil
from pathlib import Path

import expecttest
import pytest

import nzpass
from nzpass.sites import registry
from tests.api.test_api import python

ROOT = Path(__file__).parents[2]


def blocks(page):
    return re.findall(r"(?s)```python\n(.*?)```", (ROOT / page).read_text())


def assert_between(page, before, after, wanted):
    head, start, rest = (ROOT / page).read_text().partition(before)
    found, end, tail = rest.partition(after)
    if expecttest.ACCEPT:
        (ROOT / page).write_text(head + start + wanted + end + tail)
    else:
        assert found == wanted


def test_the_readme_example_prints_its_report(tmp_path):
    (tmp_path / "example.py").write_text(blocks("README.md")[1])
    printed = python("import runpy; runpy.run_path('example.py')", tmp_path)
    assert_between("README.md", "```text\n", "\n```", printed)


def test_the_table_of_operations_is_the_registry():
    rows = "\n".join(
        f"| `{op.name}` | {op.__doc__} |" for op in sorted(registry.OPS, key=lambda op: op.name)
    )
    assert_between("docs/operations.md", "|---|---|\n", "\n\n", rows)


@pytest.mark.slow
def test_an_op_is_one_file_and_a_back_end_one_folder(tmp_path):
    op, _, _, back_end = blocks("docs/extending.md")
    package = shutil.copytree(Path(nzpass.__file__).parent, tmp_path / "nzpass")
    (package / "sites" / "histc.py").write_text(op)
    (package / "kernels" / "mine").mkdir()
    (package / "kernels" / "mine" / "__init__.py").write_text(back_end)
    code = """
import torch, nzpass
x, f = torch.randn(999).round() * 4.5, lambda x: x[x != 4.5].histc(9, 0, 9)
torch.testing.assert_close(nzpass.compile(f)(x), f(x))
print(nzpass.explain(f, options={"kernels": "mine", "strict": True})(x))
"""
    printed = python(code, tmp_path)
    assert "histc: lowered, as a histogram" in printed and 'the kernels are "mine"' in printed


def test_links_lead_somewhere():
    for page in [ROOT / "README.md", *ROOT.glob("docs/*.md"), *ROOT.glob("passes/**/*.md")]:
        prose = re.sub(r"(?s)```.*?```|`[^`]*`", "", page.read_text())
        for path, anchor in re.findall(r"\]\(([^)#]*)#?([^)]*)\)", prose):
            target = page.parent / path if path else page
            assert target.exists(), (page, path)
            titles = re.findall(r"(?m)^#+ (.*)", target.read_text()) if anchor else []
            anchors = [re.sub(r"[^\w -]", "", t).lower().replace(" ", "-") for t in titles]
            assert not anchor or anchor in anchors, (page, path, anchor)
