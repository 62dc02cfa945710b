"""What runs in eager since compiling it does not pay. The clocks here are scripted."""

import itertools
import types

import pytest
import torch
from torch.utils.checkpoint import checkpoint

import nzpass
from nzpass.backend import Backend
from nzpass.capture import profitability
from nzpass.runtime import accounts
from tests.harness import EAGER_OPS, ops_run, without_code_generation
from tests.programs import function_of

pytestmark = pytest.mark.usefixtures("round_by_round")


@pytest.fixture
def race(monkeypatch):
    """Sets how many milliseconds the compiled form takes in a trial. Eager takes 1."""

    def script(compiled):
        clock = itertools.cycle([0, compiled * 10**6, 0, 10**6])
        monkeypatch.setattr(
            profitability, "time", types.SimpleNamespace(thread_time_ns=lambda: next(clock))
        )

    monkeypatch.setattr(
        accounts, "may_time", lambda: not torch.are_deterministic_algorithms_enabled()
    )
    return script


def counting(x, total, weight):
    total += x[x > 0.5].sum()
    return (x[x > 0.5] * weight).sin().sum()


@pytest.mark.parametrize("milliseconds", [0.5, 2])
def test_the_faster_form_runs_and_a_trial_leaves_no_trace(cpp, race, milliseconds):
    race(milliseconds)
    check = cpp.compile(counting, exact=False, lowered=False)
    weight, hooks = torch.rand(()).requires_grad_(), []
    weight.register_hook(hooks.append)
    x, total = torch.rand(900), torch.zeros(())
    check.compiled(x, total, weight)
    torch.testing.assert_close(total, x[x > 0.5].sum())
    assert not hooks and weight.grad is None
    check(x, total, weight)
    in_eager = bool(EAGER_OPS & ops_run(lambda: check.compiled(x, total, weight)))
    assert in_eager == (milliseconds > 1) == ("took 2.0 times as long" in str(check.report))
    assert {site.action == "fallback" for site in check.report.sites} == {in_eager}
    race(0.5)
    check((torch.arange(90_000) < 9).float(), total, weight)
    assert check.report.compiles[-1].compiled


def test_nothing_is_timed_where_a_choice_would_show(race):
    race(2)
    x = torch.rand(900)
    with without_code_generation():
        assert nzpass.explain(lambda x: x[x > torch.rand_like(x)])(x).graphs == 1
        assert nzpass.explain(lambda x: x[x > 0.5], options={"strict": True})(x).graphs == 1
        torch.use_deterministic_algorithms(True)
        try:
            assert nzpass.explain(lambda x: x[x > 0.5])(x).graphs == 1
        finally:
            torch.use_deterministic_algorithms(False)
        assert nzpass.explain(lambda x: x[x > 0.5])(x).graphs == 0


def test_a_small_helper_is_not_compiled_and_a_whole_function_is():
    def checked(x):
        if (x < 0).any():
            raise ValueError
        return x + 1

    with without_code_generation():
        assert nzpass.explain(lambda x: checked(x))(torch.rand(9)).graphs == 0
        assert nzpass.explain(lambda x: x + 1)(torch.rand(9)).graphs == 1


@pytest.mark.parametrize("nanoseconds", [60_000, 150_000])
def test_a_doubtful_loop_takes_turns_and_keeps_the_faster_form(monkeypatch, nanoseconds):
    """A round takes that long if its part is compiled, and else 100,000."""

    def rounds(x, labels):
        found = []
        for label in labels.unique():
            found.append(x[labels == label].sum())
        return found

    now = [0, accounts.totals[0]]

    def clock():
        calls, now[1] = accounts.totals[0] - now[1], accounts.totals[0]
        now[0] += calls * nanoseconds or 100_000
        return now[0]

    monkeypatch.setattr(
        accounts, "time", types.SimpleNamespace(perf_counter_ns=torch._dynamo.disable(clock))
    )
    monkeypatch.setattr(accounts, "may_time", lambda: True)
    monkeypatch.setattr(profitability.Judge, "slowdown", lambda *_, **__: None)
    fast, given = nzpass.compile(rounds), (torch.rand(4000).round(), torch.arange(4000) % 40)
    for _ in range(6):
        torch.testing.assert_close(fast(*given), rounds(*given))
    assert bool(EAGER_OPS & ops_run(lambda: fast(*given))) == (nanoseconds > 100_000)


def test_a_loop_with_no_source_stops_calling_its_small_helpers_through_dynamo():
    scope = {"helper": function_of("<helper>", "x, c", ["return x + c"])}
    exec("def f(x):\n  for c in x.unique(): x = helper(x, c)\n  return x", scope)
    fast, x = torch.compile(scope["f"], backend=Backend()), torch.arange(40.0)
    for _ in range(2):
        torch.testing.assert_close(fast(x), scope["f"](x))
    assert sum("Torch-Compiled Region" in op for op in ops_run(lambda: fast(x))) <= 1


def test_a_checkpoint_sees_no_trial_and_one_form(race):
    weight = torch.rand(()).requires_grad_()

    def once(x):
        return (x[x > 0.5] * weight).sin().sum()

    def looping(x):
        total = 0
        for k in range(12):
            total = total + (x * weight)[k:].nonzero().sum() * weight
        return total

    race(0.999)
    with without_code_generation():
        for function in (once, looping):
            fast, x = nzpass.compile(function), torch.rand(300)
            for _ in range(20):
                loss = checkpoint(fast, x, use_reentrant=False)
                fast(x)
                wanted = torch.autograd.grad(function(x), weight)
                torch.testing.assert_close(torch.autograd.grad(loss, weight), wanted)


def test_a_trial_does_not_repeat_a_write_that_no_schema_declares(cpp, race):
    def update(x, mean, variance):
        return x[x > 0].sum() + torch.batch_norm_update_stats(x, mean, variance, 0.1)[0]

    race(0.5)
    cpp.compile(update, exact=False, lowered=False)(torch.ones(4, 2), torch.zeros(2), torch.ones(2))


def test_a_loop_that_draws_numbers_keeps_its_form(race):
    def noisy(x):
        for _ in x.unique():
            x = (x + torch.rand_like(x)).sin().cos().tanh() * 2 + x * 3 - 1
        return x

    fast, results = nzpass.compile(noisy), []
    for _ in range(6):
        torch.manual_seed(0)
        results.append(fast(torch.arange(40.0)))
    assert all(torch.equal(each, results[0]) for each in results)
