"""Generates the C++ kernels: the headers beside this file, and an entry function that uses them.

A kernel is specialised by dtype, rank and predicate. Sizes and strides are arguments, so that one
build serves every shape.
"""

import math
import re
from collections.abc import Sequence
from dataclasses import dataclass
from pathlib import Path
from typing import Any

import sympy
import torch

from nzpass._torch.cpp_calls import ROOM
from nzpass._torch.ir import DTYPE_TO_CPP, cpu_thread_limit
from nzpass.kernels import templates
from nzpass.kernels.cpp import tuning
from nzpass.kernels.strides import Dims, Operand, Rows
from nzpass.ops.formulas import identity
from nzpass.ops.predicate import (
    CPP_FUNCTIONS,
    FUNCTIONS,
    HALF_DTYPES,
    Predicate,
    Step,
    dtype_name,
    sets_of,
)
from nzpass.ops.selection import BLOCK

_HERE = Path(__file__).parent
_SCANNING = ("lanes.h", "strided.h", "scan.h")
_MOVING = ("strided.h", "tiles.h", "pack.h", "spread.h", "move.h")
_HEADERS = {
    "scan": (*_SCANNING, "sets.h"),
    "select": (*_SCANNING, "tiles.h", "pack.h", "select.h"),
    "coordinates": ("tiles.h", "coordinates.h"),
    **dict.fromkeys(("compress", "expand"), _MOVING),
    **dict.fromkeys(
        ("reduce", "reduce_all", "map", "compress_map"), (*_SCANNING, *_MOVING, "bitmap.h")
    ),
    **dict.fromkeys(("tally", "repeat", "histogram"), ("counting.h",)),
    "unpack": ("unpack.h",),
    "sort": ("sort.h",),
    "order": ("sort.h", "order.h"),
    "group": ("sort.h", "group.h"),
    "search": ("search.h",),
    "suppress": ("suppress.h",),
    "accumulate": ("accumulate.h",),
    "segment_cumsum": ("segments.h",),
    "check": (),
}
LABELS = tuple(_HEADERS)
_NAME = "NZPASS_KERNEL_NAME"
_OF_ATEN = re.compile(
    rf"at::|c10::|nzpass::({'|'.join((*FUNCTIONS, *CPP_FUNCTIONS))}|pow|round_to_float16)\("
)


@dataclass(frozen=True)
class Kernel:
    """A function of some tensors, of which it writes the last, and then of `sizes`."""

    label: str
    types: list[str]
    sizes: list[sympy.Expr]
    _text: str

    def source(self, name: str) -> str:
        return self._text.replace(_NAME, name, 1)

    @property
    def is_plain(self) -> bool:
        """Whether it needs nothing of ATen, so that plain.h may stand for its first line."""
        return not _OF_ATEN.search(self._text.partition(_NAME)[2])


def headers(*labels: str) -> str:
    """The source that some kinds of kernel need."""
    names = ("tuning.h", "vector.h", "common.h", *(n for label in labels for n in _HEADERS[label]))
    return "\n".join((_HERE / name).read_text() for name in dict.fromkeys(names))


def masks() -> str:
    """The source that makes Inductor's own kernels quick with bools."""
    return "\n".join((_HERE / name).read_text() for name in ("vector.h", "masks.h"))


def kernel(label: str, dtypes: Sequence[torch.dtype], **values: Any) -> Kernel:
    """The branch of entry.cpp.jinja called `label`, for tensors of these dtypes."""
    *read, written = (DTYPE_TO_CPP[dtype] for dtype in dtypes)
    pointers = [*(f"const {name}*" for name in read), f"{written}*"]
    sizes: list[sympy.Expr] = []

    def size(expression: sympy.Expr) -> str:
        sizes.append(expression)
        return f"k{len(sizes) - 1}"

    def parameters() -> list[str]:
        tensors = [f"{pointer} t{i}" for i, pointer in enumerate(pointers)]
        return tensors + [f"const int64_t k{i}" for i in range(len(sizes))]

    text = templates.render(
        _HERE / "entry.cpp.jinja",
        {"size": size},
        label=label,
        name=_NAME,
        headers=headers(label),
        parameters=parameters,
        written=len(read),
        threads=cpu_thread_limit(),
        **values,
    )
    return Kernel(label, pointers + ["const int64_t"] * len(sizes), sizes, text)


def _literal(number: Any) -> str:
    if isinstance(number, float):
        special = {"inf": "INFINITY", "-inf": "-INFINITY", "nan": "NAN"}
        return number.hex() if math.isfinite(number) else special[str(number)]
    return "INT64_MIN" if number == -(2**63) else f"{number:d}"


def _lane(dtype: torch.dtype) -> str:
    return "float" if dtype in HALF_DTYPES else DTYPE_TO_CPP[dtype]


def _expression(step: Step) -> str:
    """A step in the terms of lanes.h."""
    lane = _lane(step.dtype)
    if step.op in ("isin", "lookup"):
        return f"set{step.args[1]}.holds(v{step.args[0]})"
    if step.op in ("load", "previous"):
        return f"nzpass::load<W>(in{step.args[0]})"
    if step.op == "constant":
        return f"nzpass::splat<{lane}, W>({_literal(step.args[0])})"
    function = "logical_not<W>" if step.op == "logical_not" else step.op
    if step.op == "cast":
        half = step.dtype in HALF_DTYPES
        function = f"round_to_{dtype_name(step.dtype)}" if half else f"cast<{lane}>"
    return f"nzpass::{function}({', '.join(f'v{number}' for number in step.args)})"


def _computing(formula: Predicate) -> dict[str, Any]:
    widest = max(4, *(step.dtype.itemsize for step in formula))
    return {"steps": list(map(_expression, formula)), "widest": widest}


def _scanning(
    predicate: Predicate, operands: Sequence[Operand], length: sympy.Expr
) -> dict[str, Any]:
    sets = {n: (_lane(operands[n].dtype), operands[n].dims.numel) for n in sets_of(predicate)}
    # A set's tables have 32-bit indices.
    wide = (s.dtype in HALF_DTYPES or s.op == "isin" for s in predicate)
    return {
        "steps": list(map(_expression, predicate)),
        "widest": max(4 * any(wide), *(step.dtype.itemsize for step in predicate)),
        "operands": {n: operand for n, operand in enumerate(operands) if n not in sets},
        "sets": sets,
        "previous": [step.args[0] for step in predicate if step.op == "previous"],
        "length": length,
    }


def scan(predicate: Predicate, operands: Sequence[Operand], length: sympy.Expr) -> Kernel:
    """A kernel of the operands and the selection."""
    dtypes = [*(operand.dtype for operand in operands), torch.int64]
    return kernel("scan", dtypes, **_scanning(predicate, operands, length))


def select(
    predicate: Predicate,
    operands: Sequence[Operand],
    length: sympy.Expr,
    source: int,
    spare: sympy.Expr,
    finish: Predicate | None,
) -> Kernel:
    """A kernel of the operands, the packed copy of the one numbered `source`, and the selection.

    A formula `finish` of that one alone is applied to the copy. Its dtype has the same size.
    """
    dtype = (finish[-1] if finish else operands[source]).dtype
    dtypes = [*(operand.dtype for operand in operands), dtype, torch.int64]
    values = {"source": source, "type": DTYPE_TO_CPP[dtype], "room": ROOM, "spare": spare}
    values["finish"] = finish and _computing(finish)
    return kernel("select", dtypes, **values, **_scanning(predicate, operands, length))


def move(
    direction: str, rows: Rows, count: sympy.Expr, padded: bool = False, clear: bool = False
) -> Kernel:
    """A kernel of the selection, the tensor read and the tensor written: "compress" or "expand".

    With `clear`, an expand first zeros its contiguous result.
    """
    dtypes = [torch.int64, rows.dtype, rows.dtype]
    values = {"count": count, "padded": padded, "cleared": _bytes(rows) if clear else None}
    return kernel(direction, dtypes, **values, **_for_mover(rows))


def _bytes(rows: Rows) -> sympy.Expr:
    return rows.outer.numel * rows.masked.numel * rows.inner.numel * rows.dtype.itemsize


def _for_mover(rows: Rows) -> dict[str, Any]:
    """The dimensions with their strides in bytes, and the size of what is copied as one element."""
    inner, element_bytes = rows.inner, rows.dtype.itemsize
    run = inner.sizes[-1]
    if (
        inner.strides[-1] == 1
        and run.is_number
        and 0 < run * element_bytes <= tuning.MAX_ELEMENT_BYTES
    ):
        inner = Dims.merged(inner.sizes[:-1], inner.strides[:-1])
        element_bytes *= run
    parts = {"outer": rows.outer, "masked": rows.masked, "inner": inner}
    in_bytes = {name: dims.scaled(rows.dtype.itemsize) for name, dims in parts.items()}
    return {**in_bytes, "element_bytes": element_bytes, "single": inner is rows.inner}


def _unpacked_from(formula: Predicate, moved: int) -> int:
    """The set bits in a block from which it is cheaper to compute every row than to pack them."""
    work = sum(
        tuning.PACKS_PER_FUNCTION if s.op in (*FUNCTIONS, *CPP_FUNCTIONS, "pow") else 0.1
        for s in formula
    )
    return max(int(BLOCK * (1 - moved / work)), tuning.GATHERED_PER_BLOCK)


def _over_bitmap(label: str, formula: Predicate, operands: Sequence[Rows], **values: Any) -> Kernel:
    return kernel(
        label,
        [torch.int64, *(operand.dtype for operand in operands), formula[-1].dtype],
        **_computing(formula),
        operands=list(map(_for_mover, operands)),
        unpacked_from=_unpacked_from(formula, len(operands) + (label == "map")),
        **values,
    )


def _reducing(reduction: str, dtype: torch.dtype) -> dict[str, str]:
    return {
        "reduction": reduction,
        "identity": _literal(identity(reduction, dtype)),
        "type": _lane(dtype),
    }


def reduce(
    formula: Predicate, operands: Sequence[Rows], shape: Sequence[sympy.Expr], reduction: str
) -> Kernel:
    """A kernel of the selection, the operands and the result. `shape` is (length, *row)."""
    sizes = {"length": shape[0], "row_size": sympy.Mul(*shape[1:])}
    return _over_bitmap(
        "reduce", formula, operands, **sizes, **_reducing(reduction, formula[-1].dtype)
    )


def reduce_all(
    formula: Predicate, operands: Sequence[Operand], length: sympy.Expr, reduction: str
) -> Kernel:
    """A kernel of the operands and the result."""
    return kernel(
        "reduce_all",
        [*(operand.dtype for operand in operands), formula[-1].dtype],
        **_computing(formula),
        operands=dict(enumerate(operands)),
        sets={},
        previous=[],
        length=length,
        **_reducing(reduction, formula[-1].dtype),
    )


def compress_map(
    formula: Predicate, operands: Sequence[Rows], shape: Sequence[sympy.Expr], count: sympy.Expr
) -> Kernel:
    """A kernel of the selection, the operands and the packed result."""
    sizes = {"length": shape[0], "row_size": sympy.Mul(*shape[1:]), "count": count}
    return _over_bitmap("compress_map", formula, operands, **sizes)


def map_rows(formula: Predicate, operands: Sequence[Rows], result: Rows, clear: bool) -> Kernel:
    """A kernel of the selection, the operands and the tensor written."""
    values = {"result": _for_mover(result), "cleared": _bytes(result) if clear else None}
    return _over_bitmap(
        "map", formula, operands, length=result.masked.numel, row_size=result.inner.numel, **values
    )
