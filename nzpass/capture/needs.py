"""Gives a failed assert on a count the user's line, and the error that eager raises.

Inductor's is a RuntimeError that says only "u0 >= 4". So Dynamo's graph then runs once more, in
eager and on copies of what it writes to, until an operation raises by itself.
"""

import functools
import operator
from collections.abc import Callable
from typing import Any

import torch
from torch import Tensor, fx

from nzpass._torch import dynamo
from nzpass._torch.fakes import tree_leaves
from nzpass._torch.nodes import assert_scalar, location
from nzpass._torch.symbols import symbols_of
from nzpass.capture.reruns import is_rerunnable, written_inputs
from nzpass.graph.indices import is_mask


def asserted(condition: Any) -> None:
    """Stands in the graph for Python's assert, of which Dynamo keeps only the condition."""
    if not isinstance(condition, (torch.SymBool, torch.SymInt)) and not condition:
        raise AssertionError("An assert on a size that depends on the data has failed.")


def checked(condition: Any) -> None:
    """Stands in the graph for the program's `torch._check`, which Dynamo takes out."""
    if not isinstance(condition, torch.SymBool) and not condition:
        raise RuntimeError("A torch._check on a size that depends on the data has failed.")


class _Rerun(fx.Interpreter):
    """Torch's asserts come early, and so give way to the operations that they stand for."""

    current: fx.Node
    failed_assert: fx.Node | None = None

    def run_node(self, node: fx.Node) -> Any:
        self.current = node
        if node.target is not assert_scalar:
            return super().run_node(node)
        if not fx.map_arg(node.args[0], self.env.__getitem__):
            self.failed_assert = self.failed_assert or node
        return None


def _has_count(node: fx.Node) -> bool:
    """Whether it is anything but a gather from a tensor of fixed size, by integers."""
    if node.target is not operator.getitem:
        return True
    source, key = fx.map_arg(node.args, lambda each: each.meta.get("example_value"))
    parts = tree_leaves(key)
    return not any(map(torch.is_tensor, parts)) or any(
        is_mask(part) or symbols_of(part) or symbols_of(source) for part in parts
    )


def _eager_error(
    module: fx.GraphModule, args: list[Any], error: Exception, in_loop: bool
) -> Exception:
    rerun = _Rerun(module)
    rerun.extra_traceback = False
    try:
        with dynamo.leaving_no_trace():
            rerun.run(*args)
    except (RuntimeError, LookupError, ValueError, ArithmeticError, AssertionError) as own:
        quote = location(rerun.current).quote()
        if not (in_loop or _has_count(rerun.current)):
            return error  # stock torch.compile raises the same
        if type(own) is not RuntimeError or quote not in str(error):
            found = [str(error)] * ("\n" in str(error))  # our own checks say what they counted
            return type(own)("\n\n".join([str(own), quote, *found]))
    else:
        if rerun.failed_assert and "\n" not in str(error):
            cause = f"This program needs {error} to hold, of a size that depends on the data."
            return RuntimeError(f"{cause}\n\n{location(rerun.failed_assert).quote()}")
    return error


def explaining(module: fx.GraphModule, in_loop: bool) -> Callable[[Any], Any]:
    """What wraps the compiled form of `module`."""
    if not is_rerunnable(module, in_loop):
        return lambda compiled: compiled
    written = written_inputs(module)

    def wrap(compiled: Any) -> Any:
        @functools.wraps(compiled)
        def call(*args: Any) -> Any:
            try:
                return compiled(*args)
            except RuntimeError as error:
                if type(error) is not RuntimeError:  # as when a device fails, or runs out of memory
                    raise
                copies = [
                    a.clone() if place in written and isinstance(a, Tensor) else a
                    for place, a in enumerate(args)
                ]
                raise _eager_error(module, copies, error, in_loop) from None

        return call

    return wrap
