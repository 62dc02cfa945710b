"""_select is a scan and a compress in one sweep, and _trim cuts its result to the count.

A `formula` of the source alone, unless it is empty, is applied to the values as they are packed.
"""

from collections.abc import Sequence
from typing import Any

import torch
from torch import Tensor

from nzpass.ops.predicate import decode, evaluate
from nzpass.ops.scanning import fused_scan
from nzpass.ops.selection import bits_of, selection_size


@torch.library.custom_op("nzpass::_select", mutates_args=())
def select(
    operands: Sequence[Tensor], predicate: str, shape: Sequence[int], source: Tensor, formula: str
) -> tuple[Tensor, Tensor]:
    """The selection, and a vector as long as `source` that starts with the selected elements."""
    selection = fused_scan(operands, predicate, shape)
    kept = source.reshape(-1)[bits_of(selection, source.numel())]
    kept = evaluate(decode(formula), [kept]) if formula else kept
    return selection, torch.cat([kept, kept.new_zeros(source.numel() - len(kept))])


@select.register_fake
def _(operands: Any, predicate: str, shape: Any, source: Tensor, formula: str) -> Any:
    length, dtype = source.numel(), decode(formula)[-1].dtype if formula else None
    selection = source.new_empty(selection_size(length), dtype=torch.int64)
    return selection, source.new_empty(length, dtype=dtype)


@torch.library.custom_op("nzpass::_trim", mutates_args=())
def trim(bounded: Tensor, selection: Tensor, source: Tensor, formula: str, count: int) -> Tensor:
    """A back end that gave `bounded` less room than it needed packs the source again."""
    return bounded[:count].clone()


trim.register_fake(lambda bounded, selection, source, formula, count: bounded.new_empty(count))
