"""Keeps the storage of large CPU buffers for later calls.

The C library gives a large block back to the system when it is freed, and faulting its pages in
again takes longer than a selection takes to fill them.
"""

import sys
import threading
from collections import deque
from collections.abc import Sequence
from math import prod

import torch

from nzpass._torch.cpp_calls import LEAST_BYTES, allocate, reinterpret, use_count

MOST_BYTES, _MOST_BLOCKS = 256 << 20, 32  # of all that are kept, in use or not
# From this size, glibc never keeps a block, so one that is a little too large is worth taking.
# Below it, only a size that recurs is kept: glibc serves varying ones from warmer memory.
UNMAPPED_BYTES, _SPARE = 32 << 20, 1 / 16


class _Block:
    def __init__(self, size: int) -> None:
        self.storage, self.size = torch.UntypedStorage(size, device="cpu"), size
        self._references = sys.getrefcount(self.storage)

    def is_intact(self) -> bool:
        """Whether it was not resized, exported or shared, after which it is of no use here."""
        storage = self.storage
        return storage.nbytes() == self.size and storage.resizable() and not storage.is_shared()

    def is_free(self) -> bool:
        """Whether no tensor uses it, and nothing else in Python holds it."""
        unused = use_count(self.storage) == 1
        return unused and sys.getrefcount(self.storage) == self._references


_blocks: list[_Block] = []  # the last one was used last
_asked: deque[int] = deque(maxlen=2 * _MOST_BLOCKS)
_lock = threading.Lock()


def empty_strided_cpu(
    shape: Sequence[int], strides: Sequence[int], dtype: torch.dtype
) -> torch.Tensor:
    """Stands for the function of this name in Inductor's wrapper."""
    # No thread waits for the lock, which a fork may have left taken.
    if prod(shape) * dtype.itemsize < LEAST_BYTES or not _lock.acquire(blocking=False):
        return allocate(shape, strides, dtype)
    try:
        size = dtype.itemsize * (1 + sum((n - 1) * s for n, s in zip(shape, strides, strict=True)))
        if not (block := _block_for(size, _blocks)):
            return allocate(shape, strides, dtype)
        if size < block.size:  # torch.save writes a tensor's whole storage
            allocate((0,), (1,), torch.uint8).set_(block.storage)[size:].zero_()
        # Unlike a view, this has a version counter of its own.
        return reinterpret(allocate((0,), (1,), dtype).set_(block.storage), shape, strides, 0)
    finally:
        _lock.release()


def _block_for(size: int, blocks: list[_Block]) -> _Block | None:
    blocks[:] = filter(_Block.is_intact, blocks)
    most = size * (1 + _SPARE) if size >= UNMAPPED_BYTES else size
    if block := next((b for b in reversed(blocks) if size <= b.size <= most and b.is_free()), None):
        blocks.remove(block)
    elif size in _asked or UNMAPPED_BYTES <= size <= MOST_BYTES:
        while len(blocks) == _MOST_BLOCKS or size + sum(b.size for b in blocks) > MOST_BYTES:
            del blocks[0]
        block = _Block(size)
    else:
        if size < UNMAPPED_BYTES:
            _asked.append(size)
        return None
    blocks.append(block)
    return block


def empty_cache() -> None:
    """Releases the CPU memory that nzpass keeps between calls. Tensors in use are not affected."""
    global _blocks
    _blocks = []  # Another thread may be in the middle of the old list.
    _asked.clear()
