"""Says why Dynamo broke a graph, in a model author's terms."""

import re
from pathlib import Path

from nzpass._torch import reliances
from nzpass._torch.frames import Break
from nzpass._torch.nodes import innermost
from nzpass.report import Blocker, Location, hints

_ON_TENSOR = reliances.pattern(f"{reliances.JUMP}Tensor", reliances.BRANCH)
_ON_COUNT = reliances.pattern(f"{reliances.JUMP}SymNode", reliances.UNKNOWN_CONDITION)
_NEEDS_AN_INTEGER = reliances.pattern(reliances.UNKNOWN_INTEGER, "tolist")
_KNOWN = {
    reliances.IN_COMPREHENSION: "Python runs this comprehension, since the graph breaks in it",
    r"cannot compile the code after it": (
        "torch cannot compile the code after this selection without its size"
    ),
    f"{reliances.UNKNOWN_CONDITION} (.*?){re.escape(reliances.UNHINTED)}": (
        "this line has to know whether {} holds, of a size that depends on the data"
    ),
}
_LIBRARIES = {"site-packages", "dist-packages"}
_LOOP = "Python runs this loop, whose number of rounds depends on the data"


def is_branch(found: Break) -> bool:
    return bool(_ON_TENSOR.search(found.message) or _ON_COUNT.search(found.message))


def ends_the_trace(found: Break) -> bool:
    """Whether Dynamo has compiled the start of a frame, and left the rest to Python."""
    return found.message == reliances.ENDED_TRACE


def _by_statement(found: Break, where: Location) -> str | None:
    """Dynamo does not say which kind of statement it was at."""
    line, needs_a_count = where.source(), is_branch(found) or ends_the_trace(found)
    needs_a_count |= bool(_NEEDS_AN_INTEGER.search(found.message))
    if needs_a_count and (re.match(r"while\b", line) or re.search(r"\bfor\b.*\bin\b", line)):
        return _LOOP
    if needs_a_count and ".tolist()" in line:
        return "the length of this list depends on the data"
    if is_branch(found) and not _ON_COUNT.search(found.message):
        return "Python branches on the value of a tensor"
    if needs_a_count and re.search(r"\b(el)?if\b", line):
        return "Python branches on a size that depends on the data"
    return "Python needs a size that depends on the data" if ends_the_trace(found) else None


def blocker(found: Break) -> Blocker:
    where, message = innermost(found.stack), found.message
    if known := _by_statement(found, where):
        return Blocker(where.file, where.line, known, "")
    for pattern, reason in _KNOWN.items():
        if match := re.search(pattern, message, re.IGNORECASE):
            condition = [re.sub(r"\bu\d+\b", "count", text) for text in match.groups()]
            return Blocker(where.file, where.line, reason.format(*condition), "")
    # In a loop, Dynamo adds that it gives up on the frame, which nzpass goes on to split.
    message = message.partition(reliances.SECOND_BREAK)[0]
    explanation = re.search(f"{reliances.EXPLANATION}(.*)", message)
    reason = explanation[1] if explanation else message.strip().partition("\n")[0]
    editable = _LIBRARIES.isdisjoint(Path(where.file).parts)
    hint = next((hint for hint in hints.ALL if hint in message and editable), "")
    return Blocker(where.file, where.line, reason, hint)
