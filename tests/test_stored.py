"""What users stored with an earlier release still opens.

stored/format1.pt2 is `program` below as commit 993e8c1 rewrote and saved it, on torch 2.13.
"""

from pathlib import Path

import pytest
import torch

from tests.harness import assert_same, numbered, random_mask


def program(x, mask, counts):
    y = x.clone()
    y[mask] = x[mask] * 2
    y = y.masked_scatter(mask, x)
    first = torch.ops.aten.masked_scatter_backward(x, mask, [4, 6])
    return (
        *(y, first, mask.nonzero(), mask.nonzero_static(size=4), torch.isin(x, counts)),
        *(counts.unique(), counts.bincount(), x.repeat_interleave(counts, 0)),
    )


def inputs(density):
    return numbered((6, 4)), random_mask((6, 4), density), torch.randint(4, [6])


@pytest.mark.skipif(torch.__version__ < "2.13", reason="torch does not load a later one's files")
def test_format_1_loads_runs_and_compiles(cpp):
    loaded = torch.export.load(Path(__file__).parent / "stored" / "format1.pt2").module()
    targets = {node.target for node in loaded.graph.nodes}
    assert len([op for op in targets if getattr(op, "namespace", "") == "nzpass"]) == 14
    check = cpp.compile(loaded, lowered=False, fullgraph=True)
    for given in map(inputs, (0.5, 0, 1)):
        assert_same(check(*given), program(*given), strides=False)
    assert all(check.calls(kernel) for kernel in ("scan", "expand", "sort", "repeat", "histogram"))
