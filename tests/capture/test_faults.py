"""The programs of tests/faults.py."""

import pytest
import torch

import nzpass
from tests import faults


@pytest.mark.parametrize("name", faults.CASES)
def test_case(cpp, name):
    function, inputs = faults.CASES[name]()
    whole = name not in faults.BREAKS
    check = cpp.compile(function, exact=False, lowered=False, strides=False, fullgraph=whole)
    assert None in [check.agrees(*arguments) for arguments in inputs]
    assert not whole or all(site.action != "fallback" for site in check.report.sites)


@pytest.mark.parametrize("name", faults.SCENARIOS)
def test_scenario(name):
    function, use = faults.SCENARIOS[name]()
    torch.testing.assert_close(use(nzpass.compile(function)), use(function))
