"""Registers the lowerings of the selection primitives. Each defers to the back end."""

import functools
from collections.abc import Sequence
from typing import Any

import torch
from torch import fx

from nzpass import ops
from nzpass._torch import ir
from nzpass._torch.fakes import same_storage
from nzpass._torch.ir import Value
from nzpass._torch.symbols import symbols_of
from nzpass.graph.sizes import value
from nzpass.graph.values import is_view
from nzpass.kernels.choice import lowering_of
from nzpass.kernels.operands import flat, simplified
from nzpass.lowering.verification import verified
from nzpass.ops.move import packed_shape
from nzpass.ops.predicate import decode, is_member, is_nonzero, starts_run


@ir.lowers(ops.SCAN)
def scan(mask: Value) -> Value:
    return lowering_of(ops.SCAN, mask)(
        [mask], is_nonzero(mask.get_dtype()), simplified(mask.get_size())
    )


@ir.lowers(ops.FUSED_SCAN)
def fused_scan(operands: Sequence[Value], predicate: str, shape: Sequence[Any]) -> Value:
    return lowering_of(ops.SCAN, operands[0])(operands, decode(predicate), simplified(shape))


@ir.lowers(ops.SCAN_RUNS)
def scan_runs(values: Value) -> Value:
    values, predicate = flat(values), starts_run(values.get_dtype())
    return lowering_of(ops.SCAN, values)([values, values], predicate, simplified(values.get_size()))


@ir.lowers(ops.ISIN)
def isin(elements: Value, members: Value) -> Value:
    shape, predicate = simplified(elements.get_size()), is_member(elements.get_dtype())
    return unpack(lowering_of(ops.SCAN, elements)([elements, members], predicate, shape), shape)


@ir.lowers(ops.UNPACK)
def unpack(selection: Value, shape: Sequence[Any]) -> Value:
    return lowering_of(ops.UNPACK, selection)(ir.contiguous(selection), simplified(shape))


def _is_unchecked(count: Any, selection: Value) -> bool:
    """Whether later kernels may run though too few are selected, and so must find padding.

    Nothing waits for a count that the program has fixed, and only on the CPU can a kernel raise.
    """
    return not symbols_of(count) and selection.get_device().type != "cpu"


@ir.lowers(ops.COORDINATES)
@ir.lowers(ops.COORDINATES_STATIC)
def coordinates(selection: Value, shape: Sequence[Any], count: Any, fill: Any = None) -> Value:
    shape, count = simplified(shape), ir.simplify(count)
    fill = None if fill is None and not _is_unchecked(count, selection) else ir.simplify(fill or 0)
    if not shape or count == 0:
        return ir.empty(selection, torch.int64, [count, len(shape)], [1, count])
    if 0 in shape:
        return ir.full(selection, torch.int64, [count, len(shape)], fill or 0)
    return lowering_of(ops.COORDINATES, selection)(verified(selection, shape), shape, count, fill)


def compress(
    selection: Value, source: Value, dim: int, ndim: int, count: Any, *, padded: bool
) -> Value:
    shape, count = simplified(source.get_size()), ir.simplify(count)
    padded |= _is_unchecked(count, selection)
    if 0 in shape or (padded and count == 0):
        return ir.full(source, source.get_dtype(), packed_shape(shape, dim, ndim, count), 0)
    selection = verified(selection, shape[dim : dim + ndim])
    return lowering_of(ops.COMPRESS, source)(selection, source, dim, ndim, count, padded)


def expand(
    selection: Value,
    values: Value,
    base: Value,
    dim: int,
    ndim: int,
    *,
    padded: bool,
    in_place: bool = False,
) -> Value:
    if 0 in simplified(base.get_size()) or (padded and 0 in simplified(values.get_size())):
        return base if in_place else ir.fresh_copy(base)
    selection = verified(selection, simplified(base.get_size()[dim : dim + ndim]))
    return lowering_of(ops.EXPAND, base)(selection, values, base, dim, ndim, padded, in_place)


def _owns_its_base(node: fx.Node) -> bool:
    values, base = node.args[1:3]
    assert isinstance(base, fx.Node)
    return not is_view(base) and not same_storage(value(values), value(base))


ir.lowers(ops.COMPRESS)(functools.partial(compress, padded=False))
ir.lowers(ops.COMPRESS_STATIC)(functools.partial(compress, padded=True))
for _op, _in_place, _padded in (
    (ops.EXPAND, ops.EXPAND_IN_PLACE, False),
    (ops.EXPAND_STATIC, ops.EXPAND_STATIC_IN_PLACE, True),
):
    ir.lowers(_op)(_lower := functools.partial(expand, padded=_padded))
    ir.may_run_in_place(_op, _in_place, 2, _owns_its_base, _lower)
ir.always_call_eagerly(ops.BROADCAST_INDICES)
ir.always_call_eagerly(ops.ATTENTION)
ir.lowers(ops.BMM)(functools.partial(ir.call_eagerly, torch.ops.aten.bmm.default))
