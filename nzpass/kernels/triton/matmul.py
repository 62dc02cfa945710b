"""The Triton kernels of the grouped products. Importing this module imports Triton."""

import triton
import triton.language as tl

_SIDE_BY_SIDE = tl.constexpr(8)  # tiles of rows that share the columns of a matrix in the cache


@triton.jit
def end_of(ends: tl.tensor, group: tl.tensor, length: tl.tensor) -> tl.tensor:
    """The end of a group's rows, within the tensor. Group -1 ends at 0."""
    end = tl.load(ends + group, group >= 0, other=0).to(tl.int64)
    return tl.minimum(tl.maximum(end, 0), length)


@triton.jit(do_not_specialize=["length", "groups"])
def nzpass_grouped_mm(
    rows: tl.tensor,
    matrices: tl.tensor,
    ends: tl.tensor,
    result: tl.tensor,
    length: tl.tensor,
    groups: tl.tensor,
    inner: tl.tensor,
    width: tl.tensor,
    inner_stride: tl.tensor,
    width_stride: tl.tensor,
    M: tl.constexpr,
    N: tl.constexpr,
    K: tl.constexpr,
    PRECISION: tl.constexpr,
) -> None:
    """Group g has the tiles from `start // M + g`, which are enough, and need no running sum."""
    across = tl.cdiv(width, N)
    down, column_tile = tl.program_id(0) // across, tl.program_id(0) % across
    tile, column_tile = tl.swizzle2d(down, column_tile, length // M + groups, across, _SIDE_BY_SIDE)
    group, beyond = tl.zeros((), tl.int64), groups.to(tl.int64)
    while beyond - group > 1:
        middle = (group + beyond) // 2
        reached = end_of(ends, middle - 1, length) // M + middle <= tile
        group, beyond = tl.where(reached, middle, group), tl.where(reached, beyond, middle)
    start, end = end_of(ends, group - 1, length), end_of(ends, group, length)
    first = start + (tile - start // M - group) * M
    if first < end:
        row, column = tl.arange(0, M)[:, None], column_tile * N + tl.arange(0, N)[None, :]
        has_row, has_column, step = row < end - first, column < width, tl.arange(0, K)
        left = rows + (first + row) * inner + step[None, :]
        right = matrices + group * inner * width + column.to(tl.int64) * width_stride
        right += step[:, None] * inner_stride
        total = tl.zeros((M, N), tl.float32)
        for done in range(0, inner, K):
            a = tl.load(left, has_row & (step[None, :] < inner - done), other=0)
            b = tl.load(right, has_column & (step[:, None] < inner - done), other=0)
            total = tl.dot(a, b, total, input_precision=PRECISION)
            left, right = left + K, right + K * inner_stride
        tl.store(result + (first + row) * width + column, total, has_row & has_column)


@triton.jit(do_not_specialize=["length", "parts"])
def nzpass_grouped_outer(
    left: tl.tensor,
    right: tl.tensor,
    ends: tl.tensor,
    result: tl.tensor,
    length: tl.tensor,
    parts: tl.tensor,
    height: tl.tensor,
    width: tl.tensor,
    M: tl.constexpr,
    N: tl.constexpr,
    K: tl.constexpr,
    PRECISION: tl.constexpr,
) -> None:
    """Each group's rows are cut into `parts`, each of which has a matrix in the result."""
    down, across = tl.cdiv(height, M), tl.cdiv(width, N)
    matrix, tile = tl.program_id(0) // (down * across), tl.program_id(0) % (down * across)
    row_tile, column_tile = tl.swizzle2d(tile // across, tile % across, down, across, _SIDE_BY_SIDE)
    start, end = end_of(ends, matrix // parts - 1, length), end_of(ends, matrix // parts, length)
    share = tl.cdiv(tl.maximum(end - start, 0), parts)
    first = start + matrix % parts * share
    count, step = tl.minimum(end - first, share).to(tl.int32), tl.arange(0, K)
    row = row_tile * M + tl.arange(0, M)[:, None]
    column = column_tile * N + tl.arange(0, N)[None, :]
    left += (first + step[None, :]) * height + row
    right += (first + step[:, None]) * width + column
    total = tl.zeros((M, N), tl.float32)
    for done in range(0, count, K):
        a = tl.load(left, (row < height) & (step[None, :] < count - done), other=0)
        b = tl.load(right, (column < width) & (step[:, None] < count - done), other=0)
        total = tl.dot(a, b, total, input_precision=PRECISION)
        left, right = left + K * height, right + K * width
    place = (matrix.to(tl.int64) * height + row) * width + column
    tl.store(result + place, total, (row < height) & (column < width))
