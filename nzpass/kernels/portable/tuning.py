"""The tuning table of the portable kernels. Nothing has been measured for them."""

from nzpass.kernels.interface import Costs

# Typical of a GPU that moves 400 GB a second. A scan is six launches, with int64 scratch.
COSTS = Costs(
    byte=0.0025,
    cheap=0.0002,
    costly=0.003,
    indirect=0.012,
    multiply_add=0.0002,
    select=0.0002,
    gather=0.08,
    pack=0.06,
    call=8000.0,
    scan=48000.0,
    read=30000.0,
    graph=6000.0,
)
LONG_ROW_BYTES: int | None = None
PACKED_MASKS_FROM: int | None = None
SINGLE_PASS_FROM: int | None = None
