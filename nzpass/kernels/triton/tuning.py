"""The tuning table of the Triton kernels.

The shapes compile without register spills, but have not been timed on a GPU.
`python -m benchmarks.tune_gpu` times the candidates.
"""

from typing import NamedTuple

from nzpass.kernels.interface import Costs

# Typical of an H100, and not measured: launches, host reads and bytes, and a little arithmetic.
COSTS = Costs(
    byte=0.0004,
    cheap=0.00003,
    costly=0.0005,
    indirect=0.002,
    multiply_add=0.00002,
    select=0.00003,
    gather=0.013,  # a sector of 32 bytes
    pack=0.0002,
    call=10000.0,
    scan=20000.0,
    read=15000.0,
    graph=20000.0,
)
LONG_ROW_BYTES: int | None = None
PACKED_MASKS_FROM: int | None = None


class Shape(NamedTuple):
    tile: int  # the elements that one program handles
    warps: int


SHAPES = {
    "scan": Shape(4096, 4),
    "prefix": Shape(4096, 16),
    "select": Shape(2048, 8),
    "coordinates": Shape(2048, 4),
    "elements": Shape(2048, 8),
    "rows": Shape(2048, 8),
    "search": Shape(1024, 8),  # a scan that searches a set
    "tally": Shape(2048, 8),
    "histogram": Shape(1024, 4),
}

# For the grouped products, by their arithmetic and whether they are large: a tile's rows, its
# columns, the terms of one step, the warps, and the steps that are loaded ahead.
PRODUCTS = {
    ("half", False): (64, 64, 32, 4, 3),
    ("half", True): (128, 128, 64, 8, 3),
    ("tf32", False): (64, 64, 32, 4, 3),
    ("tf32", True): (128, 128, 32, 8, 3),
    ("float", False): (32, 64, 32, 4, 3),
    ("float", True): (128, 128, 16, 8, 3),
}
LARGE_PRODUCT = 2**27  # multiplications for one group
# A sum over rows is cut into parts of at least so many rows, until it has so many programs.
PART_ROWS, PRODUCT_PROGRAMS = 256, 512

# isin compares with each member of a set of up to this many, and searches a larger one.
CHAIN_MEMBERS = 16

# A histogram of up to this many bins adds within each block first. The first is a power of two.
FEW_BINS, FEW_WEIGHTED_BINS = 256, 32

# The prefix sum and the tally use at most this many programs.
PREFIX_PROGRAMS = 128
TALLY_PROGRAMS = 1024

# A scan of at least this many elements runs in one pass with its compress. None means never,
# which it stays until the stress test in tests/kernels/test_gpu.py has passed on a GPU.
SINGLE_PASS_FROM: int | None = None

# A single-pass result lies in a buffer as long as its source. It is copied out if it fills less
# than one part in this many, so it never holds on to more than this many times its size.
SINGLE_PASS_SLACK = 4
