"""Device memory that notices what a GPU would let pass."""

import numpy as np

from tests.emulation import Fault

POISON = 0xA5  # every byte that has no defined value
NOBODY, SEVERAL, ATOMIC = -1, -2, -3  # in place of the block that has touched a byte


class Allocation:
    """The bytes at `address` during one launch. `defined` says which of them have been written."""

    def __init__(self, address, data, defined):
        self.address, self.data, self.defined = np.uint64(address), data, defined
        self.writer, self.reader = (np.full(len(data), NOBODY, np.int32) for _ in "wr")


def _require_alone(earlier, blocks):
    if ((earlier != NOBODY) & (earlier != blocks)).any():
        raise Fault("the result depends on the order of the blocks")


class Memory:
    """What one launch may reach. It counts the bytes that each block moves, before any cache.

    Unless its blocks are `ordered` by atomics of their own, none may read what another writes.
    """

    def __init__(self, allocations, ordered):
        self.allocations, self.ordered = allocations, ordered
        self.loaded = self.stored = self.atomics = 0

    def _locate(self, addresses, size):
        """For each allocation that is hit: it, the lanes that hit it, and their bytes' indices."""
        if (addresses % np.uint64(size)).any():
            raise Fault(f"a misaligned access of {size} bytes")
        missing = np.ones(len(addresses), bool)
        for allocation in self.allocations:
            offsets = (addresses - allocation.address).view(np.int64)
            inside = (offsets >= 0) & (offsets <= len(allocation.data) - size)
            if inside.any():
                missing &= ~inside
                yield allocation, inside, offsets[inside, None] + np.arange(size)
        if missing.any():
            raise Fault(f"an access of {size} bytes is out of bounds")

    @staticmethod
    def _distinct(addresses, blocks):
        keys = np.sort(addresses ^ (blocks.astype(np.uint64) << np.uint64(48)))
        return int(np.count_nonzero(np.diff(keys))) + bool(len(keys))

    def load(self, addresses, size, blocks):
        rows = np.empty((len(addresses), size), np.uint8)
        for allocation, lanes, indices in self._locate(addresses, size):
            rows[lanes], who = allocation.data[indices], blocks[lanes, None]
            if not self.ordered:
                _require_alone(allocation.writer[indices], who)
                before = allocation.reader[indices]
                allocation.reader[indices] = who
                shared = (allocation.reader[indices] != who) | (before != NOBODY) & (before != who)
                allocation.reader[indices[shared]] = SEVERAL
            if not allocation.defined[indices].all():
                raise Fault("a read of uninitialised memory")
        self.loaded += self._distinct(addresses, blocks) * size
        return rows

    def store(self, addresses, rows, blocks):
        """A byte to which two blocks write different values is left undefined."""
        rows = np.ascontiguousarray(rows).view(np.uint8)
        for allocation, lanes, indices in self._locate(addresses, rows.shape[1]):
            new, who = rows[lanes], blocks[lanes, None]
            old, before = allocation.data[indices], allocation.writer[indices]
            allocation.data[indices], allocation.defined[indices] = new, True
            if not self.ordered:
                _require_alone(allocation.reader[indices], who)
                allocation.writer[indices] = who
                clash = (before != NOBODY) & (before != who) & (old != new)
                clash |= (allocation.writer[indices] != who) & (allocation.data[indices] != new)
                allocation.data[indices[clash]], allocation.defined[indices[clash]] = POISON, False
        self.stored += self._distinct(addresses, blocks) * rows.shape[1]


class SharedMemory:
    """That of several blocks. Triton reads bytes that it never wrote, and drops them."""

    def __init__(self, blocks, size):
        self.data = np.full((blocks, size), POISON, np.uint8)

    def _indices(self, addresses, size, blocks):
        offsets = (addresses & np.uint64(0xFFFFFFFF)).astype(np.int64)
        if (offsets % size).any() or (offsets + size > self.data.shape[1]).any():
            raise Fault("an access to shared memory is misaligned or out of bounds")
        return blocks[:, None] % len(self.data), offsets[:, None] + np.arange(size)

    def load(self, addresses, size, blocks):
        return self.data[self._indices(addresses, size, blocks)]

    def store(self, addresses, rows, blocks):
        rows = np.ascontiguousarray(rows).view(np.uint8)
        self.data[self._indices(addresses, rows.shape[1], blocks)] = rows

    def add(self, addresses, values, blocks):
        block, offsets = self._indices(addresses, values.itemsize, blocks)
        usable = self.data[:, : self.data.shape[1] // values.itemsize * values.itemsize]
        np.add.at(
            usable.view(values.dtype), (block[:, 0], offsets[:, 0] // values.itemsize), values
        )
