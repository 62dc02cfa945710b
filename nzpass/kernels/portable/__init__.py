"""Inductor's ordinary operations, for any device that no other back end takes."""

from nzpass.kernels.interface import BackEnd
from nzpass.kernels.portable import lowering, tuning

BACK_END = BackEnd(lowering, tuning)
