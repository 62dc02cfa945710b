"""The body of a loop that Python runs is compiled, and keeps Python's meaning."""

import copy
import traceback

import pytest
import torch

import nzpass
from benchmarks import programs
from nzpass._torch import VERSION
from nzpass.backend import Backend
from nzpass.report import Report
from tests import loops
from tests.harness import EAGER_OPS, ops_run, quick, without_code_generation
from tests.programs import function_of

pytestmark = pytest.mark.usefixtures("round_by_round")

STRICT = {"strict": True}  # which compiles a part however small it is
LARGE = 40_000


def inputs(classes, length=60, tracked=False):
    return torch.rand(length, 2).requires_grad_(tracked), torch.randint(classes, [length])


@pytest.mark.parametrize("tracked", quick([False], [False, True]))
@pytest.mark.parametrize("name", loops.PROGRAMS)
def test_meaning_is_kept_and_graphs_do_not_grow(cpp, name, tracked):
    # In float32, the experts' gradient depends on the order of its sums by more than the tolerance.
    program, wide = loops.PROGRAMS[name], name == "experts"

    def given(classes):
        x, labels = inputs(classes, tracked=tracked)
        return x.double() if wide else x, labels

    with without_code_generation():
        program = copy.deepcopy(program).double() if wide else program
        check = cpp.compile(program, STRICT, exact=False, lowered=False)
        if tracked and name == "while_active":  # it changes a mask that the backward needs
            for function in (program, check.compiled):
                with pytest.raises(RuntimeError, match="modified by an inplace operation"):
                    function(*given(3))[0].sum().backward()
            return
        for classes in (3, 5, 1, 8, 2, 7):
            check(*given(classes))
        graphs = check.report.graphs
        for classes in (10, 4, 9, 6):
            check(*given(classes))
    assert check.report.graphs <= graphs + 1, check.report
    assert check.report.sites and not [
        d for d in check.report.decisions if d.pass_name == "capture" and not d.applied
    ]


@pytest.mark.parametrize(
    "name",
    quick(["early_exits"], sorted(set(loops.PROGRAMS) - {"handlers", "closures"})),
)
def test_the_kernels_run(cpp, name, request):
    # In float32, a sum of this many values depends on their order by more than the tolerance.
    program = copy.deepcopy(loops.PROGRAMS[name])
    program = program.double() if name == "experts" else program
    check = cpp.compile(program, exact=False, lowered=False)
    for classes in (3, 8):
        x, labels = inputs(classes, LARGE)
        x = x if name == "zero_dimensional_index" else x.double()
        check(x, labels)
    check.compiled(x, labels)  # Dynamo compiles apart for views, which the check passes
    assert any(site.action != "fallback" for site in check.report.sites)
    mended_in = {"numbers_and_order": (2, 14), "side_effects": (2, 16)}
    if name in mended_in and mended_in[name] > VERSION:
        reason = "a part takes a new float or string in each round, and passes Dynamo's limit"
        request.applymarker(pytest.mark.xfail(reason=reason, strict=True))
    if all(site.action != "fallback" for site in check.report.sites):
        assert not EAGER_OPS & ops_run(lambda: check.compiled(x, labels))


def test_like_experts_compile_once():
    def route(x, labels):
        total = 0
        for label in labels.unique().tolist():
            total = total + model.experts[label](x[labels == label]).sum()
        return total

    model, report = loops.Experts(), Report()
    with without_code_generation():
        fast = torch.compile(route, backend=Backend(report), options=STRICT)
        torch.testing.assert_close(fast(*(given := inputs(10))), route(*given))
    assert report.graphs <= 3  # unique, and the body with a number and with a tensor as its total


def test_a_loops_tensor_as_an_index_breaks_no_graph():
    with without_code_generation():
        report = nzpass.explain(loops.zero_dimensional_index, options=STRICT)(*inputs(5))
    assert len(report.blockers) == 1 and report.graphs == 2


def test_an_exception_has_the_users_line_and_leaves_earlier_effects():
    def largest(x, labels, log):
        for label in range(5):
            log.append(label)
            if (labels >= 0).all():
                log.append(x[labels == label].max())

    log = []
    with pytest.raises(RuntimeError, match=r"x\[labels == label\].max") as error:
        nzpass.compile(largest, options=STRICT)(*inputs(2), log)
    frames = traceback.extract_tb(error.tb)
    assert any(f.name == "largest" and "].max()" in f.line for f in frames)
    assert log[::2] == [0, 1, 2] and len(log) == 5


def test_an_error_in_shapes_is_eagers():
    def wrong(x, labels):
        for label in labels.unique():
            x = x @ x * label
        return x

    with pytest.raises(RuntimeError, match="cannot be multiplied") as error:
        nzpass.compile(wrong)(*inputs(2))
    assert error.type is RuntimeError


def test_a_small_loop_runs_as_written_until_its_inputs_grow():
    def places(x, labels):
        return [(labels - label).nonzero() for label in labels.unique().tolist()]

    report, (x, labels) = Report(), inputs(4)
    fast = torch.compile(places, backend=Backend(report))
    for _ in range(8):
        torch.testing.assert_close(fast(x, labels), places(x, labels))
    assert report.graphs == 0 and {site.action for site in report.sites} == {"fallback"}
    assert sum("Torch-Compiled Region" in op for op in ops_run(lambda: fast(x, labels))) <= 2
    assert "this runs in eager, with all that it calls" in str(report)
    for length in (70, 5 * LARGE):
        x, labels = inputs(4, length)
        torch.testing.assert_close(fast(x, labels), places(x, labels))
    assert not EAGER_OPS & ops_run(lambda: fast(x, labels))

    strict, given = nzpass.compile(places, options=STRICT), inputs(4)
    for _ in range(8):
        strict(*given)
    assert not EAGER_OPS & ops_run(lambda: strict(*given))


def spread(x, source, labels):
    x, seen = x.clone(), torch.zeros_like(labels)
    for label in labels.unique():
        seen[labels == label] += 1
        part = (source * source)[labels == label].sum() * seen.sum() / LARGE**2
        x.masked_scatter_(labels == label, source * part)
    return x


def test_second_derivatives_and_the_report_of_a_masked_write():
    report, (x, source) = Report(), torch.rand(2, LARGE).double()
    fast, labels = torch.compile(spread, backend=Backend(report)), torch.arange(LARGE) % 3

    def second_derivative(function):
        loss = function(x, source.requires_grad_(), labels).pow(3).sum()
        (first,) = torch.autograd.grad(loss, source, create_graph=True)
        return torch.autograd.grad(first.square().sum(), source)

    torch.testing.assert_close(second_derivative(fast), second_derivative(spread))
    actions = {site.op: site.action for site in report.sites}
    assert actions["index_put"] != "fallback" and actions["masked_scatter_"] == "fallback"


def test_a_break_in_a_loop_is_reported_by_its_own_cause():
    def fill(x, labels):
        out = x * 2
        for label in labels.unique():
            for step in range(2):
                out[labels == label] = x[labels == label] + step
        return out

    with without_code_generation():
        report = nzpass.explain(fill)(*inputs(2, LARGE, tracked=True))
    reasons = [blocker.reason for blocker in report.blockers]
    assert any("from an earlier round" in reason for reason in reasons), reasons
    assert not any("Skipping the frame" in reason for reason in reasons), reasons


def without_source():
    scope = {}
    exec(
        "def f(x, labels):\n  for c in labels.unique(): x = x + x[labels == c].sum()\n  return x",
        scope,
    )
    return scope["f"]


def with_stale_source():
    lines = ["for c in labels.unique(): x = x + x[labels == c].sum()", "return x"]
    function = function_of("<stale>", "x, labels", lines)
    function_of("<stale>", "x, labels", [line.replace("+", "-") for line in lines])
    return function


def with_locals():
    def f(x, labels):
        for c in labels.unique():
            x = x + x[labels == c].sum() + len(locals())
        return x

    return f


@pytest.mark.parametrize(
    ("make", "reason"),
    [
        (without_source, "not available"),
        (with_stale_source, "has changed"),
        (with_locals, "locals"),
    ],
)
def test_a_loop_that_cannot_be_outlined_runs_in_python_and_says_why(make, reason):
    function, given = make(), inputs(3)
    torch.testing.assert_close(nzpass.compile(function)(*given), function(*given))
    assert reason in str(nzpass.explain(make())(*given))
    with pytest.raises(nzpass.UnsupportedError, match=reason):
        nzpass.compile(make(), options=STRICT)(*given)


def test_a_generator_stays_lazy():
    def sums(x, labels, log):
        for label in labels.unique():
            log.append(int(label))
            yield x[labels == label].sum()

    def first_two(x, labels, log):
        found = []
        for total in sums(x, labels, log):
            found.append(total * 2)
            if len(found) == 2:
                break
        return found

    given, log = inputs(5), []
    torch.testing.assert_close(nzpass.compile(first_two)(*given, log), first_two(*given, []))
    assert log == [0, 1]
    # Torch 2.11 shows no backend a generator's frame, from Python 3.12.
    assert "generator" in str(nzpass.explain(first_two)(*given, [])) or torch.__version__ < "2.12"


@pytest.mark.parametrize("wrapped_first", [False, True])
def test_an_earlier_stock_compile_leaves_callees_to_nzpass(wrapped_first):
    function, given, report = loops.in_a_callee, inputs(3), Report()
    fast = (
        torch.compile(function, backend=Backend(report), options=STRICT) if wrapped_first else None
    )
    torch.compile(function, backend="eager")(*given)
    with without_code_generation():
        fast = fast or torch.compile(function, backend=Backend(report), options=STRICT)
        torch.testing.assert_close(fast(*given), function(*given))
    assert any("found[label]" in site.source() for site in report.sites)


def test_a_loop_with_nothing_on_the_data_is_left_as_stock_leaves_it():
    def logged(x):
        for _ in range(3):
            torch._dynamo.graph_break()
            x = x.sin()
        return x

    assert nzpass.explain(logged, options=STRICT)(torch.rand(9)).graphs == 0


@pytest.mark.parametrize("name", quick(["voxelise"], programs.CASES))
def test_a_third_batch_size_compiles_nothing(name):
    if name in ("detection_filter", "anchor_loss"):
        pytest.importorskip("torchvision")
    function, (arguments, *_) = programs.CASES[name]()
    fast, length = torch.compile(function, backend=Backend(report := Report())), len(arguments[0])
    graphs = []
    with without_code_generation():
        for more in range(3):
            fast(*(torch.cat([a, a[:more]]) if len(a) == length else a for a in arguments))
            graphs.append(report.graphs)
    assert 0 < graphs[1] == graphs[2]
