"""Says why Dynamo broke a graph, and how to rewrite the line, in a model author's terms."""

import re

from nzpass.report import Blocker, Location

_KNOWN = {
    r"generic_jump Tensor|data-dependent branching": (
        "Python branches on the value of a tensor",
        "Compute both sides and choose with torch.where, or use torch.cond.",
    ),
    r"generic_jump SymNode": (
        "Python branches on a size that depends on the data",
        "Write it so that any count works, as in topk(min(k, len(kept))), or use torch.cond.",
    ),
    r"cannot compile the code after it": (
        "torch cannot compile the code after this selection without its size",
        "Pad the selection to a fixed size, with nonzero_static.",
    ),
    r"step_unsupported|extract specialized integer": (
        "Python needs a size that depends on the data, as a loop over a selection does, so it "
        "runs the rest of this function",
        "Loop over a fixed range and let some rounds select nothing, or move the loop's body into "
        "a function, which is then compiled.",
    ),
    r"graph break in a for/while loop": (
        "the graph breaks inside a loop, so Python runs this whole function",
        "Move the loop's body into a function, which is then compiled.",
    ),
    r"Could not guard on data-dependent expression (.*?) \(unhinted": (
        "this line has to know whether {} holds, of a size that depends on the data",
        "If it always does or never does, say so with torch._check before this line.",
    ),
}


def blocker(where: Location, message: str) -> Blocker:
    for pattern, (reason, hint) in _KNOWN.items():
        if found := re.search(pattern, message, re.IGNORECASE):
            condition = [re.sub(r"\bu\d+\b", "count", text) for text in found.groups()]
            return Blocker(where.file, where.line, reason.format(*condition), hint)
    explanation, advice = (
        re.search(r"Explanation: (.*)", message),
        re.search(r"Hint: (.*)", message),
    )
    return Blocker(
        where.file,
        where.line,
        explanation[1] if explanation else message.strip().partition("\n")[0],
        advice[1] if advice else "Move this line out of the compiled function.",
    )
