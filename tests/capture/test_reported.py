"""The programs of tests/reported.py, and library code, on all their inputs."""

import pytest
import torch

from benchmarks import workloads
from tests import reported
from tests.harness import quick

# These run a site in eager, as the report says.
IN_EAGER = ("nonzero_into_out",)


@pytest.mark.parametrize("name", reported.CASES)
def test_reported_program(cpp, name):
    function, inputs = reported.CASES[name]()
    check = cpp.compile(function, exact=False, lowered=False)
    for arguments in inputs:
        check.agrees(*arguments)
    assert any(site.action == "fallback" for site in check.report.sites) == (name in IN_EAGER)


@pytest.mark.parametrize("name", quick(["pyg_subgraph", "pyg_coalesce"], workloads.CASES))
def test_library_code(cpp, name):
    if library := {"hf": "transformers", "tv": "torchvision"}.get(name.split("_")[0]):
        pytest.importorskip(library)
    if name.startswith("pyg") and not hasattr(torch.jit, "script"):
        pytest.skip("PyTorch Geometric needs torch.jit.script, which this torch lacks")
    function, inputs = workloads.CASES[name]()
    check = cpp.compile(function, exact=False, lowered=False)
    for arguments in inputs:
        check(*arguments)
    assert any(site.action != "fallback" for site in check.report.sites)
