"""Writes between a forward and its backward, and autograd's other modes."""

import pytest
import torch
import torch.nn.functional as F
from torch.autograd import forward_ad

import nzpass
from tests.harness import EAGER_OPS, numbered, ops_run, quick

MASK = torch.arange(6) % 3 > 0


def same_use(use, function, **arguments):
    torch.testing.assert_close(use(nzpass.compile(function, **arguments)), use(function))


READERS = {
    "product": lambda x, y, m: x[m] * y[m],
    "count removed": lambda x, y, m: (x[m] * y[m]).square().sum(),
    "before the selection": lambda x, y, m: (x - y)[m].square(),
    "mask of an input": lambda x, y, m: x.masked_fill(y > 9, 0)[m].sin(),
    "written back": lambda x, y, m: y.index_put((m,), x[m] * y[m]),
    "a result used again": lambda x, y, m: (kept := x[m], (kept * 2).sin()),
    "view": lambda x, y, m: (x[m] * y[:, :1].expand(6, 3)[m]).sum(),
    "run in eager": lambda x, y, m: torch.roll(x[m] * y[m], 1).prod(0) * 2,
}


@pytest.mark.parametrize("sync_free", [False, True])
@pytest.mark.parametrize("name", quick(list(READERS)[:3], READERS))
def test_inputs_and_results_may_change_before_the_backward(name, sync_free):
    def use(f):
        x, y = numbered((6, 3)).div(50).requires_grad_(), numbered((6, 3)).flip(0) / 5
        results = f(x, y, MASK)
        results = results if isinstance(results, tuple) else (results,)
        loss = sum(result.sum() for result in results)
        with torch.no_grad():
            for tensor in (x, y, results[0]):
                tensor.zero_()
        loss.backward()
        return x.grad

    def total(*arguments):
        results = READERS[name](*arguments)
        return sum(map(torch.sum, results)) if isinstance(results, tuple) else results.sum()

    if sync_free and name == "run in eager":
        pytest.skip("it needs its count")
    same_use(use, total if sync_free else READERS[name], options={"sync_free": sync_free})


def test_what_eager_saves_is_not_copied():
    x, weight = numbered((6, 3)).requires_grad_(), torch.eye(3, requires_grad=True)
    fast, saved = nzpass.compile(lambda x, w, m: (x @ w)[m].sum()), []
    with torch.autograd.graph.saved_tensors_hooks(lambda t: saved.append(t) or t, lambda t: t):
        fast(x, weight, MASK)
    assert {x.data_ptr(), weight.data_ptr()} <= {tensor.data_ptr() for tensor in saved}


def per_class(x, labels):
    total = 0
    for label in range(3):
        total = total + x[labels == label].pow(3).sum()
    return total


def per_class_present(x, labels):
    total = 0
    for label in labels.unique():
        total = total + x[labels == label].pow(3).sum()
    return total


@pytest.mark.parametrize(
    "function", [lambda x, labels: x[labels > 0], per_class, per_class_present]
)
def test_a_gradient_is_differentiated_where_stock_compile_leaves_it_to_eager(function):
    def use(f):
        x = torch.linspace(0, 1, 9000, dtype=torch.float64, requires_grad=True)
        energy = f(x * 2, torch.arange(9000) % 3).square().sum()
        (force,) = torch.autograd.grad(energy, x, create_graph=True)
        return torch.autograd.grad(force.square().sum(), x)

    same_use(use, function)


def test_forward_mode_before_and_after_other_calls():
    fast = nzpass.compile(lambda x, m: x[m].sin() * 2)
    x = numbered([6])
    for _ in range(2):
        fast(x, MASK)
        assert not EAGER_OPS & ops_run(lambda: fast(x, MASK))
        with forward_ad.dual_level():
            dual = fast(forward_ad.make_dual(x, torch.ones(6)), MASK)
            torch.testing.assert_close(forward_ad.unpack_dual(dual).tangent, x[MASK].cos() * 2)


INNER = {
    "cumsum": lambda x: x[MASK].cumsum(0).square().sum(),
    "var": lambda x: x[MASK].var() + x[MASK].logsumexp(0),
    "loss": lambda x: F.mse_loss(x[x > 0], x[x > 0].roll(1)),
}
TRANSFORMS = {
    "grad": lambda f, x: torch.func.grad(f)(x),
    "jacrev": lambda f, x: torch.func.jacrev(f)(x),
    "jvp": lambda f, x: torch.func.jvp(f, (x,), (x,)),
    "hessian": lambda f, x: torch.func.hessian(f)(x),
}
PAIRS = [(transform, name) for transform in TRANSFORMS for name in INNER]


@pytest.mark.parametrize("pair", quick([("jacrev", "cumsum"), ("jvp", "var")], PAIRS), ids=str)
def test_function_transforms(pair):
    transform, function = TRANSFORMS[pair[0]], INNER[pair[1]]
    same_use(lambda f: f(numbered([6]) / 9), lambda x: transform(function, x))
