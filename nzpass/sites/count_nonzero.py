"""x.count_nonzero()  ->  the total of scan(x). Along a dimension, it is an ordinary reduction."""

from collections.abc import Mapping, Sequence
from typing import Any

import torch

from nzpass.distributed.description import replicated
from nzpass.sites.declaration import Arguments, Op, Spelled, Spelling

aten = torch.ops.aten


class CountNonzero(Op):
    """`count_nonzero` of a whole tensor. The host reads no count."""

    spellings, sized = ("count_nonzero",), False
    overloads = kept_whole = (aten.count_nonzero.default, aten.count_nonzero.dim_IntList)
    on_shards = {"count_nonzero": replicated("count_nonzero", "input", tested=["input"])}

    def applies(self, spelling: str, args: Sequence[Any], kwargs: Mapping[str, Any]) -> bool:
        return (args[1] if len(args) > 1 else kwargs.get("dim", kwargs.get("axis"))) is None

    def is_site(self, given: Arguments) -> bool:
        return given["dim"] is None

    def spell(self, build: Spelling) -> Spelled:
        selection = build.scan(build.origin.all_input_nodes[0])
        return Spelled(selection, build.total(selection), "as a scan")
