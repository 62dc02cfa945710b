"""Generated programs against eager."""

import pytest
import torch

from tests.harness import quick
from tests.programs import count_free
from tests.test_removal import planted


@pytest.mark.parametrize("seed", quick(range(6), range(90)))
def test_count_free_programs_with_nan_and_inf_in_unselected_places(cpp, seed):
    sync_free, rows = seed % 3 == 0, 9000 if seed % 3 == 2 else 11
    program = count_free(seed, row_wise=sync_free)
    print(program.source)
    check = cpp.compile(program, {"sync_free": sync_free}, exact=False, fullgraph=True)
    for count in (rows // 2, 0, 1, rows):
        mask = torch.randperm(rows) < count
        x, y = (planted((rows, 4), mask, torch.float64).requires_grad_() for _ in "xy")
        w = torch.rand(4, 4, dtype=torch.float64).add(0.1).requires_grad_()
        check(x, y, w, torch.randint(1, 5, [rows]).where(mask, 0), mask)
    assert check.report.graphs == 1
    assert not sync_free or ".item()" not in check.report.code
