"""Calls that torch cannot trace for every count, counts that a program fixes, and subgraphs."""

import pytest
import torch
import torch.nn.functional as F
from torch._higher_order_ops import while_loop

import nzpass
from tests.harness import numbered, quick
from tests.programs import function_of


def with_counts(check, counts=(4, 0, 1, 2), training=True):
    rows = numbered((6, 4)).div(40).requires_grad_(training)
    return [check.agrees(rows, torch.arange(6).roll(2) < count) for count in counts]


def normalised(x, m):
    mean, variance = x.new_zeros(4), x.new_ones(4)
    return F.batch_norm(x[m], mean, variance, training=True) + x[m], mean, variance


def written(x, m):
    out = torch.zeros_like(x)
    out[:4] = x[m]
    return out


def written_through_another_mask(x, m):
    out = x * 2
    out[x[:, 0] < 2] = x[m]
    return out


CALLS = {
    "statistics": normalised,
    "a backward that needs the count": lambda x, m: x[m].prod(0),
    "a size that follows the count": lambda x, m: x[m].diff(dim=0) * x[m][1:],
    "a size that only the call knows": lambda x, m: torch.kron(x[m], x[m]),
    "several results": lambda x, m: x[m].cummax(0),
    "the count as a value": lambda x, m: F.pad(x, (1, 1), value=len(x[m])),
    "a target of fixed size": lambda x, m: F.mse_loss(x[m], x[:4]),
    "expand": lambda x, m: x[m].expand(4, 4) * 1,
    "write": written,
    "masked write": written_through_another_mask,
    "a backward that asserts": lambda x, m: x.index_put((torch.arange(4),), x[m]),
    "a place that torch does not check": lambda x, m: x[m].select_scatter(x[0], 0, 1),
    "two counts": lambda x, m: x[m] * x[x[:, 0] < 2],
    "a float": lambda x, m: torch.cdist(x[m], x, p=3.0) * x[m].sum().item(),
    "division by the count": lambda x, m: x[m].sum() * (2 / len(x[m])),
}


@pytest.mark.filterwarnings("ignore:Using a target size")
@pytest.mark.parametrize("name", CALLS)
def test_it_compiles_whole_for_every_count(cpp, name):
    check = cpp.compile(CALLS[name], exact=False, fullgraph=True, lowered=False, strides=False)
    assert None in with_counts(check)
    assert check.report.graphs == 1
    assert all(site.action != "fallback" for site in check.report.sites)


def test_the_report_names_the_call():
    report = nzpass.explain(lambda x, m: x[m].roll(1))(numbered([6]), torch.arange(6) < 4)
    assert [d.reason.split(":")[0] for d in report.decisions if d.pass_name == "capture"] == [
        "roll runs in eager inside the graph"
    ]


def test_its_sizes_follow_a_dynamic_shape(cpp):
    check = cpp.compile(lambda x, m: x[m].diff(dim=0).roll(1, 1), fullgraph=True, dynamic=True)
    for rows, columns, count in [(6, 4, 3), (9, 5, 0), (300, 7, 200)]:
        check(numbered((rows, columns)), torch.arange(rows) < count)
    assert check.report.graphs == 1


def test_its_backward_repeats_its_random_numbers():
    fast = nzpass.compile(lambda x, m: F.dropout1d(x[m], 0.5).roll(1, 0), fullgraph=True)
    x, results = torch.ones(200, 2, requires_grad=True), []
    for _ in range(2):
        results.append(fast(x, torch.ones(200, dtype=torch.bool)))
        assert torch.equal(torch.autograd.grad(results[-1].sum(), x)[0].roll(1, 0), results[-1])
    assert not torch.equal(*results)


def test_under_autocast(cpp):
    def product(x, m):
        with torch.autocast("cpu", torch.bfloat16):
            return torch.tensordot(x[m], x[m], ([0], [0]))

    check = cpp.compile(product, fullgraph=True)
    check(torch.randint(3, (6, 4)).float().requires_grad_(), torch.arange(6) < 4)


def test_a_view_that_is_written_to_stays_a_view(cpp):
    def clear(x, m):
        kept = x[m]
        kept.expand(4, 4)[0].zero_()
        return kept

    assert None in with_counts(cpp.compile(clear, lowered=False), training=False)


def not_on_211(function):
    reason = "a limit of this torch, listed in docs/deployment.md"
    return pytest.param(
        function, marks=pytest.mark.skipif(torch.__version__ < "2.13", reason=reason)
    )


def runs(x, m):
    kept = x[m].flatten() // 2
    return torch.where(kept[1:] != kept[:-1])


def around_a_write(x, m):
    total, before = x.new_zeros(4), x[~m]
    total += before.sum(0)
    return before * x[~m], total


@pytest.mark.parametrize("function", [not_on_211(runs), around_a_write])
def test_equal_counts_do_not_break_the_graph(cpp, function):
    check = cpp.compile(function, exact=False)
    assert with_counts(check, training=False) == [None] * 4
    assert not check.report.blockers and "_eager" not in check.report.code


def checked(x, m):
    kept = x[m]
    torch._check(len(kept) == 1)
    return kept * x


# From text, since pytest rewrites the asserts of a test module.
asserted = function_of(
    "<assert>", "x, m", ["kept = x[m]", "assert len(kept) == 1", "return (kept @ x[0]).squeeze()"]
)


def none_selected(x, m):
    torch._check(len(x[m]) == 0)
    return x[m].sum(0) + x


def checked_before_a_subscript(x, m):
    kept = x[m]
    torch._check(len(kept) == 1)
    return kept[-1] * 2


@pytest.mark.parametrize("function", [checked, asserted, none_selected, checked_before_a_subscript])
def test_a_count_that_the_program_fixes(cpp, function):
    errors = with_counts(cpp.compile(function, exact=False, fullgraph=True, lowered=False))
    assert errors.count(None) == 1 and all(
        function.__code__.co_filename in str(e) for e in errors if e
    )


@torch.library.custom_op("tests::positive", mutates_args=())
def positive(x: torch.Tensor) -> torch.Tensor:
    return x[x > 0]


positive.register_fake(lambda x: x.new_empty(torch.library.get_ctx().create_unbacked_symint()))


def test_another_librarys_size_may_be_0_or_1(cpp):
    check = cpp.compile(lambda x, m: positive(x[m, 0]) * 2, fullgraph=True, lowered=False)
    assert with_counts(check, training=False) == [None] * 4


def read_twice(x, m):
    flag = m[0].long()
    return x[m] * (flag.item() + 2 * flag.clone().item() + 4 * (flag * 1).item())


def test_a_number_and_its_copy_are_both_read(cpp):
    assert not any(with_counts(cpp.compile(read_twice, fullgraph=True)))


def largest_if_any(x, m):
    kept = x[m]
    return torch.cond(m.any(), lambda: kept.max(), lambda: kept.sum())


def around_the_arms(x, m):
    kept, flag = x[m], m[0].long()
    before = flag.item()
    shifted = torch.cond(m.any(), lambda: x + x[m].max(), lambda: x - 1)
    return kept * shifted[m] * (before + flag.item())


def halved_until_small(x, m):
    def halve(rounds, x):
        return rounds + 1, x.index_put((m,), x[m] / 2)

    return while_loop(lambda _, x: x[m].sum() > 1, halve, (torch.tensor(0), x))


BRANCHES = {
    "in each arm": lambda x, m: torch.cond(m.any(), lambda: x[m].max(), lambda: x[m].sum()),
    "before the arms": largest_if_any,
    "before and after the arms": around_the_arms,
    "returned": lambda x, m: torch.cond(m[2], lambda: x[m] * 2, lambda: x[~m] * 3),
    "in a loop": halved_until_small,
}


@pytest.mark.parametrize("training", quick([False], [True]))
@pytest.mark.parametrize("name", BRANCHES)
def test_sites_in_subgraphs(cpp, name, training):
    check = cpp.compile(BRANCHES[name], exact=False, fullgraph=True)
    assert with_counts(check, training=training) == [None] * 4


def test_inputs_that_overlap_only_in_a_later_call():
    def update(x, y, m):
        x[m] += 1
        return y[m] * 2

    def use(f):
        x, y, m = numbered([6]), numbered([6]), torch.arange(6) < 4
        return f(x, y, m), f(x, x[:], m), x, y

    torch.testing.assert_close(use(nzpass.compile(update)), use(update))


def test_an_index_that_is_out_of_range_raises_eagers_error(cpp):
    check = cpp.compile(lambda x, m, index: x[m][:, index] * 2, lowered=False)
    assert isinstance(
        check.raises(numbered((6, 4)), torch.arange(6) < 4, torch.tensor([4])), IndexError
    )


def test_the_type_of_a_weighted_bincount_of_nothing(cpp):
    check = cpp.compile(lambda x, m: x[m, 0].long().bincount(x[m, 1]), lowered=False)
    assert with_counts(check, training=False) == [None] * 4


def test_a_source_with_the_negative_bit():
    z, m = numbered([6], torch.complex64), torch.arange(6) < 4
    assert torch.equal(nzpass.compile(lambda x: x[m] * 2)(z.conj().imag), -z.imag[m] * 2)
