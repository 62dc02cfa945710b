"""What the passes share, fuse and prove, seen through whole compiles."""

import pytest
import torch
import torch.nn.functional as F
from torch.utils.checkpoint import checkpoint

import nzpass
from tests.harness import numbered, quick, random_mask


def actions(check):
    return [site.action for site in check.report.sites]


def test_equal_masks_share_a_scan_and_a_symbol(cpp):
    def select(x, y):
        return x[x > 50] + y[x > 50], y.masked_select(x > 50), (x > 50).view(-1).nonzero()

    check = cpp.compile(select)
    check(numbered((40, 50)).requires_grad_(), numbered((40, 50)) + 1)
    assert actions(check) == ["lowered", "shared", "shared", "shared"]
    assert check.calls("scan") == 1  # the backward included
    assert check.report.code.count(".item()") == 1


@pytest.mark.parametrize(
    "pick", [lambda t, x: t[x > 50], lambda t, x: t.masked_select((x > 50) & (x < 90))]
)
def test_python_can_compare_the_counts_of_equal_masks(cpp, pick):
    check = cpp.compile(
        lambda x, y: F.mse_loss(pick(x, x), pick(y, x)), fullgraph=True, exact=False
    )
    check(numbered((40, 50)).requires_grad_(), torch.randn(40, 50))
    assert check.calls("scan") == 1


def test_masks_cut_at_equal_sizes_are_equal(cpp):
    def program(x, y, m):
        same = x[: len(x) // 2][m[: len(x) // 2]] + y[: len(x) // 2][m[: len(x) // 2]]
        return same, x[: len(x) // 3][m[: len(x) // 3]]

    check = cpp.compile(program, dynamic=True)
    for length in (600, 901):
        check(numbered((length,)), torch.randn(length), random_mask((length,), 0.5))
    assert actions(check) == ["lowered", "shared", "lowered"]
    assert check.report.graphs == 1 and not check.report.blockers


def test_masks_that_differ_do_not_share(cpp):
    check = cpp.compile(lambda x: (x[x > 50], x[x > 50.5], x[x >= 50], x[(x > 50).t()]))
    check(numbered((40, 40)))
    assert actions(check) == ["lowered"] * 4


def test_random_masks_do_not_share(cpp):
    def select(x):
        return x[torch.rand_like(x) > 0.5], x[torch.rand_like(x) > 0.5]

    first, second = nzpass.compile(select)(torch.arange(500.0))
    assert first.tolist() != second.tolist()


@pytest.mark.parametrize("mode", [torch.enable_grad, torch.inference_mode])
def test_nothing_is_shared_across_a_mutation(cpp, mode):
    def select(x, mask):
        before = x[mask], x[x > 50]
        mask.view(-1)[:9] = True
        x[0] = 99
        return before, x[mask], x[x > 50]

    check = cpp.compile(select)
    with mode():
        check(numbered((8, 9)), random_mask((8, 9), 0.3))
    assert actions(check) == ["lowered"] * 4


def test_a_users_check_survives_sharing():
    def select(x):
        first, second = x[x > 50], x.masked_select(x.view(-1).gt(50).view(4, 5))
        both = x[x.clone() > 50]
        torch._check(both.shape[0] >= 3)
        return first, second, both

    fast = nzpass.compile(select, fullgraph=True)
    fast(numbered((4, 5)))
    with pytest.raises(RuntimeError):
        fast(torch.zeros(4, 5))


GATHERS = {
    "as_tuple": lambda x, m: x[m.nonzero(as_tuple=True)],
    "where": lambda x, m: x[torch.where(m)],
    "columns": lambda x, m: x[(found := m.nonzero())[:, 0], found[:, 1]],
    "transposed": lambda x, m: x[tuple(m.nonzero().t())],
    "index_select": lambda x, m: x.index_select(-2, m[0].nonzero().squeeze(1)),
    "flatten": lambda x, m: x[m[:, 0].nonzero().flatten()],
    "column kept": lambda x, m: x[:, m[0].nonzero()],
    "row kept": lambda x, m: x[m[:, 0].nonzero().t()],
}


@pytest.mark.parametrize("name", GATHERS)
def test_gather_through_indices_builds_no_indices(cpp, name):
    check = cpp.compile(GATHERS[name])
    for mask in (
        random_mask((6, 7), 0.6),
        torch.zeros(6, 7).bool(),
        torch.arange(42).view(6, 7) < 1,
    ):
        check(numbered((6, 7, 3)).requires_grad_(), mask)
    assert (check.calls("coordinates"), check.calls("compress"), check.calls("expand")) == (0, 1, 1)


NEAR_MISSES = {
    "larger source": lambda x, m: x[m[:4].nonzero(as_tuple=True)],
    "swapped": lambda x, m: x[m.nonzero(as_tuple=True)[::-1]],
    "one column": lambda x, m: x[m.nonzero()[:, 1]],
    "apart": lambda x, m: x[(found := m.nonzero())[:, 0], :, found[:, 1]],
    "outer": lambda x, m: x[(found := m.nonzero())[:, :1], found[:, 1]],
}


@pytest.mark.parametrize("name", NEAR_MISSES)
def test_other_gathers_keep_their_indices(cpp, name):
    check = cpp.compile(NEAR_MISSES[name])
    check(numbered((6, 6, 6)), random_mask((6, 6), 0.6))
    assert check.calls("compress") == 0
    assert [d.applied for d in check.report.decisions if d.pass_name == "fuse_gathers"] == [False]


def test_changed_indices_are_used_as_changed(cpp):
    def select(x, mask):
        index = mask.nonzero()[:, 0]
        index -= 1
        return x[index]

    cpp.compile(select)(numbered([9]), random_mask(9, 0.5))


def test_a_count_alone_builds_nothing(cpp):
    check = cpp.compile(lambda x: x.new_ones(x.nonzero().shape[0] + x[x > 9].numel()))
    check(numbered((5, 6)))
    assert check.calls("coordinates") == check.calls("compress") == 0


def test_later_code_knows_the_bounds(cpp):
    def select(x):
        count = x[x > 50].shape[0]
        return x.flatten()[:count] if 0 <= count <= x.numel() else None

    check = cpp.compile(select, dynamic=True, fullgraph=True)
    for shape in [(5, 6), (30, 7)]:
        check(numbered(shape))
    assert check.report.graphs == 1


def test_squeeze_drops_a_count_of_one(cpp):
    def select(x, mask):
        return x[mask.nonzero().squeeze()]

    check = cpp.compile(select, {"strict": True})
    for count in (3, 1, 0):
        check(numbered((5, 2)), torch.arange(5) < count)
    assert "squeeze(1)" in check.report.blockers[0].hint

    torch._dynamo.reset()
    whole = cpp.compile(select, fullgraph=True)
    whole(numbered((5, 2)), torch.arange(5) < 3)
    whole(numbered((5, 2)), torch.arange(5) < 1)


def test_reshape_across_the_selected_dimension(cpp):
    def fold(x, mask):
        heads = x[mask].permute(1, 0, 2)
        return heads.reshape(4, 2 * heads.shape[1], 4) + 1

    check = cpp.compile(fold)
    for count in (5, 0, 1):
        check(numbered((7, 4, 8)), torch.arange(7) < count)


def test_training_saves_the_selection_alone():
    saved = []
    x = torch.randn(64, 128, requires_grad=True)
    with torch.autograd.graph.saved_tensors_hooks(lambda t: saved.append(t) or t, lambda t: t):
        nzpass.compile(lambda x: x[x > 0] * 2)(x)
    assert sum(t.nbytes for t in saved) <= x.numel() / 4


def test_under_checkpointing(cpp):
    def block(x):
        return (x * 2)[x > 50].square()

    cpp.compile(lambda x: checkpoint(block, x, use_reentrant=False))(
        numbered((9, 9)).requires_grad_()
    )


def test_inside_cond_and_grad(cpp):
    def branch(x, flag):
        above, below = (lambda v: v[v > 50]), (lambda v: v[v < 20])
        return torch.cond(flag, above, below, (x,))

    check = cpp.compile(branch)
    for flag in (True, False):
        check(numbered([40]), torch.tensor(flag))
    gradient, x = torch.func.grad(lambda v: v[v > 50].square().sum()), numbered([40])
    if torch.__version__ < "2.13":
        assert torch.equal(nzpass.compile(lambda x: gradient(x))(x), gradient(x))
    else:
        cpp.compile(lambda x: gradient(x))(x)


def test_the_passes_that_results_depend_on_cannot_be_disabled(cpp):
    def select(x):
        return (x[x[:, 0] > 50].t() + 1).reshape(-1, 2) * 2

    names = {each.__name__ for each in nzpass.passes.PASSES if each.stage == "late"}
    check = cpp.compile(select, {"disable": names}, strides=False)
    check(numbered((9, 4)))
    late = {d.pass_name for d in check.report.decisions} & names
    assert late == {"store_before_reshapes", "choose_kernels"}


@pytest.mark.parametrize(
    "name", [p.__name__ for p in nzpass.passes.PASSES if p.stage == "joint" and p.optional]
)
def test_each_pass_can_be_disabled(cpp, name):
    def select(x):
        return torch.cat([x[x > 50], x[(x > 50).nonzero(as_tuple=True)]])

    lowered = name not in ("detect", "spell")
    check = cpp.compile(select, {"disable": [name]}, lowered=False)
    check(numbered((9, 9)).requires_grad_())
    assert (check.calls("scan") > 0) == lowered
    assert ("shared" in actions(check)) == (lowered and name != "share_scans")
    assert name not in [decision.pass_name for decision in check.report.decisions]


def test_a_zero_dimensional_index_is_a_view(cpp):
    def select(x, place):
        row = x[x[:, 0].argmax()]
        row += 1
        return x[place][x[place] > 50]

    cpp.compile(select)(numbered((5, 9)), torch.tensor(-2))


@pytest.mark.parametrize("dims", quick([(1, 2, 0)], [(0, 1, 2), (1, 0, 2), (2, 1, 0)]), ids=str)
def test_reshapes_of_a_permuted_selection(cpp, dims):
    def fold(x, mask):
        kept = x[mask].permute(dims) + 1
        n = x[mask].shape[0]
        shapes = [(-1,), (n, 32), (32, n), (2, n, 16), (4 * n, 8), (2, 4 * n, 4), (8, 4 * n)]
        return [(kept.reshape(shape) * 2).flip(0).flatten() for shape in shapes]

    cpp.compile(fold)(numbered((7, 4, 8)).requires_grad_(), torch.arange(7) % 3 > 0)


def test_long_rows_are_moved_by_the_loop_that_works_on_them(cpp):
    def normalise(x, mask):
        return torch.zeros_like(x).index_put((mask,), F.layer_norm(x[mask], [256]).cumsum(1) * 2)

    check = cpp.compile(normalise, {"disable": ["remove_counts"]}, exact=False)
    check(torch.randn(5, 7, 256, dtype=torch.float64), random_mask((5, 7), 0.5))
    assert check.calls("compress") == check.calls("expand") == 0


def test_a_second_use_builds_nothing_more(cpp):
    check = cpp.compile(lambda x, m: (x[m] * 2, x[m] + m.sum(), x[m], x[m]))
    results = check(numbered([90]), random_mask(90, 0.5))
    assert check.calls("compress") == 3 and results[2].data_ptr() != results[3].data_ptr()


@pytest.mark.parametrize("dtype", quick([torch.float32], [torch.bfloat16, torch.int16]))
def test_pointwise_work_runs_as_its_values_are_packed(cpp, dtype):
    def work(x, y, mask):
        return (x[mask] * 3 - y[mask]).relu() * x.amax(), x[mask[:, 0]].double() + 1

    check = cpp.compile(work, dynamic=True)
    for length, density in [(5000, 0.5), (5000, 0), (777, 1), (70_001, 0.01), (70_001, 0.9)]:
        x, y = (torch.randint(-9, 9, (length, 3)).to(dtype) for _ in range(2))
        for threads in (1, 2):
            torch.set_num_threads(threads)
            check(x, y.T.contiguous().T, random_mask((length, 3), density))
    assert check.calls("compress_map") >= 2 and "nzpass_compress_0" not in check.report.code
