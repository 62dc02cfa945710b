"""scan makes a selection from a mask, and _unpack makes the mask again."""

import math
from collections.abc import Sequence

import torch
from torch import Tensor

from nzpass.ops.predicate import decode, evaluate, require_operands_fit
from nzpass.ops.selection import pack, selection_size, unpack_words


@torch.library.custom_op("nzpass::scan", mutates_args=())
def scan(mask: Tensor) -> Tensor:
    """The selection of the elements of `mask` that are not zero."""
    return pack(mask != 0)


@scan.register_fake
def _(mask: Tensor) -> Tensor:
    return mask.new_empty(selection_size(mask.numel()), dtype=torch.int64)


@torch.library.custom_op("nzpass::_fused_scan", mutates_args=())
def fused_scan(operands: Sequence[Tensor], predicate: str, shape: Sequence[int]) -> Tensor:
    """The selection where an encoded predicate holds, with its operands broadcast to `shape`."""
    return pack(evaluate(decode(predicate), operands).expand(shape))


@fused_scan.register_fake
def _(operands: Sequence[Tensor], predicate: str, shape: Sequence[int]) -> Tensor:
    require_operands_fit(predicate, [operand.shape for operand in operands], shape)
    return operands[0].new_empty(selection_size(math.prod(shape)), dtype=torch.int64)


@torch.library.custom_op("nzpass::_unpack", mutates_args=())
def unpack(selection: Tensor, shape: Sequence[int]) -> Tensor:
    """The contiguous bool tensor of a selection, or of its words alone."""
    return unpack_words(selection, math.prod(shape)).view(tuple(shape))


@unpack.register_fake
def _(selection: Tensor, shape: Sequence[int]) -> Tensor:
    return selection.new_empty(shape, dtype=torch.bool)
