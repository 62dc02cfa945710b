"""Gives a failed assert on a count the user's line, and the type of error that eager raises.

Inductor's message is only the condition, such as "u0 >= 4".
"""

from __future__ import annotations

import functools
import re
from collections.abc import Callable
from typing import Any

from torch import fx

from nzpass._torch import dynamo
from nzpass._torch.graphs import location
from nzpass.ops.checks import OUT_OF_RANGE

_KEY = "nzpass_needs"
_INDEXING = ("getitem", "setitem", "select", "amax", "amin", "argmax", "argmin", "aminmax")
_SPELLED = {"read_at_counts": "getitem", "write_at_counts": "setitem"}
_SYMBOL = re.compile(r"\bu\d+\b")


def recording(call: dynamo.Call, run: Callable[[], Any]) -> Any:
    """Runs a call, and notes on its node what it asserts of data-dependent sizes."""
    before = dynamo.conditions()
    result = run()
    if new := dynamo.conditions() - before:
        call.node.meta[_KEY] = sorted(map(str, new))
    return result


def explaining(module: fx.GraphModule) -> Callable[[Any], Any]:
    """What wraps the compiled form of `module`."""
    needs = []
    for node in module.graph.nodes:
        name = getattr(node.target, "__name__", node.target)
        name = _SPELLED.get(name, name)
        along = name in ("max", "min") and len(node.args) + len(node.kwargs) > 1
        whole = name in ("amax", "amin", "aminmax") and len(node.args) + len(node.kwargs) == 1
        kind = IndexError if (name in _INDEXING and not whole) or along else RuntimeError
        needs += [(text, name, kind, location(node)) for text in node.meta.get(_KEY, ())]

    def wrap(compiled: Any) -> Any:
        @functools.wraps(compiled)
        def call(*args: Any) -> Any:
            try:
                return compiled(*args)
            except RuntimeError as error:
                failed = str(error)
                if failed.startswith(f"{OUT_OF_RANGE} 0") and {n[2] for n in needs} == {IndexError}:
                    raise IndexError(failed) from None  # from a count that was removed
                symbols = set(_SYMBOL.findall(failed)) if "\n" not in failed else set()
                found = [n for n in needs if symbols.intersection(_SYMBOL.findall(n[0]))]
                if not found:
                    raise
                _, name, kind, where = min(found, key=lambda need: need[0] != failed)
                condition = _SYMBOL.sub("count", failed) if len(symbols) == 1 else failed
                cause = f"{name} needs {condition} of a size that depends on the data."
                raise kind(f"{cause}\n\n{where.quote()}") from None

        return call if needs else compiled

    return wrap
