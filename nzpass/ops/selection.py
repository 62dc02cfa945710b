"""The selection: the one value that every primitive reads or writes.

A selection of `length` elements, in row-major order, is a 1-D int64 tensor that is the same on
every device. With `blocks = ceil(length / 1024)` it holds:

    16 * blocks words   bit b of word w says whether element 64 * w + b is selected;
                        bits past `length` are zero
    blocks starts       how many elements are selected before each block
    1 count             how many are selected in all
"""

import math
from collections.abc import Sequence
from typing import Any

import torch
import torch.nn.functional as F

from nzpass._torch.nodes import check

NOT_A_SELECTION = "this is not a selection of as many elements as it is used with"

WORD = 64
BLOCK = 1024
BLOCK_WORDS = BLOCK // WORD


def block_count(length: Any) -> Any:
    return (length + BLOCK - 1) // BLOCK


def selection_size(length: Any) -> Any:
    """How many int64 values a selection of `length` elements takes."""
    return (BLOCK_WORDS + 1) * block_count(length) + 1


def pack(mask: torch.Tensor) -> torch.Tensor:
    """The selection of a bool tensor."""
    blocks = block_count(mask.numel())
    bits = F.pad(mask.reshape(-1).to(torch.uint8), (0, blocks * BLOCK - mask.numel()))
    shifts = torch.arange(WORD, device=mask.device)
    words = (bits.view(blocks * BLOCK_WORDS, WORD).long() << shifts).sum(1)
    ends = bits.view(blocks, BLOCK).sum(1).cumsum(0)
    return torch.cat([words, words.new_zeros(1), ends])


def require(condition: Any, cause: str) -> None:
    """Checks an argument, whether it is real or fake."""
    check(condition, lambda: f"nzpass: {cause}")


def require_selection(selection: torch.Tensor, shape: Sequence[Any]) -> None:
    """All that can be checked without reading it."""
    require(selection.dtype == torch.int64 and selection.dim() == 1, NOT_A_SELECTION)
    for size in shape:
        require(size >= 0, "a size is negative")
    require(selection.shape[0] == selection_size(math.prod(shape)), NOT_A_SELECTION)


def bits_of(selection: torch.Tensor, length: int) -> torch.Tensor:
    """The flat bool tensor that `selection` was packed from."""
    require_selection(selection, [length])
    bits = unpack_words(selection, length)
    require(torch.equal(pack(bits), selection), NOT_A_SELECTION)
    return bits


def unpack_words(words: torch.Tensor, length: int) -> torch.Tensor:
    octets = words[: (length + WORD - 1) // WORD].contiguous().view(torch.uint8)
    shifts = torch.arange(8, dtype=torch.uint8, device=words.device)
    return (octets[:, None] >> shifts & 1).view(-1)[:length].bool()


def check_count(found: int, count: int) -> None:
    if found != count:
        raise RuntimeError("nzpass: the count does not match the selection")
