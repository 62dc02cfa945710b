"""What the option `regions` leaves to eager: all but the code around the sites that take long."""

import ast
import functools
import types

import torch

from nzpass._torch import dynamo
from nzpass.capture.loops import analysis, outlining
from nzpass.capture.loops.containers import called
from nzpass.capture.syntax.source import functions_of

REASON = 'the option "regions" leaves it to eager'


@functools.lru_cache(maxsize=1024)
def has_site(code: types.CodeType) -> bool:
    """Whether a function's own text looks as if it had a site, or is not known."""
    lines = {line for *_, line in code.co_lines() if line}
    last = max(lines, default=0)
    around = [each for each, _ in functions_of(code.co_filename) if outlining.spans(each, last)]
    nodes = (n for n in ast.walk(around[0]) if getattr(n, "lineno", 0) in lines) if around else ()
    return not around or any(
        called(node) in analysis.SITES
        or (isinstance(node, ast.Subscript) and analysis.may_select(node))
        for node in nodes
    )


def require_inside(call: dynamo.Call, is_site: bool) -> None:
    """Breaks the graph at a layer, in a callee that has no site, and at a loop that has one."""
    own = (
        c for c in dynamo.current_codes() if not c.co_filename.startswith(torch.__path__[0] + "/")
    )
    layer = any(map(dynamo.is_parameter, call.node.all_input_nodes))
    if layer or not all(map(has_site, list(own)[:1])) or (is_site and dynamo.looping_codes()):
        dynamo.break_graph(REASON)
