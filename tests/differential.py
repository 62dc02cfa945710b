"""Compares the generated programs of the whole family with eager.

python -m tests.differential FIRST LAST [--control-flow] [--no-codegen] [--emulated]
"""

import argparse
import contextlib
import gc
import warnings
from unittest import mock

import torch
from torch.utils._pytree import tree_leaves

from nzpass.backend import Backend
from nzpass.capture.profitability import Judge
from nzpass.report import Report
from nzpass.runtime import accounts
from tests.harness import ERRORS, numbered, relaid, without_code_generation
from tests.programs import control_flow, whole_family

# How many elements the mask selects, and what the caller does besides calling the program.
CALLS = [
    (24, ""),
    (0, ""),
    (1, ""),
    (48, "twice"),
    (9, "edit"),
    (30, "edit results"),
    (20, "alias"),
    (15, "one result"),
]
EAGERS_OWN = "modified by an inplace operation", "found no exception handler"


def inputs(seed, count, habit, device="cpu"):
    draw = torch.Generator().manual_seed(seed * 100 + count)
    x, y, buffer = (
        torch.randint(-5, 6, (6, 8), generator=draw).to(device, torch.float32) for _ in range(3)
    )
    mask = torch.randperm(48, generator=draw) < count if count != 1 else torch.arange(48) == 8
    y = relaid(y, "transposed") if seed % 4 < 2 else y
    if habit == "alias" and seed % 4 >= 2:
        buffer = y.view(6, 8)
    ids = torch.randint(5, (6, 8), generator=draw)
    return x.requires_grad_(seed % 2 == 1), y, ids.to(device), mask.view(6, 8).to(device), buffer


def run(function, arguments, habit, backward=True):
    """The results, the arguments after the call, and the gradient of x."""
    results = function(*arguments)
    seen = [
        t.detach().clone() if torch.is_tensor(t) else t for t in tree_leaves([results, arguments])
    ]
    tracked = [t for t in tree_leaves(results) if getattr(t, "requires_grad", False)]
    if not (tracked and backward):
        return seen, None
    tracked = tracked[-1:] if habit == "one result" else tracked
    loss = sum((t * numbered(t.shape).to(t.device)).sum() for t in tracked)
    with torch.no_grad():
        edited = {"edit": [*arguments[:3], arguments[4]], "edit results": tracked}.get(habit, ())
        for tensor in edited:
            tensor.zero_()
    if habit == "twice":
        loss.backward(retain_graph=True)
    loss.backward()
    return seen, arguments[0].grad


def check(seed, family=whole_family, device="cpu"):
    torch._dynamo.reset()
    program, report = family(seed), Report()
    compiled = torch.compile(program, backend=Backend(report))
    refused = set()
    for count, habit in CALLS:
        try:
            # These inputs are so small that no part of a loop would be compiled.
            with (
                mock.patch.object(Judge, "is_too_small", lambda *_: False)
                if seed % 8
                else contextlib.nullcontext()
            ):
                refused.add(_check_call(program, compiled, seed, count, habit, device))
        except Exception as error:
            if habit == "twice" and not report.sites and "donated buffers" in str(error):
                continue  # stock's backward overwrites what it has saved
            raise AssertionError(
                f"seed {seed}, {count} {habit}\n{program.source}{error!r}"
            ) from error
    crashes = [e.reason for e in (*report.blockers, *report.decisions) if "compile" in e.reason]
    if True in refused:  # the error that eager raises may also end a trace
        crashes = [each for each in crashes if not any(error in each for error in EAGERS_OWN)]
    # A program that eager refuses for every count need not compile whole.
    assert not crashes or refused == {True}, f"seed {seed}\n{program.source}{crashes}"


def _check_call(program, compiled, seed, count, habit, device):
    """Says whether eager refuses the call, or its backward."""

    def attempt(function, backward):
        try:
            return run(function, inputs(seed, count, habit, device), habit, backward)
        except ERRORS as error:
            if function is compiled and type(error) is not type(wanted):
                raise
            return error

    # Where eager's own backward finds that what it saved has changed, only the forward counts.
    backward = not isinstance(wanted := attempt(program, True), Exception)
    wanted = wanted if backward else attempt(program, False)
    got = attempt(compiled, backward)
    if isinstance(wanted, Exception):
        assert isinstance(got, Exception), f"eager raises {wanted!r}"
    else:
        torch.testing.assert_close(got, wanted, equal_nan=True, rtol=1e-4, atol=1e-4)
    return not backward


def main():
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("first", type=int)
    parser.add_argument("last", type=int, help="the seed after the last")
    parser.add_argument(
        "--no-codegen", action="store_true", help="run the rewritten graphs as they are"
    )
    parser.add_argument("--emulated", action="store_true", help="compile for the emulated GPU")
    parser.add_argument("--control-flow", action="store_true", help="with loops and branches")
    given, failed = parser.parse_args(), 0
    warnings.simplefilter("ignore")
    torch.set_num_threads(1)
    gc.set_threshold(100_000)
    with contextlib.ExitStack() as scope:
        scope.enter_context(mock.patch.object(accounts, "may_time", lambda: False))
        if given.no_codegen:
            scope.enter_context(without_code_generation())
        if given.emulated:
            from tests.emulation.gpu import emulated_gpu

            scope.enter_context(emulated_gpu())
        for seed in range(given.first, given.last):
            try:
                check(seed, control_flow if given.control_flow else whole_family)
            except AssertionError as error:
                failed += 1
                print(str(error)[:1500], end="\n\n", flush=True)
    print(f"{failed} of {given.last - given.first} programs differ")
    raise SystemExit(bool(failed))


if __name__ == "__main__":
    main()
