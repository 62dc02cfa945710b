"""x.repeat_interleave(counts)  ->  repeat(check(tally(counts), ...), counts, x, total)"""

from collections.abc import Mapping, Sequence
from typing import Any

import torch
from torch import Tensor

from nzpass import ops
from nzpass._torch.dynamo import Call
from nzpass._torch.symbols import bound_symbols, suggest_size
from nzpass.distributed.description import replicated
from nzpass.graph.sizes import same_size, value
from nzpass.ops.checks import NUMBER
from nzpass.ops.counting import SMALLEST, TOTAL
from nzpass.sites.declaration import Arguments, Op, Spelled, Spelling, Tracing

aten = torch.ops.aten

_COUNTS = (torch.int32, torch.int64)


class RepeatInterleave(Op):
    """`repeat_interleave` with a tensor of repeats, with or without `output_size`."""

    spellings, checks_data = ("repeat_interleave",), True
    kept_whole = (aten.repeat_interleave.Tensor,)
    overloads = (*kept_whole, aten.repeat_interleave.self_Tensor)
    on_shards = {"repeat_interleave": replicated("repeat_interleave", "input", "repeats")}

    def applies(self, spelling: str, args: Sequence[Any], kwargs: Mapping[str, Any]) -> bool:
        repeats = kwargs.get("repeats", args[1] if len(args) > 1 else next(iter(args), None))
        return isinstance(repeats, Tensor)

    def trace(self, tracing: Tracing, call: Call) -> Any:
        if call.kwargs.get("repeats", call.tensors[-1]).dtype not in _COUNTS:
            with tracing.site():
                tracing.leave_to_eager("its repeats are not int32 or int64")
        return super().trace(tracing, call)

    def obstacle(self, given: Arguments) -> str | None:
        if given["repeats"].dtype not in _COUNTS or given["repeats"].dim() > 1:
            return "eager needs its repeats to be a vector of int32 or int64"
        return super().obstacle(given)

    def spell(self, build: Spelling) -> Spelled:
        given = build.arguments()
        counts, source, dim = given["repeats"], given.get("self"), given.get("dim")
        if source is not None:
            source, dim = (
                (build.flat(source), 0) if dim is None else (source, dim % value(source).dim())
            )
            counts = build.broadcast(counts, [value(source).shape[dim]])
        dim, promised = dim or 0, given["output_size"]
        first = build.call(ops.TALLY, counts)
        cause = f"repeats can not be negative, and one is {NUMBER}."
        summary = build.check(first, SMALLEST, 0, 0, cause, in_kernel=promised is not None)
        if promised is not None and not same_size(value(counts).numel(), 0):
            cause = (
                "allocated size does not match required size: the repeats add up to "
                f"{NUMBER}, which is not the output_size."
            )
            summary = build.check(summary, TOTAL, promised, promised, cause, in_kernel=True)
        total = build.count(summary, value(build.origin).shape[dim], TOTAL)
        if bound_symbols(build.origin):
            suggest_size(total, value(counts).numel())
        result = build.repeat(summary, counts, source, dim, total)
        return Spelled(first, result, "as tally and repeat")
