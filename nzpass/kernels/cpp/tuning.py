"""The tuning table of the C++ kernels, from one AMD EPYC core. tuning.h has their run-time part."""

from nzpass.kernels.interface import Costs

COSTS = Costs(
    byte=0.015,
    cheap=0.02,
    costly=0.6,
    indirect=1.0,
    multiply_add=0.03,
    select=0.25,
    gather=4.0,
    pack=0.08,
    call=3000.0,
    scan=3000.0,
    read=3000.0,
    graph=6000.0,
)
LONG_ROW_BYTES: int | None = 512
PACKED_MASKS_FROM: int | None = 4096
# Below this length, a sampled estimate of the count takes longer than a second pass.
SINGLE_PASS_FROM: int | None = 2**20

# Several threads find a shorter source in their own caches on a second pass.
THREADED_PASS_FROM = 2**22
# A result of an estimated size has at most one spare byte for this many elements of the source.
ELEMENTS_PER_SPARE_BYTE = 10
# A contiguous row of up to this many bytes is copied inline, as one element.
MAX_ELEMENT_BYTES = 128
# exp, log and their kin take as long as this many vector compresses.
PACKS_PER_FUNCTION = 4
# With fewer set bits in a block, a gather beats reading all of it.
GATHERED_PER_BLOCK = 24
