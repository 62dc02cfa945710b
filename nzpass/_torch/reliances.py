"""The wording and the local names of torch that nzpass relies on, which no import would check.

`python -m nzpass audit` looks for each in the installed torch. This module imports none of it.
"""

import re
from typing import NamedTuple


class Reliance(NamedTuple):
    place: str  # a module, or module:function
    text: str  # to be found in its source; in a function, the name of a local variable
    versions: range | None  # of torch 2 that have the fault which it recognises, unless all do


TABLE: list[Reliance] = []


def _relied_on(place: str, text: str, versions: range | None = None) -> str:
    TABLE.append(Reliance(place, text, versions))
    return text


def pattern(*texts: str) -> re.Pattern[str]:
    """Finds any of these messages."""
    return re.compile("|".join(map(re.escape, texts)), re.IGNORECASE)


_CONVERT, _ERRORS = "torch._dynamo.symbolic_convert", "torch._dynamo.exc"
_SHAPES = "torch.fx.experimental.symbolic_shapes"

BREAK_IN_LOOP = _relied_on(_CONVERT, "graph break in a for/while loop")
JUMP = _relied_on(_CONVERT, "generic_jump ")  # the type of the condition follows
BRANCH = _relied_on(_CONVERT, "ata-dependent branching")
ENDED_TRACE = _relied_on(_CONVERT, "step_unsupported")
IN_COMPREHENSION = _relied_on(
    "torch._dynamo.comprehension_graph_break", "comprehension_graph_break", range(12, 100)
)
EXPLANATION = _relied_on(_ERRORS, "Explanation: ")
SECOND_BREAK = _relied_on(_ERRORS, "*** While handling this graph break")
UNKNOWN_CONDITION = _relied_on(_SHAPES, "Could not guard on data-dependent expression")
UNKNOWN_INTEGER = _relied_on(_SHAPES, "specialized integer")
UNHINTED = _relied_on(_SHAPES, " (unhinted")
UNHASHABLE_SIZE = _relied_on("torch", "unhashable type: non-nested SymInt")
# Torch's asserts, where it traced a slice or an index and only later learned the sign of its bound.
LATE_BOUND = _relied_on(_SHAPES, "should have been constant", range(11, 14))
LATE_OFFSET = _relied_on(
    "torch._inductor.lowering", "Unexpected storage_offset unbacked binding", range(12, 100)
)
CPP_PREFIX = _relied_on("torch._inductor.codegen.cpp", "cpp_prefix.h>")
COMPILED_GRAPH = _relied_on("torch._dynamo.output_graph", "__compiled_fn", range(11, 14))
_relied_on("torch._dynamo.bytecode_transformation", COMPILED_GRAPH, range(14, 100))
READ_SIZE = _relied_on("torch._dynamo.utils", "call_size")
RECOMPILE_LIMIT = _relied_on("torch._dynamo.convert_frame", "Dynamo recompile limit exceeded")
RUN_BACKWARD = _relied_on("torch.autograd.graph", "_engine_run_backward")
COMPILED_FUNCTION = _relied_on(
    "torch._functorch._aot_autograd.runtime_wrappers", "CompiledFunction"
)

BUILT_SOURCE = _relied_on("torch._inductor.codecache:CppCodeCache.load_async", "main_path")
NODES = (
    _relied_on("torch.fx.interpreter:Interpreter.run_node", "n"),
    _relied_on("torch.fx.interpreter:Interpreter.run", "node"),
)
