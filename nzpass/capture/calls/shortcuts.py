"""Keeps Dynamo's shortcuts out of the functions that stock torch.compile leaves to Python.

Dynamo traces through `functools.lru_cache`, and replaces NumPy by torch. Stock gives up on a
function whose loop has a site, so there neither may change what the program does.
"""

import types
from collections.abc import Callable
from typing import Any

from torch import Tensor, fx

from nzpass._torch import dynamo
from nzpass.capture.calls.numbers import Tracing
from nzpass.graph.notes import tensors_of
from nzpass.report import hints

_BYPASSED = "compiled code would bypass this function's cache"


class Shortcuts:
    """If they are `forbidden`, the graph breaks at each."""

    def __init__(self, tracing: Tracing, forbidden: bool) -> None:
        self.tracing, self.forbidden = tracing, forbidden
        self._taken_in, self._looping = set[types.CodeType](), set[types.CodeType]()
        self._draws, self._drawn = 0, set[fx.Node]()

    def note(self, call: dynamo.Call) -> None:
        self._draws += call.effects.random
        if dynamo.is_numpys(call.node.target):
            self._taken_in.add(dynamo.current_codes()[0])
        self._looping.update(dynamo.looping_codes() if call.is_site else ())

    def require_pythons_dtype(self, call: dynamo.Call, result: Any) -> None:
        """A tensor that stands for a number of Python's `random` may widen the result."""
        sources = call.node.all_input_nodes
        others = [node for node in sources if not (node in self._drawn or dynamo.is_drawn(node))]
        if len(others) == len(sources) or not isinstance(result, Tensor):
            return
        if not others and getattr(call.node.target, "__module__", "") == "_operator":
            self._drawn.add(call.node)
        widened = result.dtype.itemsize == 8 and all(
            tensor.dtype != result.dtype for tensor in tensors_of(*others)
        )
        if others and widened and self.tracing.may_break:
            reason = "compiled code would widen the result to the random number's 64 bits"
            self.tracing.leave_to_python(reason, "Draw the number with torch.")

    def cached_call(self, trace: Callable[[], Any]) -> Any:
        if self.forbidden:
            self.tracing.leave_to_python(_BYPASSED, hints.CALL_OUTSIDE)
        before, result = (self._draws, dynamo.side_effects()), trace()
        if before != (self._draws, dynamo.side_effects()):
            self.tracing.leave_to_python(_BYPASSED, hints.CALL_OUTSIDE)
        if not result.is_python_constant():
            self._taken_in.add(dynamo.current_codes()[0])
        return result

    def are_new(self) -> bool:
        """Whether the trace has taken one that stock would not."""
        return not (self.forbidden or self._taken_in.isdisjoint(self._looping))
