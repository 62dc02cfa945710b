"""Registers the primitives' lowerings, each of which defers to one kind of kernel."""

from __future__ import annotations

from collections.abc import Sequence
from typing import Any

import torch

from nzpass import ops
from nzpass._torch import ir, triton_calls
from nzpass._torch.ir import Value
from nzpass.kernels.choice import kernels_for
from nzpass.kernels.triton import tuning
from nzpass.lowering import cpp, portable, triton
from nzpass.lowering.layouts import simplified
from nzpass.ops.move import packed_shape
from nzpass.ops.predicate import decode, is_nonzero

# The key of a node's metadata that holds the option `kernels`. Stock Inductor, given a rewritten
# graph, finds none and takes "auto".
KERNELS = "nzpass_kernels"


def _kind(tensor: Value) -> Any:
    kind = kernels_for(ir.current_meta().get(KERNELS, "auto"), tensor.get_device())
    return {"cpp": cpp, "triton": triton, "portable": portable}[kind]


@ir.lowers(ops.SCAN)
def scan(mask: Value) -> Value:
    return _kind(mask).scan([mask], is_nonzero(mask.get_dtype()), simplified(mask.get_size()))


@ir.lowers(ops.FUSED_SCAN)
def fused_scan(operands: Sequence[Value], predicate: str, shape: Sequence[Any]) -> Value:
    return _kind(operands[0]).scan(operands, decode(predicate), simplified(shape))


@ir.lowers(ops.SELECT)
def select(operands: Sequence[Value], predicate: str, shape: Sequence[Any], source: Value) -> Any:
    return triton.select(operands, decode(predicate), simplified(shape), source)


@ir.lowers(ops.TRIM)
def trim(bounded: Value, count: Any) -> Value:
    least = ir.ceil_div(bounded.get_numel(), tuning.SINGLE_PASS_SLACK)
    return triton_calls.trim(bounded, ir.simplify(count), least)


@ir.lowers(ops.UNPACK)
def unpack(selection: Value, shape: Sequence[Any]) -> Value:
    return _kind(selection).unpack(ir.contiguous(selection), simplified(shape))


@ir.lowers(ops.COORDINATES)
def coordinates(selection: Value, shape: Sequence[Any], count: Any) -> Value:
    shape, count = simplified(shape), ir.simplify(count)
    if not shape or 0 in shape:
        return ir.empty(selection, torch.int64, [count, len(shape)], [1, count])
    return _kind(selection).coordinates(ir.contiguous(selection), shape, count)


@ir.lowers(ops.COMPRESS)
def compress(selection: Value, source: Value, dim: int, ndim: int, count: Any) -> Value:
    shape, count = simplified(source.get_size()), ir.simplify(count)
    if 0 in shape:
        return ir.empty(source, source.get_dtype(), packed_shape(shape, dim, ndim, count))
    return _kind(source).compress(ir.contiguous(selection), source, dim, ndim, count)


@ir.lowers(ops.EXPAND)
def expand(selection: Value, values: Value, base: Value, dim: int, ndim: int) -> Value:
    if 0 in simplified(base.get_size()):
        return ir.fresh_copy(base)
    return _kind(base).expand(ir.contiguous(selection), values, base, dim, ndim)


ir.always_call_eagerly(ops.BROADCAST_INDICES)
