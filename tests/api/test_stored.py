"""What users stored with an earlier release still opens."""

from pathlib import Path

import pytest
import torch

from tests.harness import assert_same
from tests.stored.program import inputs, program


@pytest.mark.skipif(torch.__version__ < "2.13", reason="torch does not load a later one's files")
def test_format_1_loads_runs_and_compiles(cpp):
    loaded = torch.export.load(Path(__file__).parents[1] / "stored" / "format1.pt2").module()
    targets = {node.target for node in loaded.graph.nodes}
    assert len([op for op in targets if getattr(op, "namespace", "") == "nzpass"]) == 14
    check = cpp.compile(loaded, lowered=False, fullgraph=True)
    for given in map(inputs, (0.5, 0, 1)):
        assert_same(check(*given), program(*given), strides=False)
    assert all(check.calls(kernel) for kernel in ("scan", "expand", "sort", "repeat", "histogram"))
