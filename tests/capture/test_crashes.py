"""A fault in nzpass itself costs the user only speed, and is reported once, with their line."""

import warnings

import pytest
import torch

import nzpass
from nzpass import crashes
from tests.harness import numbered, without_code_generation

WARN = crashes.warn  # the fixtures replace it, so that a crash fails a test


def program(x):
    return x[x > 50] * 2


@pytest.mark.parametrize(
    ("broken", "error"),
    [
        ("nzpass.passes.spelling.Spelling", KeyError),
        ("nzpass.passes.spelling.Spelling", RuntimeError),
        ("nzpass.capture.calls.counts.EqualCounts.equate", KeyError),
    ],
)
def test_one_warning_names_the_users_line(broken, error, monkeypatch):
    def fail(*args, **kwargs):
        raise error("a slip")

    monkeypatch.setattr(broken, fail)
    monkeypatch.setattr(crashes, "warn", WARN)
    monkeypatch.setattr(crashes, "_warned", set())
    with without_code_generation(), warnings.catch_warnings(record=True) as caught:
        warnings.simplefilter("always")
        fast = torch.compile(program, backend="nzpass")
        for x in (numbered([30]), numbered([31]), numbered([4, 5])):
            assert torch.equal(fast(x), program(x))
    (found,) = (each for each in caught if each.category is nzpass.InternalErrorWarning)
    assert (found.filename, found.lineno) == (__file__, program.__code__.co_firstlineno + 1)
    assert all(text in str(found.message) for text in (error.__name__, "a slip", "x[x > 50]"))


def test_in_the_tests_a_crash_in_capture_is_a_failure(monkeypatch):
    monkeypatch.setattr("nzpass.capture.calls.counts.EqualCounts.equate", lambda *_: {}["a slip"])
    with without_code_generation(), pytest.raises(pytest.fail.Exception, match="a slip"):
        nzpass.compile(program)(numbered([30]))
