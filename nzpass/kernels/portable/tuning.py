"""The tuning table of the portable kernels. Nothing has been measured for them."""

from nzpass.kernels.cpp import tuning as cpu

COSTS = cpu.COSTS
LONG_ROW_BYTES: int | None = None
SINGLE_PASS_FROM: int | None = None
