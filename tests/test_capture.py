"""Programs that work under stock torch.compile still work with capture on."""

import pytest
import torch
import torch.nn.functional as F

import nzpass
from tests.harness import numbered

MASK = torch.arange(6) % 3 > 0

NEED_A_SIZE = {
    "cumsum": lambda x, m: x[m].cumsum(0),
    "attention": lambda x, m: (x.mT[:, :, m].mT @ x.mT[:, :, m]).softmax(-1),
}


@pytest.mark.parametrize("name", NEED_A_SIZE)
def test_code_that_needs_a_size_falls_back(cpp, name):
    x = torch.randn(6, 6, 3, dtype=torch.float64).requires_grad_()
    check = cpp.compile(NEED_A_SIZE[name], lowered=False, exact=False)
    check(x, MASK)
    assert "without its size" in check.report.sites[0].reason
    torch._dynamo.reset()
    with pytest.raises(nzpass.UnsupportedError, match="without its size"):
        nzpass.compile(NEED_A_SIZE[name], options={"strict": True})(x, MASK)


OTHERS = {
    "slice by an item": lambda x, m: x[: m.sum().item()].cumsum(0),
    "squeeze of several": lambda x, m: x[:, :1, :1].squeeze(1, 2)[m],
    "constant index": lambda x, m: x[torch.tensor(2)][m],
    "vmap": lambda x, m: torch.vmap(lambda row: row[m])(x) + (x + 1).sum(),
}


@pytest.mark.parametrize("name", OTHERS)
def test_other_programs(name):
    x = torch.randn(6, 6, 3, dtype=torch.float64).requires_grad_()
    torch.testing.assert_close(nzpass.compile(OTHERS[name])(x, MASK), OTHERS[name](x, MASK))


def test_convolution_of_selected_images(cpp):
    check = cpp.compile(lambda x, w, m: F.conv2d(x[m], w).relu().flatten(1), exact=False)
    for needs_gradient in (False, True):
        weight = torch.randint(3, (8, 3, 3, 3)).float().requires_grad_(needs_gradient)
        check(numbered((6, 3, 8, 8)), weight, MASK)


@pytest.mark.parametrize("extreme", [torch.max, torch.amin, lambda t: t.min()])
def test_an_empty_selection_has_no_extreme(cpp, extreme):
    check = cpp.compile(lambda x: extreme(x[x > 50]))
    check(numbered([30]))
    with pytest.raises(RuntimeError):
        check.compiled(torch.zeros(30))


def test_a_write_that_leaves_no_version_changes_a_mask(cpp):
    def select(x):
        before = x[x > 50]
        x.data.sub_(20)
        return before, x[x > 50]

    cpp.compile(select)(numbered([30]))


def in_a_skipped_loop(x):
    for row in x:
        if row[row > 50].numel() > 2:
            x = x + 1
    return x


def into_out(x):
    return torch.nonzero(x, out=torch.empty(0, dtype=torch.int64))


@pytest.mark.parametrize("function", [in_a_skipped_loop, into_out])
def test_sites_that_dynamo_leaves_to_eager_are_fallbacks(function):
    (site,) = nzpass.explain(function)(numbered((3, 9))).sites
    assert site.action == "fallback"
    with pytest.raises(nzpass.UnsupportedError):
        nzpass.compile(function, options={"strict": True})(numbered((3, 9)))
