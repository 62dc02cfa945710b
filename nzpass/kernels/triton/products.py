"""The grouped products of CUDA tensors, each in one launch for any number of groups."""

from typing import Any

import torch
from torch import Tensor

from nzpass._torch.triton_calls import triton_installed
from nzpass.kernels.triton import tuning
from nzpass.ops import segments

_DTYPES = torch.float16, torch.bfloat16, torch.float32
_WIDEST = 2**24  # a step's offsets are 32-bit


def _suits(a: Tensor, b: Tensor, ends: Tensor) -> bool:
    alike = a.dtype == b.dtype in _DTYPES and a.device == b.device == ends.device
    filled = a.numel() and b.numel() and ends.numel()
    fits = alike and filled and max(*a.shape[1:], *b.shape[1:]) < _WIDEST
    return bool(fits) and torch.version.hip is None and triton_installed()


def _tile(like: Tensor, height: int, width: int, inner: int) -> dict[str, Any]:
    """A kernel's constants, for a typical product of these sizes."""
    rounded = like.dtype == torch.float32 and torch.backends.cuda.matmul.fp32_precision == "tf32"
    kind = "half" if like.itemsize == 2 else "tf32" if rounded else "float"
    is_large = min(height, width) >= 128 and height * width * inner >= tuning.LARGE_PRODUCT
    m, n, k, warps, stages = tuning.PRODUCTS[kind, is_large]
    constants = {"M": m, "N": n, "K": k, "PRECISION": "tf32" if rounded else "ieee"}
    return {**constants, "num_warps": warps, "num_stages": stages}


def grouped_mm(rows: Tensor, matrices: Tensor, ends: Tensor) -> Tensor:
    agree = matrices.shape[:-1] == (*ends.shape, *rows.shape[1:]) and rows.dim() == 2
    if not (agree and _suits(rows, matrices, ends)) or segments.suits_torch(rows, matrices):
        return segments.multiply(rows, matrices, ends)
    from nzpass.kernels.triton.matmul import nzpass_grouped_mm

    rows, length, (groups, inner, width) = rows.contiguous(), len(rows), matrices.shape
    tile, result = _tile(rows, length // groups, width, inner), rows.new_empty(length, width)
    if rows.itemsize == 2 or length * inner * width < tuning.RELAID_FROM or length < 128 * groups:
        matrices = segments.dense(matrices)
    else:  # in the other layout, each precision takes about three times as long
        rounded = tile["PRECISION"] == "tf32"
        matrices = matrices.mT.contiguous().mT if rounded else matrices.contiguous()
    programs = (length // tile["M"] + groups) * -(-width // tile["N"])
    sizes = length, groups, inner, width, *matrices.stride()[1:]
    with torch.cuda.device_of(rows):
        nzpass_grouped_mm[(programs,)](rows, matrices, ends.contiguous(), result, *sizes, **tile)
    return result


def grouped_outer(left: Tensor, right: Tensor, ends: Tensor) -> Tensor:
    agree = left.shape[:-1] == right.shape[:-1] and (left.dim(), ends.dim()) == (2, 1)
    if not (agree and _suits(left, right, ends)):
        return segments.multiply_transposed(left, right, ends)
    from nzpass.kernels.triton.matmul import nzpass_grouped_outer

    (length, height), width, groups = left.shape, right.shape[1], len(ends)
    tile = _tile(left, height, width, length // groups)
    tiles = groups * -(-height // tile["M"]) * -(-width // tile["N"])
    parts = max(min(tuning.PRODUCT_PROGRAMS // tiles, length // groups // tuning.PART_ROWS), 1)
    dtype = left.dtype if parts == 1 else torch.float32
    result = left.new_empty(groups * parts, height, width, dtype=dtype)
    tensors = left.contiguous(), right.contiguous(), ends.contiguous(), result
    with torch.cuda.device_of(left):
        nzpass_grouped_outer[(tiles * parts,)](*tensors, length, parts, height, width, **tile)
    return result if parts == 1 else result.unflatten(0, (groups, parts)).sum(1).to(left.dtype)


segments.grouped_mm.register_kernel("cuda", grouped_mm)
segments.grouped_outer.register_kernel("cuda", grouped_outer)
