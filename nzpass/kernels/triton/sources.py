"""Generates the Triton kernels: the functions of device.py, and an entry kernel that uses them."""

import struct
from collections.abc import Sequence
from dataclasses import dataclass
from pathlib import Path
from typing import Any

import sympy
import torch

from nzpass._torch.ir import ceil_div
from nzpass.kernels import templates
from nzpass.kernels.strides import Dims, Operand, Rows
from nzpass.kernels.triton import tuning
from nzpass.ops.predicate import FUNCTIONS, HALF_DTYPES, Predicate, Step, dtype_name, sets_of
from nzpass.ops.selection import BLOCK

_HERE = Path(__file__).parent

# Leaves room for the positions of a last tile that is partly past the end.
_INT32_LIMIT = 2**31 - 2**20

_EXPRESSIONS = {
    **{"lt": "{} < {}", "le": "{} <= {}", "gt": "{} > {}", "ge": "{} >= {}"},
    **{"eq": "{} == {}", "ne": "{} != {}", "logical_not": "{} == 0"},
    **{"bitwise_and": "{} & {}", "bitwise_or": "{} | {}", "bitwise_xor": "{} ^ {}"},
    **{"add": "{} + {}", "sub": "{} - {}", "mul": "multiply({}, {})", "div": "divide({}, {})"},
    **{"neg": "negate({})", "abs": "magnitude({})", "remainder": "remainder({}, {})"},
    **{name: f'function({{}}, "{name}")' for name in FUNCTIONS},
    "sigmoid": "sigmoid({})",
}


@dataclass(frozen=True)
class Kernel:
    """A module with a kernel called `name`, of some tensors and then of `sizes`."""

    name: str
    source: str
    sizes: list[sympy.Expr]
    grid: sympy.Expr
    warps: int


class _Writer:
    """Writes one kernel, and collects the symbolic sizes that it needs as arguments."""

    def __init__(self, *reached: Dims) -> None:
        self.sizes: list[sympy.Expr] = []
        extents = [extent for dims in reached for extent in (dims.numel, dims.last_offset)]
        narrow = all(extent.is_number and extent < _INT32_LIMIT for extent in extents)
        self.index = "tl.int32" if narrow else "tl.int64"

    def size(self, expression: sympy.Expr) -> str:
        if expression.is_number:
            return str(expression)
        if expression not in self.sizes:
            self.sizes.append(expression)
        return f"ks{self.sizes.index(expression)}"  # Inductor passes this name as 64 bits

    def coordinates(self, shape: Sequence[sympy.Expr], position: str) -> list[str]:
        found = []
        for d, size in enumerate(shape):
            inside = sympy.Mul(*shape[d + 1 :])
            quotient = position if inside == 1 else f"{position} // {self.size(inside)}"
            found.append(quotient if d == 0 else f"{quotient} % {self.size(size)}")
        return found

    def offset(self, dims: Dims, position: str) -> str:
        pairs = zip(self.coordinates(dims.sizes, position), dims.strides, strict=True)
        terms = (index if step == 1 else f"{index} * {self.size(step)}" for index, step in pairs)
        return f"({' + '.join(terms)})"

    def kernel(
        self, label: str, tensors: int, shape: tuning.Shape, grid: sympy.Expr, /, **values: Any
    ) -> Kernel:
        entry = templates.render(
            _HERE / "entry.py.jinja",
            {"size": self.size, "offset": self.offset, "coordinates": self.coordinates},
            label=label,
            index=self.index,
            grid=grid,
            **shape._asdict(),
            **values,
        )
        names = [*(f"t{i}" for i in range(tensors)), *(f"ks{i}" for i in range(len(self.sizes)))]
        entry = entry.replace("PARAMETERS", ", ".join(names))
        source = f"{(_HERE / 'device.py').read_text()}\n\n{entry}"
        return Kernel(f"nzpass_{label}", source, self.sizes, grid, shape.warps)

    def step(self, step: Step, operands: Sequence[Operand]) -> str:
        """A step of a predicate in the terms of device.py."""
        lane = torch.float32 if step.dtype in HALF_DTYPES else step.dtype
        if step.op == "load":
            tensor, dims = f"t{step.args[0]}", operands[step.args[0]].dims
            return f"widen(tl.load({tensor} + {self.offset(dims, 'position')}, inside))"
        if step.op == "previous":
            return f"load_previous(t{step.args[0]}, position, inside)"
        if step.op == "isin":
            values, members = step.args
            size = self.size(operands[members].dims.numel)
            return f"is_member(v{values}, t{members}, {size}, {tuning.CHAIN_MEMBERS})"
        if step.op == "constant":
            return _constant(step.args[0], lane)
        names = [f"v{number}" for number in step.args]
        if step.op != "cast":
            return _EXPRESSIONS[step.op].format(*names)
        if step.dtype == torch.bfloat16:
            return f"round_to_bfloat16({names[0]})"
        return f"{names[0]}.to(tl.{dtype_name(step.dtype)}).to(tl.{dtype_name(lane)})"


def _constant(number: Any, dtype: torch.dtype) -> str:
    if not dtype.is_floating_point:
        return f"tl.full(position.shape, {number:d}, tl.{dtype_name(dtype)})"
    # By its bits, which keeps NaN, infinities and the sign of zero.
    real, integer = ("f", "i") if dtype == torch.float32 else ("d", "q")
    (bits,) = struct.unpack(integer, struct.pack(real, number))
    pattern = f"tl.full(position.shape, {bits}, tl.int{dtype.itemsize * 8})"
    return f"{pattern}.to(tl.{dtype_name(dtype)}, bitcast=True)"


def scan(predicate: Predicate, operands: Sequence[Operand]) -> Kernel:
    """A kernel of the operands, the selection and each block's count as int32."""
    writer, length = _Writer(*(operand.dims for operand in operands)), operands[0].dims.numel
    shape = tuning.SHAPES["search" if sets_of(predicate) else "scan"]
    return writer.kernel(
        "scan",
        len(operands) + 2,
        shape,
        ceil_div(length, shape.tile),
        steps=[writer.step(step, operands) for step in predicate],
        operands=len(operands),
        length=length,
        blocks=ceil_div(length, BLOCK),
    )


def prefix(length: sympy.Expr) -> Kernel:
    """A kernel of the blocks' counts and the selection, whose starts and total it writes."""
    blocks, shape = ceil_div(length, BLOCK), tuning.SHAPES["prefix"]
    # One step more than the blocks fill, so that no blocks still get a program.
    steps = ceil_div(blocks + 1, shape.tile)
    rounds = ceil_div(steps, tuning.PREFIX_PROGRAMS)
    grid = ceil_div(steps, rounds)
    return _Writer().kernel("prefix", 2, shape, grid, blocks=blocks, share=rounds * shape.tile)


def coordinates(mask_shape: Sequence[sympy.Expr], count: sympy.Expr) -> Kernel:
    """A kernel of the selection and the result."""
    length, shape = sympy.Mul(*mask_shape), tuning.SHAPES["coordinates"]
    values = {"shape": mask_shape, "count": count, "blocks": ceil_div(length, BLOCK)}
    writer = _Writer(Dims((length,), (sympy.S.One,)))
    return writer.kernel("coordinates", 2, shape, ceil_div(length, shape.tile), **values)


def move(
    direction: str, rows: Rows, count: sympy.Expr, typical: Sequence[int], clear: bool = False
) -> Kernel:
    """A kernel of the selection, the tensor read and the tensor written: "compress" or "expand".

    `typical` has the numbers of outer, masked and inner elements to shape the tiles for.
    With `clear`, an expand writes zeros to the other places.
    """
    outer, masked, inner = rows.outer, rows.masked, rows.inner
    whole = Dims(
        outer.sizes + masked.sizes + inner.sizes, outer.strides + masked.strides + inner.strides
    )
    values: dict[str, Any] = {
        "masked": masked,
        "clear": clear,
        "count": count,
        "blocks": ceil_div(masked.numel, BLOCK),
    }
    if direction == "compress":
        values |= {"full": "t1", "packed": "t2", "from": "full", "to": "packed"}
    else:
        values |= {"full": "t2", "packed": "t1", "from": "packed", "to": "full"}
    if outer.numel == inner.numel == 1:
        shape = tuning.SHAPES["elements"]
        return _Writer(whole).kernel(
            direction, 3, shape, ceil_div(masked.numel, shape.tile), **values
        )

    # A tile is masked rows by columns of outer and inner elements. Threads run along its last
    # axis, so that is the one that is contiguous in the packed tensor.
    shape = tuning.SHAPES["rows"]
    most_rows = min(_power_of_two(typical[1]), BLOCK)
    most_columns = _power_of_two(typical[0] * typical[2])
    axes = "[:, None]", "[None, :]"
    if inner.numel == 1:
        height, width = most_rows, min(most_columns, shape.tile // most_rows)
        values["across"], values["down"] = axes
    else:
        width = min(most_columns, BLOCK)
        height = min(most_rows, shape.tile // width)
        values["down"], values["across"] = axes
    column_tiles = ceil_div(outer.numel * inner.numel, width)
    values |= {"outer": outer, "inner": inner, "column_tiles": column_tiles}
    grid = ceil_div(masked.numel, height) * column_tiles
    return _Writer(whole).kernel(direction, 3, shape, grid, rows=height, columns=width, **values)


def tally(length: sympy.Expr, partial: sympy.Expr | None = None) -> Kernel:
    """A kernel of `length` counts, or of `partial` tallies, and a tally for each program."""
    shape = tuning.SHAPES["tally"]
    programs = sympy.Max(sympy.Min(ceil_div(length, shape.tile), tuning.TALLY_PROGRAMS), 1)
    grid = programs if partial is None else sympy.S.One
    values = {"length": partial or length, "partial": partial is not None, "last": grid == 1}
    return _Writer().kernel("tally", 2, shape, grid, counted=length, **values)


def histogram(length: sympy.Expr, size: sympy.Expr, weighted: bool) -> Kernel:
    """A kernel of contiguous bins, any weights, and the result, which starts as zeros."""
    shape = tuning.SHAPES["histogram"]
    values = {"length": length, "bins": size, "weighted": weighted}
    values["few"] = tuning.FEW_WEIGHTED_BINS if weighted else tuning.FEW_BINS
    return _Writer().kernel(
        "histogram", 2 + weighted, shape, ceil_div(length, shape.tile), **values
    )


def _power_of_two(least: int) -> int:
    return 1 << max(least - 1, 1).bit_length()
