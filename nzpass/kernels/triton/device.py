"""The Triton functions from which the kernels are composed.

This file's text is the start of every generated module, so that Triton is imported only where a
kernel is built. The kernels read a selection's words in halves: a word here is 32 bits, one for
each lane of a warp, and a block is 32 words.
"""

import triton
import triton.language as tl
from triton.language.extra import libdevice

INTERPRETED = tl.constexpr(triton.knobs.runtime.interpret)


@triton.jit
def popcount(words: tl.tensor) -> tl.tensor:
    if INTERPRETED:
        words = words - ((words >> 1) & 0x55555555)
        words = (words & 0x33333333) + ((words >> 2) & 0x33333333)
        counts = (((words + (words >> 4)) & 0x0F0F0F0F) * 0x01010101) >> 24
    else:
        counts = libdevice.popc(words.to(tl.int32, bitcast=True))
    return counts.to(tl.int32)


@triton.jit
def words_of(selection: tl.tensor) -> tl.tensor:
    return selection.to(tl.pointer_type(tl.uint32))


@triton.jit
def positions_from(first: tl.tensor, WORDS: tl.constexpr) -> tl.tensor:
    """The positions of a tile, a word to a row."""
    return first + (tl.arange(0, WORDS)[:, None] * 32 + tl.arange(0, 32)[None, :])


@triton.jit
def in_line(tile: tl.tensor) -> tl.tensor:
    """A tile in one dimension, so that a warp's lanes take neighbouring elements.

    Where it cannot see that addresses are contiguous, Triton may lay the lanes across the rows.
    """
    return tl.reshape(tile, (tile.numel,))


@triton.jit
def pack_words(keep: tl.tensor) -> tl.tensor:
    return tl.sum(keep.to(tl.uint32) << tl.arange(0, 32).to(tl.uint32)[None, :], 1)


@triton.jit
def store_words(
    selection: tl.tensor, blocks: tl.tensor, first: tl.tensor, words: tl.tensor
) -> None:
    number = first // 32 + tl.arange(0, words.shape[0])
    tl.store(words_of(selection) + number, words, number < blocks * 32)


@triton.jit
def store_counts(counts: tl.tensor, blocks: tl.tensor, first: tl.tensor, words: tl.tensor) -> None:
    """Writes how many bits are set in each block of a tile."""
    BLOCKS: tl.constexpr = words.shape[0] // 32
    block = first // 1024 + tl.arange(0, BLOCKS)
    tl.store(counts + block, tl.sum(tl.reshape(popcount(words), (BLOCKS, 32)), 1), block < blocks)


@triton.jit
def sum_blocks(
    counts: tl.tensor, starts: tl.tensor, blocks: tl.tensor, share: tl.tensor, STEP: tl.constexpr
) -> None:
    """The prefix sum of one program's share of the blocks.

    The programs are few, and each adds up all that precedes its share, so that none waits.
    """
    first = tl.program_id(0).to(tl.int64) * share
    partial = tl.zeros((4 * STEP,), tl.int64)
    done = first * 0
    while done < first:
        earlier = done + tl.arange(0, 4 * STEP)
        partial += tl.load(counts + earlier, earlier < first, other=0)
        done += 4 * STEP
    total = tl.sum(partial)
    if first == 0:
        tl.store(starts, total)

    end = tl.minimum(first + share, blocks)
    while first < end:
        block = first + tl.arange(0, STEP)
        own = tl.load(counts + block, block < end, other=0)
        tl.store(starts + 1 + block, total + tl.cumsum(own, 0), block < end)
        total += tl.sum(own)
        first += STEP


@triton.jit
def rank_bits(words: tl.tensor) -> tuple[tl.tensor, tl.tensor]:
    """For each position of a tile: its bit, and how many of the tile's bits are set before it."""
    counts = popcount(words)
    bit = (tl.full((32,), 1, tl.uint32) << tl.arange(0, 32).to(tl.uint32))[None, :]
    before_word = tl.cumsum(counts, 0) - counts
    rank = before_word[:, None] + popcount(words[:, None] & (bit - 1))
    return in_line((words[:, None] & bit) != 0), in_line(rank)


@triton.jit
def read_tile(
    selection: tl.tensor, blocks: tl.tensor, first: tl.tensor, count: tl.tensor, WORDS: tl.constexpr
) -> tuple[tl.tensor, tl.tensor, tl.tensor]:
    """The bits of whole blocks, their ranks in the tile, and the tile's own rank.

    A bit whose rank would reach `count` reads as clear, which bounds every write by the result.
    """
    number = first // 32 + tl.arange(0, WORDS)
    keep, rank = rank_bits(tl.load(words_of(selection) + number, number < blocks * 32, other=0))
    start = tl.load(selection + blocks * 16 + first // 1024)
    return keep & (rank < tl.minimum(count - start, WORDS * 32).to(tl.int32)), rank, start


@triton.jit
def read_rows(
    selection: tl.tensor, blocks: tl.tensor, first: tl.tensor, count: tl.tensor, ROWS: tl.constexpr
) -> tuple[tl.tensor, tl.tensor]:
    """The bits and ranks of ROWS positions within one block, bounded as by `read_tile`."""
    block, inside = first // 1024, (first % 1024).to(tl.int32)
    words = words_of(selection) + block * 32
    earlier_bits = tl.minimum(tl.maximum(inside - tl.arange(0, 32) * 32, 0), 32)
    earlier = ((tl.full((32,), 1, tl.int64) << earlier_bits.to(tl.int64)) - 1).to(tl.uint32)
    start = tl.load(selection + blocks * 16 + block)
    start += tl.sum(popcount(tl.load(words + tl.arange(0, 32)) & earlier))

    row = inside + tl.arange(0, ROWS)
    bits = ((tl.load(words + row // 32) >> (row % 32).to(tl.uint32)) & 1).to(tl.int32)
    rank = start + (tl.cumsum(bits, 0) - bits)
    return (bits != 0) & (rank < count), rank


@triton.jit
def tally(
    counts: tl.tensor,
    result: tl.tensor,
    length: tl.tensor,
    programs: tl.tensor,
    counted: tl.tensor,
    STEP: tl.constexpr,
    PARTIAL: tl.constexpr,
    LAST: tl.constexpr,
) -> None:
    """Each program's total, smallest and largest of `length` counts, or of PARTIAL tallies.

    The LAST launch has one program, and `counted` is the number of counts in all.
    """
    total = tl.zeros((STEP,), tl.int64)
    smallest, largest = total, total - 1
    first = tl.program_id(0).to(tl.int64) * STEP
    while first < length:
        place = first + tl.arange(0, STEP)
        inside = place < length
        if PARTIAL:
            own = tl.load(counts + 3 * place, inside, other=0)
            low = tl.load(counts + 3 * place + 1, inside, other=0)
            high = tl.load(counts + 3 * place + 2, inside, other=-1)
        else:
            own = tl.load(counts + place, inside, other=0).to(tl.int64)
            low, high = own, tl.where(inside, own, -1)
        total += own
        smallest, largest = tl.minimum(smallest, low), tl.maximum(largest, high)
        first += programs * STEP
    whole, most = tl.sum(total), tl.max(largest)
    if LAST:
        limit = tl.full((), 2**63 - 1, tl.int64)
        whole = tl.where(most <= limit // tl.maximum(counted, 1), whole, limit)
    result += 3 * tl.program_id(0)
    tl.store(result, whole)
    tl.store(result + 1, tl.min(smallest))
    tl.store(result + 2, most)


@triton.jit
def add_ones(
    counts: tl.tensor, bins: tl.tensor, inside: tl.tensor, size: tl.tensor, FEW: tl.constexpr
) -> None:
    """With few bins, a tile counts within its block, and makes one atomic for each bin."""
    if size <= FEW:
        found = tl.histogram(tl.where(inside, bins, 0).to(tl.int32), FEW).to(tl.int64)
        places = tl.arange(0, FEW)
        found -= tl.where(places == 0, tl.sum((inside == 0).to(tl.int64)), 0)
        tl.atomic_add(counts + places, found, found > 0, sem="relaxed")
    else:
        tl.atomic_add(counts + bins, tl.full(bins.shape, 1, tl.int64), inside, sem="relaxed")


@triton.jit
def add_weights(
    sums: tl.tensor,
    bins: tl.tensor,
    weights: tl.tensor,
    inside: tl.tensor,
    size: tl.tensor,
    FEW: tl.constexpr,
) -> None:
    """Adds weights to few bins. Triton has no atomics on shared memory, so each is a reduction."""
    if size <= FEW:
        own, place = tl.where(inside, bins, -1).to(tl.int32), 0
        while place < size:
            tl.atomic_add(sums + place, tl.sum(tl.where(own == place, weights, 0)), sem="relaxed")
            place += 1
    else:
        tl.atomic_add(sums + bins, weights, inside, sem="relaxed")


@triton.jit
def count_below(ordered: tl.tensor, size: tl.tensor, values: tl.tensor) -> tl.tensor:
    """A binary search for each value among `size` rising numbers, of which NaN are the last."""
    below = tl.zeros(values.shape, tl.int64)
    left = tl.full((), 0, tl.int64) + size
    while left > 0:
        step = (left + 1) // 2
        inside = below + step <= size
        probe = widen(tl.load(ordered + (below + step - 1), inside))
        below += tl.where(inside & (probe < values), step, 0)
        left -= step
    return below


@triton.jit
def is_member(
    values: tl.tensor, members: tl.tensor, size: tl.tensor, CHAIN: tl.constexpr
) -> tl.tensor:
    """More than CHAIN members have to be sorted."""
    found = tl.zeros(values.shape, tl.int1)
    if size <= CHAIN:
        number = tl.full((), 0, tl.int32)
        while number < size:
            found |= values == widen(tl.load(members + number))
            number += 1
    else:
        place = count_below(members, size, values)
        found = (place < size) & (widen(tl.load(members + place, place < size)) == values)
    return found


# The operations of predicates, rounded as eager rounds them. Half values are held as float32.


@triton.jit
def widen(value: tl.tensor) -> tl.tensor:
    if value.dtype == tl.bfloat16:
        bits = value.to(tl.uint16, bitcast=True).to(tl.uint32) << 16
        wide = bits.to(tl.float32, bitcast=True)
    else:
        wide = value.to(tl.float32) if value.dtype == tl.float16 else value
    return wide


@triton.jit
def load_previous(data: tl.tensor, position: tl.tensor, inside: tl.tensor) -> tl.tensor:
    """The element before each position; before the first, a value that differs from it."""
    value = widen(tl.load(data + tl.maximum(position - 1, 0), inside))
    return tl.where(position == 0, (value == 0).to(value.dtype), value)


@triton.jit
def round_to_bfloat16(value: tl.tensor) -> tl.tensor:
    bits = value.to(tl.uint32, bitcast=True)
    nearest_even = ((bits + 0x7FFF + ((bits >> 16) & 1)) >> 16) << 16
    return tl.where(value == value, nearest_even.to(tl.float32, bitcast=True), value)


@triton.jit
def multiply(a: tl.tensor, b: tl.tensor) -> tl.tensor:
    """A product that is rounded by itself: the compiler would fuse `a * b` into a later sum."""
    if INTERPRETED or a.dtype.is_int():
        product = a * b
    elif a.dtype == tl.float32:
        product = tl.inline_asm_elementwise(
            "mul.rn.f32 $0, $1, $2;", "=f,f,f", [a, b], a.dtype, True, 1
        )
    else:
        product = tl.inline_asm_elementwise(
            "mul.rn.f64 $0, $1, $2;", "=d,d,d", [a, b], a.dtype, True, 1
        )
    return product


@triton.jit
def negate(value: tl.tensor) -> tl.tensor:
    if value.dtype.is_floating():
        result = value * -1  # Triton's minus is 0 - x, which loses the sign of zero
    elif value.dtype == tl.int16 and not INTERPRETED:  # ptxas does not wrap -(-32768) round
        result = tl.inline_asm_elementwise(
            "neg.s32 $0, $1;", "=r,r", [value.to(tl.int32)], tl.int32, True, 1
        ).to(tl.int16)
    else:
        result = -value
    return result


@triton.jit
def magnitude(value: tl.tensor) -> tl.tensor:
    return tl.where(value < 0, negate(value), value) if value.dtype == tl.int16 else tl.abs(value)


@triton.jit
def divide(a: tl.tensor, b: tl.tensor) -> tl.tensor:
    return tl.div_rn(a, b) if a.dtype == tl.float32 else a / b


@triton.jit
def remainder(a: tl.tensor, b: tl.tensor) -> tl.tensor:
    """The divisor is a positive integer."""
    return tl.where(a % b < 0, a % b + b, a % b)


@triton.jit
def function(value: tl.tensor, NAME: tl.constexpr) -> tl.tensor:
    """The interpreter has no libdevice, and on a GPU Triton's own functions are approximate."""
    if NAME == "sqrt":
        result = tl.sqrt_rn(value) if value.dtype == tl.float32 else tl.sqrt(value)
    elif NAME == "exp":
        result = tl.exp(value) if INTERPRETED else libdevice.exp(value)
    elif NAME == "log":
        result = tl.log(value) if INTERPRETED else libdevice.log(value)
    elif NAME == "sin":
        result = tl.sin(value) if INTERPRETED else libdevice.sin(value)
    elif NAME == "cos":
        result = tl.cos(value) if INTERPRETED else libdevice.cos(value)
    else:
        tl.static_assert(NAME == "tanh")
        result = 2 / (1 + tl.exp(-2 * value)) - 1 if INTERPRETED else libdevice.tanh(value)
    return result


@triton.jit
def sigmoid(value: tl.tensor) -> tl.tensor:
    one = tl.full(value.shape, 1, value.dtype)
    return divide(one, one + function(-value, "exp"))
