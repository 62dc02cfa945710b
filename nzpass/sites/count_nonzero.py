"""x.count_nonzero()  ->  the total of scan(x). Along a dimension, it is an ordinary reduction."""

from collections.abc import Mapping, Sequence
from typing import Any

import torch

from nzpass.distributed.description import Operation, on_every_rank
from nzpass.layout import rules
from nzpass.sites.declaration import Arguments, Op, Spelled, Spelling

aten = torch.ops.aten


def _on_shards(input: Any, dim: Any = None) -> Operation | None:
    if dim is not None:
        return None
    rule, operands = rules.count_nonzero, {"input": input}
    return on_every_rank("count_nonzero", rule, torch.count_nonzero, operands, tested=["input"])


class CountNonzero(Op):
    """`count_nonzero` of a whole tensor. The host reads no count."""

    spellings, sized = ("count_nonzero",), False
    overloads = kept_whole = (aten.count_nonzero.default, aten.count_nonzero.dim_IntList)
    on_shards = {"count_nonzero": _on_shards}

    def applies(self, spelling: str, args: Sequence[Any], kwargs: Mapping[str, Any]) -> bool:
        return len(args) + len(kwargs) == 1

    def is_site(self, given: Arguments) -> bool:
        return given["dim"] is None

    def spell(self, build: Spelling) -> Spelled:
        selection = build.scan(build.origin.all_input_nodes[0])
        return Spelled(selection, build.total(selection), "as a scan")
