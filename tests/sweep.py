"""Each operator of PyTorch's OpInfo, as the consumer of a selection and the producer of a mask.

python -m tests.sweep consumer|producer [NAME ...] [--no-codegen | --guard-pages]
"""

import argparse
import contextlib
import functools
import operator
import os
import sys
import warnings
from collections.abc import Sequence
from typing import NamedTuple

import torch
from torch.testing._internal.common_methods_invocations import op_db
from torch.utils._pytree import tree_leaves, tree_map_only

from nzpass.backend import Backend
from nzpass.capture.limits import ROUNDS
from nzpass.report import Report
from nzpass.runtime import accounts
from tests.guard_pages import guard_pages
from tests.harness import ERRORS, numbered, without_code_generation

OPERATORS = {f"{op.name}.{op.variant_test_name}".rstrip("."): op for op in op_db}
# Their values are random or not set, or they are one of several right answers.
SHAPES_ONLY = (
    *("rand", "empty", "dropout", "bernoulli", "normal", "multinomial", "uniform", "cauchy"),
    *("exponential", "geometric", "rrelu", "fractional", "lowrank", "resize", "unpool"),
)
# For these, how a count has to compare with the rows of the sample.
COUNTS = {
    # With other rows, eager may end the process, go past an operand or return unset memory.
    **dict.fromkeys(
        (
            *("native_batch_norm", "_native_batch_norm_legit", "_batch_norm_with_update"),
            *("nn.functional.multi_margin_loss", "nn.functional.pdist", "lu_unpack"),
            *("_segment_reduce.offsets", "_segment_reduce.lengths"),
            *("_unsafe_masked_index", "_unsafe_masked_index_put_accumulate"),
            "torch.ops.aten._scaled_dot_product_flash_attention_for_cpu",
        ),
        operator.eq,
    ),
    # The row that is added equals the first, and eager promises these no order among ties.
    **dict.fromkeys(("kthvalue", "msort"), operator.le),
}
# Torch needs the count for these, and they return a view of an argument, so no copy will do.
NOT_WHOLE = ("histogramdd", "as_strided")
# The last only follows from another break, which is judged by itself.
STATED_BREAKS = ROUNDS, "gives a view, and", "moves, in place,", "Python runs this comprehension"
# Torch's own Python branches on the count here, which breaks the graph by default.
BRANCHING = ("nn.functional.linear_cross_entropy.chunked_none",)


class Form(NamedTuple):
    """How an operator is called. It takes the first of `dtypes` that it supports."""

    dtypes: Sequence[str] = ("float32", "int64", "complex64", "bool")
    no_grad: bool = False
    in_place: bool = False


USUAL = Form()


class NotApplicable(Exception):
    """The operator has no sample to select from, or stock torch.compile fails at it too."""


def samples(name, form):
    info = OPERATORS[name]
    dtypes = [getattr(torch, each) for each in form.dtypes]
    dtype = next((d for d in dtypes if info.supports_dtype(d, "cpu")), None)
    grad = info.supports_autograd and dtype in info.supported_backward_dtypes("cpu")
    grad = grad and not form.no_grad
    applies = dtype and (info.inplace_variant or not form.in_place)
    found = info.sample_inputs("cpu", dtype, requires_grad=grad) if applies else ()

    def first(sample):
        return next(iter(tree_leaves(sample.input)), None)

    found = [s for s in found if torch.is_tensor(first(s)) and first(s).layout == torch.strided]
    found = [s for s in found if first(s).dim() and len(first(s)) > 1 and first(s).numel()]
    if not found:
        raise NotApplicable
    return found


def function_of(name, form):
    """Some operators come wrapped in a function that sets the seed, which Dynamo cannot trace."""
    op = OPERATORS[name].inplace_variant if form.in_place else OPERATORS[name].op
    if "wrapper_set_seed" not in getattr(getattr(op, "__code__", None), "co_names", ()):
        return op
    scope = {**op.__globals__, "wrapper_set_seed": lambda f, *args, **kwargs: f(*args, **kwargs)}
    return type(op)(op.__code__, scope, closure=op.__closure__, argdefs=op.__defaults__)


def outcome(function, arguments):
    """The results and the gradients, or the error."""

    def copy(t):
        return t.detach().clone().requires_grad_(t.requires_grad)

    arguments = tree_map_only(torch.Tensor, copy, arguments)
    try:
        results = function(*arguments)
    except (*ERRORS, TypeError) as error:
        return error
    leaves, tracked = (
        [t for t in tree_leaves(each) if getattr(t, "requires_grad", False)]
        for each in (arguments, results)
    )
    try:
        weights = [numbered(t.shape, t.dtype) / 100 for t in tracked]
        gradients = leaves and torch.autograd.grad(tracked, leaves, weights, materialize_grads=True)
    except ERRORS as error:
        gradients = error
    plain = [str(r) if isinstance(r, torch.dtype) else r for r in tree_leaves(results)]
    return plain, list(filter(torch.is_tensor, tree_leaves(arguments))), gradients


def compare(name, got, wanted):
    if isinstance(wanted, Exception):
        assert type(got) is type(wanted), f"eager raises {wanted!r}, not {got!r}"
        return
    assert not isinstance(got, Exception), repr(got)
    parts = 2 if isinstance(wanted[2], Exception) else 3
    assert parts == 2 or not isinstance(got[2], Exception), f"in the backward: {got[2]!r}"
    got, wanted = got[:parts], wanted[:parts]
    if any(word in name for word in SHAPES_ONLY):
        got, wanted = tree_map_only(torch.Tensor, torch.zeros_like, (got, wanted))
    torch.testing.assert_close(got, wanted, rtol=2e-3, atol=2e-3, equal_nan=True)


def require_stock(name, function, arguments):
    """Raises NotApplicable unless, with constant sizes, it compiles whole and is right."""
    torch._dynamo.reset()
    static = torch.compile(function, backend=Backend(), fullgraph=True)
    try:
        compare(name, outcome(static, arguments), outcome(function, arguments))
    except AssertionError:
        raise NotApplicable from None


def check_consumer(name, fullgraph, form=USUAL):
    """Under fullgraph it selects from the first argument alone, and otherwise from all that fit."""
    found, op = samples(name, form), function_of(name, form)
    sample = found[-1] if fullgraph else found[len(found) // 3]
    given, rows = (sample.input, sample.args, sample.kwargs), len(tree_leaves(sample.input)[0])
    leaves = [t for t in tree_leaves(given) if torch.is_tensor(t)]
    chosen = [t for t in leaves[: 1 if fullgraph else None] if t.shape[:1] == (rows,)]

    def widened(t):
        wide = torch.cat([t[:1], t]).detach().requires_grad_(t.requires_grad)
        return {"rows": wide} if any(t is c for c in chosen) else t

    def selection(mask, first, args, kwargs):
        def selected(part):
            if isinstance(part, (list, tuple)) and any(isinstance(p, dict) for p in part):
                return [selected(p) for p in part]
            return part["rows"][mask] if isinstance(part, dict) else part

        keywords = {key: selected(part) for key, part in kwargs.items()}
        return selected(first), [selected(part) for part in args], keywords

    def consumer(first, args, kwargs):
        return op(first, *args, **kwargs)

    def program(*arguments):
        return consumer(*selection(*arguments))

    wide = tree_map_only(torch.Tensor, lambda t: widened(t) if t.dim() else t, given)
    counts = [n for n in (rows, 0, 1, 2, rows + 1) if name not in COUNTS or COUNTS[name](n, rows)]
    calls = [(torch.arange(rows + 1) > rows - count, *wide) for count in counts]
    wanted = [outcome(program, arguments) for arguments in calls]
    if isinstance(wanted[0], Exception):
        raise NotApplicable
    kinds = {
        tuple((getattr(t, "ndim", None), getattr(t, "dtype", None)) for t in each[0])
        for each in wanted
        if not isinstance(each, Exception)
    }
    # Whether the ranks and the number of results are the same for every count.
    whole = len(kinds) == 1 and name not in NOT_WHOLE
    try:
        report = _agree(name, program, calls, wanted, fullgraph and whole)
        blockers = report.blockers if whole and name not in BRANCHING else ()
        for reason in (blocker.reason for blocker in blockers):
            refused = " fails: " in reason and any(isinstance(w, Exception) for w in wanted)
            assert refused or any(words in reason for words in STATED_BREAKS), reason
    except AssertionError as error:
        require_stock(name, consumer, given)
        if (number := getattr(error, "call", 0)) and not isinstance(wanted[number], Exception):
            require_stock(name, consumer, selection(*calls[number]))
        raise


def check_producer(name, fullgraph, form=USUAL):
    found, op = samples(name, form), function_of(name, form)
    sample = found[-1] if fullgraph else found[len(found) // 3]
    given = sample.input, sample.args, sample.kwargs

    def produced(first, args, kwargs):
        result = op(first, *args, **kwargs)
        result = result[0] if isinstance(result, (tuple, list)) else result
        if not torch.is_tensor(result):
            raise NotApplicable
        return result.abs() if result.is_complex() else result

    def program(x, least, allowed, *given):
        result = produced(*given)
        mask = result & allowed if result.dtype == torch.bool else (result > least) & allowed
        return x[mask], result.detach()[mask]

    result = outcome(produced, given) if not any(word in name for word in SHAPES_ONLY) else None
    if not isinstance(result, tuple) or result[0][0].layout != torch.strided:
        raise NotApplicable
    # A threshold in the widest gap, so that no rounding decides what is selected.
    numbers = result[0][0].detach().double().nan_to_num(0, 0, 0).flatten()
    ends = torch.cat([numbers, numbers.new_full([2], -0.5)]).sort().values
    least = ends[(gap := ends.diff().argmax()) : gap + 2].mean().float()
    above, x = (numbers > least).view(result[0][0].shape), numbered(result[0][0].shape)
    one = above & (above.flatten().cumsum(0).view(above.shape) == 1)
    calls = [
        (x.requires_grad_(), least, each, *given) for each in (above | True, above & False, one)
    ]
    try:
        _agree(name, program, calls, [outcome(program, each) for each in calls], fullgraph)
    except AssertionError:
        require_stock(name, produced, given)
        raise


def _agree(name, program, calls, wanted, fullgraph):
    torch._dynamo.reset()
    report = Report()
    compiled = torch.compile(program, backend=Backend(report), fullgraph=fullgraph)
    for number, (arguments, each) in enumerate(zip(calls, wanted, strict=True)):
        try:
            compare(name, outcome(compiled, arguments), each)
            if hasattr(allocator := torch._C._dynamo.guards._empty_strided_cpu, "at_end"):
                allocator.at_end = not allocator.at_end
                compare(name, outcome(compiled, arguments), each)
        except AssertionError as error:
            error.call, error.args = number, (f"call {number}: {error}",)
            raise
    return report


VERDICTS = ("agree", "differ", "do not apply", "end the process")


def verdict(check, name, mode):
    try:
        check(name, mode == "fullgraph")
    except NotApplicable:
        return "do not apply"
    except Exception as error:
        print(f"{name} {mode}: {' '.join(str(error).split())[:400]}", flush=True)
        return "differ"
    return "agree"


def verdict_at_guard_pages(check, name, mode):
    """In a process of its own, which a bad access ends."""
    if not (child := os.fork()):
        torch.set_num_threads(1)  # or autograd's threads race to make the pool again
        with guard_pages():
            os._exit(VERDICTS.index(verdict(check, name, mode)))
    if (code := os.waitstatus_to_exitcode(os.waitpid(child, 0)[1])) < 0:
        print(f"{name} {mode}: signal {-code}", flush=True)
    return VERDICTS[max(code, -1)]


def main():
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("role", choices=["consumer", "producer"])
    parser.add_argument("names", nargs="*", default=list(OPERATORS))
    parser.add_argument("--no-codegen", action="store_true", help="run the graphs as they are")
    parser.add_argument("--guard-pages", action="store_true", help="put them beside each buffer")
    parser.add_argument("--mode", choices=["default", "fullgraph"], help="only this one")
    parser.add_argument("--dtypes", nargs="+", help="the first that an operator supports is used")
    parser.add_argument("--no-grad", action="store_true", help="a backward may hide a lost check")
    parser.add_argument("--in-place", action="store_true", help="call each one's in-place variant")
    parser.set_defaults(**USUAL._asdict())
    given = parser.parse_args()
    role = check_consumer if given.role == "consumer" else check_producer
    check = functools.partial(role, form=Form(given.dtypes, given.no_grad, given.in_place))
    modes = [given.mode] if given.mode else ["default", "fullgraph"]
    tally, judge = dict.fromkeys(VERDICTS, 0), verdict
    warnings.simplefilter("ignore")
    torch.set_num_threads(1)
    accounts.may_time = lambda: False  # or a graph that is slower than eager would go untested
    if given.guard_pages:
        # Each child then starts with the compiler loaded, and needs none of its threads.
        torch._inductor.config.compile_threads, judge = 1, verdict_at_guard_pages
        torch.compile(lambda x: x[x > 0].sin().cumsum(0), backend=Backend())(torch.ones(9))
    with without_code_generation() if given.no_codegen else contextlib.nullcontext():
        for name, mode in ((name, mode) for name in given.names for mode in modes):
            tally[judge(check, name, mode)] += 1
    print(tally)
    sys.exit(bool(tally["differ"] + tally["end the process"]))


if __name__ == "__main__":
    main()
