"""What the forward saves, and the gradients."""

import pytest
import torch
from torch.utils.checkpoint import checkpoint

import nzpass
from tests.harness import numbered, random_mask


def assign(x, mask, values):
    out = x.clone()
    out[mask] = values
    return out


HALF = torch.arange(64 * 128).view(64, 128) % 2 == 0
PROGRAMS = {
    "read": lambda x, mask, v: x[mask] * 2,
    "predicate": lambda x, mask, v: (x[x > 0] * 2, x > 0),
    "gather": lambda x, mask, v: x[mask.nonzero(as_tuple=True)],
    "write": assign,
    "fill": lambda x, mask, v: assign(x, mask, v[0]),
    "update": lambda x, mask, v: assign(x, mask, x[mask] * 2),
    "masked_scatter": lambda x, mask, v: x.masked_scatter(mask, v),
}


@pytest.mark.parametrize("name", PROGRAMS)
def test_the_forward_saves_two_bits_an_element_and_the_backward_does_not_scan(cpp, name):
    check = cpp.compile(PROGRAMS[name])
    inputs = torch.randn(64, 128).requires_grad_(), HALF, torch.randn(4096).requires_grad_()
    check(*inputs)
    saved = []
    with torch.autograd.graph.saved_tensors_hooks(lambda t: saved.append(t) or t, lambda t: t):
        check.compiled(*inputs)
    assert sum(t.nbytes for t in saved) <= HALF.numel() / 4
    (backward,) = [code for code in check.report.code.split("# AOT ID") if "tangents" in code]
    assert "nzpass_scan" not in backward
    assert ("clear(t2" in backward) == (name in ("read", "predicate", "gather", "update"))


def family(x, mask, values, counts):
    return (
        x[mask].sin(),
        assign(x, mask, values[:3]),
        assign(x, mask, values[0]),
        x.masked_scatter(mask, values),
        x.repeat_interleave(counts, 0),
        x[: counts[0]] * 2,
    )


def test_gradcheck():
    mask, counts = torch.tensor([[1, 0, 1], [0, 0, 1]]).bool(), torch.tensor([1, 3])
    x, values = (torch.randn(s, dtype=torch.float64, requires_grad=True) for s in [(2, 3), 5])
    fast = nzpass.compile(family, fullgraph=True, options={"strict": True})
    assert torch.autograd.gradcheck(lambda x, v: fast(x, mask, v, counts), (x, values))


def block(x, weight, mask):
    rows = x[mask] @ weight
    return x.index_put((mask,), rows.to(x.dtype)).masked_scatter(~mask[:, None], x * 2).square()


def test_under_checkpointing_and_autocast(cpp):
    def step(x, weight, mask):
        with torch.autocast("cpu", torch.bfloat16):
            return checkpoint(block, x, weight, mask, use_reentrant=False)

    check = cpp.compile(step)
    x, weight = (torch.randint(2, shape).float().requires_grad_() for shape in [(9, 2), (2, 2)])
    check(x, weight, random_mask(9, 0.5))
    assert check.calls("scan") == 2


def test_checkpointing_around_a_compiled_function():
    fast, mask = nzpass.compile(block), random_mask(9, 0.5)
    x, weight = numbered((9, 2)).requires_grad_(), torch.eye(2)
    got, want = checkpoint(fast, x, weight, mask, use_reentrant=False), block(x, weight, mask)
    torch.testing.assert_close(*(torch.autograd.grad(y.sum(), x) for y in (got, want)))
