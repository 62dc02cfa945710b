"""The tuning table of the Triton kernels, from an H100.

`python -m benchmarks.tune_gpu` times the tiles of the scan, the prefix sum and the moves.
"""

from typing import NamedTuple

from nzpass.kernels.interface import Costs

# Launches, host reads and bytes are measured. The arithmetic is estimated from the data sheet.
COSTS = Costs(
    byte=0.0004,
    cheap=0.00003,
    costly=0.0005,
    indirect=0.002,
    multiply_add=0.00002,
    select=0.00003,
    gather=0.013,  # a sector of 32 bytes
    pack=0.0002,
    call=8000.0,
    scan=16000.0,
    read=15000.0,
    graph=6000.0,
)
LONG_ROW_BYTES: int | None = None
PACKED_MASKS_FROM: int | None = None
SINGLE_PASS_FROM: int | None = None


class Shape(NamedTuple):
    tile: int  # the elements that one program handles
    warps: int


# Fewer warps gain up to a third on a sparse mask, but spill registers for strided tensors.
SHAPES = {
    "scan": Shape(4096, 4),
    "prefix": Shape(4096, 16),
    "coordinates": Shape(2048, 4),
    "elements": Shape(1024, 4),
    "rows": Shape(1024, 4),
    "search": Shape(1024, 8),  # a scan that searches a set
    "tally": Shape(2048, 8),
    "histogram": Shape(1024, 4),
}

# For the grouped products, by their arithmetic and whether they are large: a tile's rows, its
# columns, the terms of one step, the warps, and the steps that are loaded ahead.
PRODUCTS = {
    ("half", False): (64, 128, 64, 4, 3),
    ("half", True): (128, 128, 64, 4, 3),
    ("tf32", False): (64, 64, 32, 4, 3),
    ("tf32", True): (128, 128, 16, 4, 4),
    ("float", False): (64, 64, 32, 4, 2),
    ("float", True): (64, 64, 32, 4, 2),
}
LARGE_PRODUCT = 2**25  # multiplications for one group
RELAID_FROM = 2**29  # multiplications in all, which repay a copy of float32 matrices
# A sum over rows is cut into parts of at least so many rows, until it has so many programs.
PART_ROWS, PRODUCT_PROGRAMS = 256, 512

# isin compares with each member of a set of up to this many, and searches a larger one.
CHAIN_MEMBERS = 16

# A histogram of up to this many bins adds within each block first. The first is a power of two.
FEW_BINS, FEW_WEIGHTED_BINS = 256, 32

# The prefix sum and the tally use at most this many programs.
PREFIX_PROGRAMS = 128
TALLY_PROGRAMS = 1024
