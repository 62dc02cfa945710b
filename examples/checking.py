"""What each example does with its function."""

import torch

from examples.timing import race


def check_and_time(function, *inputs, fast=None, tolerance=1e-4):
    """Checks the compiled function against eager, and prints its speed-up."""
    if fast is None:
        fast = torch.compile(function, backend="nzpass")
    torch.testing.assert_close(fast(*inputs), function(*inputs), rtol=tolerance, atol=tolerance)
    seconds = race({"nzpass": lambda: fast(*inputs), "eager": lambda: function(*inputs)}, rounds=9)
    ours, eager = seconds["nzpass"] * 1e3, seconds["eager"] * 1e3
    print(f"Equal to eager, and {eager / ours:.2f}x as fast: {ours:.2f} ms against {eager:.2f} ms.")
    return fast
