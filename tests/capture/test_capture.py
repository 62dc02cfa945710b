"""Programs that work in eager still work with capture on."""

import pytest
import torch
import torch.nn.functional as F

import nzpass
from tests.harness import numbered, quick
from tests.programs import function_of

MASK = torch.arange(6) % 3 > 0


def heads(rows):
    return rows.view(1, -1, 2, 4).transpose(1, 2)


CONSUMERS = {
    "reshape": lambda x, m: (x[m].reshape(-1, 2, 4), x[m].t().reshape(-1) + 1),
    "cat and split": lambda x, m: torch.cat([x[m], x[~m]]).exp().split([len(x[m]), len(x[~m])]),
    "topk and sort": lambda x, m: (x[m, 0].topk(min(3, len(x[m])))[0], x[m].sort(0)[0]),
    "attention": lambda x, m: F.scaled_dot_product_attention(*[heads(x[m])] * 3, is_causal=True),
    "cross attention": lambda x, m: F.scaled_dot_product_attention(
        x[None], x[None, m], x[None, m], x[:, :1] > 0
    ),
    "products": lambda x, m: ((x[m] @ x[m].t()).softmax(-1) @ x[m], heads(x[m]) @ heads(x[m]).mT),
    "cumsum and std": lambda x, m: (x[m].cumsum(0), x[m].std(0, correction=0)),
    "losses": lambda x, m: (F.huber_loss(x[m], x[m] * 2), F.cross_entropy(x[m], x[m].argmax(1))),
    "a count of one broadcasts": lambda x, m: x[m] + x[:4],
    "an index past the count": lambda x, m: x[m][1] * 2,
}


@pytest.mark.filterwarnings("ignore:std")
@pytest.mark.parametrize("training", [False, True])
@pytest.mark.parametrize("name", quick(["attention", *list(CONSUMERS)[-2:]], CONSUMERS))
def test_consumers_trace_whole(cpp, name, training):
    if torch.__version__ < "2.13" and (name == "products" or ("attention" in name and training)):
        pytest.skip("a limit of this torch, listed in docs/deployment.md")
    check = cpp.compile(CONSUMERS[name], exact=False, fullgraph=True, lowered=False)
    for count in (4, 0, 1, 2):
        error = check.agrees(
            torch.randn(9, 8).double().requires_grad_(training), torch.randperm(9) < count
        )
        assert error is None or f'File "{__file__}"' in str(error)
    assert check.report.graphs == 1
    assert all(site.action != "fallback" for site in check.report.sites)


def test_multihead_attention_of_selected_rows(cpp):
    attention = torch.nn.MultiheadAttention(8, 2).requires_grad_(False)
    check = cpp.compile(
        lambda x, m: attention(*[x[m][:, None]] * 3)[0], exact=False, fullgraph=True
    )
    for count in (4, 1, 2):
        check(torch.randn(9, 8), torch.randperm(9) < count)


@torch.library.custom_op("tests::doubled", mutates_args=())
def doubled(x: torch.Tensor) -> torch.Tensor:
    return x * 2


doubled.register_fake(torch.empty_like)
doubled.register_autograd(lambda _, grad: grad * 2 if len(grad) > 3 else grad + grad)


def test_an_op_whose_backward_needs_a_size_runs_in_eager_in_the_graph(cpp):
    check = cpp.compile(lambda x, m: doubled(x[m]), {"strict": True}, exact=False, lowered=False)
    check(torch.randn(6, 3, dtype=torch.float64).requires_grad_(), MASK)
    (note,) = (d for d in check.report.decisions if d.pass_name == "capture")
    assert note.file == __file__ and not check.report.blockers


def test_if_it_cannot_the_graph_breaks_after_the_site(cpp, monkeypatch):
    monkeypatch.setattr("nzpass.capture.calls.eager_fallback._is_plain", lambda call: False)
    check = cpp.compile(lambda x, m: doubled(x[m]), {"strict": True}, exact=False)
    check(torch.randn(6, 3, dtype=torch.float64).requires_grad_(), MASK)
    assert "without its size" in check.report.blockers[0].reason


def test_two_counts_broadcast_after_a_break(cpp):
    check = cpp.compile(lambda x, a, b: (x[a] * x[b])[x[0] > 0].sum())
    for first, second in [(3, 3), (3, 1), (1, 4), (2, 3)]:
        check.agrees(numbered([6]), torch.arange(6) < first, torch.arange(6) < second)
    assert "two counts meet" in check.report.blockers[0].reason


def test_a_branch_on_a_count_does_not_recompile_for_each(cpp):
    def best(x):
        kept = x[x > 50]
        if kept.numel() > 3:
            kept = kept.topk(3).values
        return kept[kept > 60]

    check = cpp.compile(best)
    for most in range(55, 75):
        check(torch.arange(75.0).clamp(max=most) * (torch.arange(75) < most))
    assert check.report.graphs == 2


def test_keywords_in_any_order(cpp):
    def count(x, ids):
        return torch.bincount(minlength=4, weights=x[x > 50], input=ids[x > 50])

    check = cpp.compile(count, lowered=False)
    for x in (numbered([30]), torch.zeros(30)):
        check(x, torch.arange(30) % 5)


def middle(x, m):
    kept = x[m].sort(0).values
    return kept[len(kept) // 2] * 1


def write_column(x, m):
    x[1:, int(m.sum())] = 7
    return x[m]


COUNTED_PLACES = {
    "write": write_column,
    "middle": middle,
    "transposed": lambda x, m: (x[m].T.contiguous() * 2).T.clone()[len(x[m]) // 2] * 1,
    "last": lambda x, m: x[m][len(x[m]) - 1] * 1,
    "after the last": lambda x, m: x[len(x[m])] * 1,
    "of a view": lambda x, m: x[:3][int(m.sum())] * 1,
    "from the end": lambda x, m: x[None, ..., -int(m.sum())] * 1,
    "before constants": lambda x, m: x.view(3, 2, 4)[int(m.sum()) - 2, None, 1, 1:] * 1,
    "among constants": lambda x, m: x.view(2, 3, 2, 2)[1, ..., int(m.sum()) - 2, -1] * 1,
    "beside a mask": lambda x, m: x[m, int(m.sum())],
    "narrow": lambda x, m: x.narrow(0, m.sum() - 2, 3)[x[:3] > 5],
    "select": lambda x, m: torch.select(x, -1, index=len(x[m])) * 1,
}


@pytest.mark.parametrize("name", COUNTED_PLACES)
def test_an_index_made_of_a_count_is_checked(cpp, name):
    check = cpp.compile(COUNTED_PLACES[name], fullgraph=True, lowered=False, strides=False)
    errors = [check.agrees(numbered((6, 4)), torch.arange(6) < count) for count in range(7)]
    assert None in errors and any(__file__ in str(error) for error in errors)


def test_norms_of_no_rows_along_the_last_dimension(cpp):
    def norms(x, m):
        rows = x[m]
        smallest = torch.linalg.vector_norm(rows, -torch.inf, dim=(-1,))
        return rows.norm(torch.inf, -1), smallest, F.normalize(rows, torch.inf, -1)

    check = cpp.compile(norms, exact=False, fullgraph=True, lowered=False)
    for count in 3, 0:
        check(numbered((6, 4)).requires_grad_(), torch.arange(6) < count)


def test_numpys_keywords(cpp):
    def reduce(x, m):
        return x[m].argmax(axis=1), x[m].max(axis=1, keepdims=True)[0], x[m].var(axis=1)

    check = cpp.compile(reduce, exact=False, fullgraph=True)
    for count in (3, 0):
        check(numbered((6, 4)), torch.arange(6) < count)


def largest_or_zero(x, m):
    try:
        return x[m].max()
    except (TypeError, RuntimeError):
        return x.new_zeros(())


def first_or_none(x, m):
    kept = x[m] * 2
    try:
        return kept[0]
    except IndexError:
        return None


# From text, since pytest rewrites the asserts of a test module.
asserted_or_none = function_of(
    "<caught assert>",
    "x, m",
    [
        "kept = x[m]",
        "try: assert len(kept) > 0",
        "except AssertionError: return",
        "return kept * 2",
    ],
)


def share_or_none(x, m):
    try:
        return x * (1 / len(x[m]))
    except ZeroDivisionError:
        return None


def only_or_none(x, m):
    try:
        return x[m].view(1, 4) * 2
    except RuntimeError:
        return None


@pytest.mark.parametrize(
    "function", [largest_or_zero, first_or_none, asserted_or_none, share_or_none, only_or_none]
)
def test_a_try_statement_catches_an_error_in_the_data(function):
    fast = nzpass.compile(function)
    for count in (3, 0, 6):
        inputs = numbered((6, 4)), torch.arange(6) < count
        torch.testing.assert_close(fast(*inputs), function(*inputs))


def test_a_try_statement_for_other_errors_keeps_the_graph(cpp):
    def select(x, m):
        try:
            return x[m] * 2
        except TypeError:
            return None

    check = cpp.compile(select)
    check(numbered((6, 4)), MASK)
    assert not check.report.blockers


@pytest.mark.parametrize("of_a_mask", [True, False])
def test_a_bound_whose_sign_is_learned_after_its_slice(of_a_mask):
    def pack(x, m):
        count, packed = (m if of_a_mask else m.long()).sum(), torch.zeros_like(x)
        packed[:count] = x[m]
        return packed, torch.arange(count), x[count:]

    fast = nzpass.compile(pack, fullgraph=of_a_mask and torch.__version__ >= "2.13")
    for count in (3, 0, 6):
        inputs = numbered((6, 4)), torch.arange(6) < count
        torch.testing.assert_close(fast(*inputs), pack(*inputs))


def test_training_through_attention_with_a_batch_and_heads(cpp):
    def attend(x, m):
        rows = x[m][None, None]
        return F.scaled_dot_product_attention(rows, rows, rows)

    check = cpp.compile(attend, exact=False, fullgraph=True)
    for count in (3, 1, 6):
        check(torch.randn(6, 4, requires_grad=True), torch.arange(6) < count)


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
    check.raises(torch.zeros(30))


def test_a_write_that_leaves_no_version_changes_a_mask(cpp):
    def select(x):
        before = x[x > 50]
        x.data.sub_(20)
        return before, x[x > 50]

    cpp.compile(select)(numbered([30]))


def test_a_site_that_is_left_to_eager_is_a_fallback():
    def into_out(x):
        return torch.nonzero(x, out=torch.empty(0, dtype=torch.int64))

    (site,) = nzpass.explain(into_out)(numbered((3, 9))).sites
    assert site.action == "fallback"
    with pytest.raises(nzpass.UnsupportedError):
        nzpass.compile(into_out, options={"strict": True})(numbered((3, 9)))
