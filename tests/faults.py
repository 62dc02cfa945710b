"""Small programs around a selection, each of a kind that is easy to get wrong.

Each of CASES returns (fn, inputs), and fn may mutate its arguments. It compiles as one graph
unless BREAKS names it. Each of SCENARIOS returns (fn, use): use(compiled fn) has to give what
use(fn) gives.
"""

from collections.abc import Callable

import pytest
import torch
import torch.nn.functional as F

CASES: dict[str, Callable] = {}
SCENARIOS: dict[str, Callable] = {}
BREAKS: set[str] = set()


def case(f):
    CASES[f.__name__] = f
    return f


def breaks(f):
    BREAKS.add(f.__name__)
    return case(f)


def scenario(f):
    SCENARIOS[f.__name__] = f
    return f


def masked(*makers):
    """For each mask of 7 rows: the mask, then one tensor from each maker."""
    torch.manual_seed(0)
    rows = torch.arange(7)
    return [(m, *(make() for make in makers)) for m in (rows % 3 != 0, rows < 0, rows == 4)]


def one_selected(*shapes, grad=False):
    """Tensors of these shapes, then a mask of 7 rows that selects one."""
    torch.manual_seed(0)
    return [
        (*(torch.randn(s, requires_grad=grad) for s in shapes), torch.arange(7) == i)
        for i in (4, 2)
    ]


def vector(grad=False):
    return lambda: torch.tensor([1.5, -1.0, 0.5, -0.25, 2.0, 3.0, 0.75], requires_grad=grad)


def matrix(grad=False):
    return lambda: torch.randn(7, 4, requires_grad=grad)


def columns():
    return torch.tensor([2, 0])


def ids():
    return torch.tensor([3, 1, 0, 2, 2, 3, 1])


@case
def select_by_refined_mask():
    """Narrows a mask by writing through it, then selects with the result."""

    def fn(mask, x):
        keep = mask.clone()
        keep[mask] = x[mask].cumsum(0) > 0
        return x[keep]

    return fn, masked(vector())


@case
def bit_view_reduced():
    """Sums the bit patterns of selected floats."""
    return lambda mask, x: x[mask].view(torch.int32).sum(), masked(vector())


@case
def repeat_columns_of_selection():
    """Repeats the columns of selected rows, and sums them."""
    return lambda mask, x, r: x[mask].repeat_interleave(r[:4], dim=1).sum(), masked(matrix(), ids)


@case
def any_over_no_dimensions():
    """any(dim=()) reduces nothing, unlike sum(dim=())."""
    return lambda mask, x: (x[mask] > 0).any(dim=()).sum(), masked(matrix())


@case
def strided_view_of_a_selection():
    """With too few rows it lies outside the storage, and eager raises."""
    return lambda mask, x: x[mask].as_strided([2], [2], 1) + 1, masked(vector())


@case
def strided_copy_of_a_selection():
    return lambda mask, x: torch.as_strided_copy(x[mask], size=[2], stride=[2]), masked(vector())


@case
def strided_write_into_a_selection():
    return lambda mask, x: x[mask].as_strided_scatter(x[:2], [2], [3]), masked(vector())


@case
def strided_view_as_long_as_a_selection():
    """It fits for one row or none."""
    return lambda mask, x: x.as_strided([len(x[mask])], [3], 6) + 1, masked(vector())


@case
def columns_added_to_selected_rows():
    """The source has to have as many rows, and one row does not broadcast."""
    return lambda mask, x, at: x[mask].index_add(1, at, x[:1, :2]), masked(matrix(), columns)


@case
def columns_copied_to_selected_rows():
    return lambda mask, x, at: x[mask].index_copy_(-1, at, x[:1, :2]), masked(matrix(), columns)


@case
def columns_reduced_into_selected_rows():
    def fn(mask, x, at):
        return x[mask].index_reduce(1, at, x[:1, :2], "amax")

    return fn, masked(matrix(), columns)


@case
def selection_that_addmv_ignores():
    """It still has to have the product's length, or one element."""
    return lambda mask, x, m: torch.addmv(x[mask], m[:4], m[0], beta=0), masked(vector(), matrix())


@case
def quantiles_of_each_selected_row():
    """ATen computes them with reshapes in place."""
    if torch.__version__ < "2.12":
        pytest.skip("a limit of this torch, listed in docs/deployment.md")
    return lambda mask, x, q: x[mask].quantile(q, 1, True), masked(matrix(), lambda: torch.rand(2))


@breaks
def selection_transposed_in_place():
    """Its count is checked, and is then at another dimension. Two columns would fail the check."""

    def fn(mask, x):
        kept = x[mask]
        return kept[2] + 1, kept.t_()

    return fn, masked(lambda: torch.randn(7, 2))


@breaks
def selection_unsqueezed_in_place():
    def fn(mask):
        found = mask.nonzero()
        return found[2] + 1, found.unsqueeze_(0)

    return fn, masked()


@breaks
def squeezed_in_place():
    """The rank depends on the count."""
    return lambda mask: mask.nonzero().squeeze_(), masked()


@breaks
def squeezed_copy():
    return lambda mask: torch.squeeze_copy(mask.nonzero()), masked()


@case
def frexp_exponents_summed():
    """A pointwise operation with two results."""
    return lambda mask, x: x[mask].frexp()[1].sum(), masked(vector())


@case
def accumulate_values_broadcast_over_selected_index():
    """The values have the count in another dimension than the index has."""

    def fn(mask, x, index):
        kept = x[mask]
        return torch.zeros(4, len(kept)).index_put((index[mask],), kept, accumulate=True).sum(1)

    return fn, masked(vector(), ids)


@case
def memory_bank_updated_after_loss():
    """Scores rows against a bank, then writes them to the bank."""

    def fn(mask, x, bank):
        loss = (x[mask] * bank[mask]).sum()
        bank[mask] = x[mask].detach()
        return loss

    return fn, masked(matrix(True), matrix())


@case
def repeats_changed_after_use():
    """Repeats rows, then permutes the repeats in place."""
    torch.manual_seed(0)

    def fn(x, repeats):
        out = x.repeat_interleave(repeats, 0) * 2
        repeats.copy_(repeats.flip(0))
        return out

    repeats = ([3, 1, 0, 2], [0, 0, 0, 0], [0, 1, 0, 0])
    return fn, [(torch.randn(4, 3, requires_grad=True), torch.tensor(r)) for r in repeats]


@case
def shift_rows_around_a_selection():
    """Copies a history, reads part of its last row, then writes the copy one row later."""

    def fn(mask, history):
        older = history[:-1].clone()
        leaving = history[-1][mask]
        history[1:] = older
        return leaving

    return fn, masked(lambda: torch.randn(5, 7))


@case
def cumprod_of_at_least_one():
    """The gradient of a cumulative product whose length is max(1, count // 2)."""
    return lambda mask, x: x.topk(max(1, len(x[mask]) // 2)).values.cumprod(0), masked(vector(True))


@breaks
def count_of_one_as_keyword():
    """A count of 1 has to broadcast in a pointwise operation, also when given by keyword."""
    return lambda mask, x: torch.add(x, other=x[mask]), masked(vector())


@case
def item_of_single_selection():
    def fn(x, mask):
        return (x[mask] * 2).item()

    return fn, one_selected((7,))


@case
def single_row_head():
    """One token is selected, a one-output head scores it, and the score is made a scalar."""

    def fn(w, x, mask):
        return F.linear(x[mask], w).reshape(())

    return fn, one_selected((1, 4), (7, 4))


@case
def single_row_scalar_training():
    def fn(x, mask):
        return x[mask].sin().sum(1).reshape(())

    return fn, one_selected((7, 4), grad=True)


@breaks
def func_grad_of_cumsum():
    """torch.func.grad through a cumulative sum of a selection."""
    if torch.__version__ < "2.13":
        pytest.skip("a limit of this torch, listed in docs/deployment.md")

    def fn(mask, x):
        return torch.func.grad(lambda x: x[mask].cumsum(0).square().sum())(x)

    return fn, masked(vector())


@case
def selection_inside_cond():
    """Both arms of torch.cond select."""

    def fn(mask, x):
        return torch.cond(mask.any(), lambda: x[mask].sum(), lambda: x[x > 0].sum())

    return fn, masked(vector())


@breaks
def nms_with_few_survivors():
    """torchvision's fake rule for nms says that the count is 2 or more; here it is 4, 0 and 1."""
    nms = pytest.importorskip("torchvision").ops.nms

    corners = torch.arange(7.0)[:, None].repeat(1, 2) * 10
    boxes = torch.cat([corners, corners + 5], 1)
    return lambda mask, b, s: nms(b[mask], s[mask], 0.5), masked(boxes.clone, vector())


@breaks
def forces_with_create_graph():
    """Takes a gradient with create_graph=True, and never differentiates it again."""

    def fn(mask, x):
        energy = torch.exp(-x.norm(dim=1)[mask]).sum()
        return torch.autograd.grad(energy, x, create_graph=True)[0].detach()

    return fn, masked(matrix(True))


@scenario
def backward_twice():
    def use(f):
        w = vector(True)()
        y = f(w, w > 0).sum()
        y.backward(retain_graph=True)
        y.backward()
        return w.grad

    return lambda w, mask: w[mask] * 2, use


@scenario
def backward_twice_through_a_write():
    """The count appears only in the backward."""

    def fn(x, mask, values):
        y = x.clone()
        y[mask] = values * 2
        return y

    def use(f):
        x, values = vector(True)(), torch.ones(5, requires_grad=True)
        y = f(x, x > 0, values).sum()
        y.backward(retain_graph=True)
        y.backward()
        return x.grad, values.grad

    return fn, use


@scenario
def target_reused_before_backward():
    def use(f):
        w, target = vector(True)(), torch.arange(7.0)
        loss = f(w, target, w > 0)
        target.zero_()
        loss.backward()
        return w.grad

    return lambda w, target, mask: F.mse_loss(w[mask], target[mask]), use


@scenario
def forward_mode_through_a_loop():
    """A compiled call has no rule for a tangent."""
    from torch.autograd import forward_ad

    def fn(x, labels):
        total = 0
        for label in labels.unique():
            total = total + x[labels == label].square().sum()
        return total

    def use(f):
        x = torch.linspace(0, 1, 20_000)
        with forward_ad.dual_level():
            dual = f(forward_ad.make_dual(x, torch.ones_like(x)), torch.arange(len(x)) % 3)
            return forward_ad.unpack_dual(dual).tangent

    return fn, use
