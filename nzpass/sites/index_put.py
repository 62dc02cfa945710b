"""Writes through a mask.

    x[mask] = f(y[mask])  ->  expand(scan(mask), f(y[mask]), x)
    x[mask] = values      ->  the same, after check(count == len(values))
    x[mask] = row         ->  where(mask, row, x)

Eager broadcasts a single value or row, so a length that is itself a count may turn out to be 1.
"""

import functools
import operator
from collections.abc import Mapping, Sequence
from typing import Any

import torch
from torch import Tensor, fx

from nzpass._torch.dtensors import is_dtensor
from nzpass._torch.dynamo import Call
from nzpass._torch.nodes import in_backward
from nzpass._torch.symbols import is_data_dependent
from nzpass.distributed import moves, shards
from nzpass.distributed.description import Operation, replicated_result
from nzpass.distributed.shards import layout_of
from nzpass.graph.builder import Builder
from nzpass.graph.indices import (
    INDEX,
    INDEX_PUT,
    UNMATCHED,
    accumulates,
    index_lengths,
    indices_of,
    integer_subscript,
    is_mask,
    is_mixed,
    mask_obstacle,
    sole_mask,
)
from nzpass.graph.sizes import Size, broadcast_shape, same_shape, same_size, value
from nzpass.layout import Layout, rules
from nzpass.ops.checks import NUMBER
from nzpass.ops.move import packed_shape
from nzpass.sites import subscripts
from nzpass.sites.declaration import Arguments, Op, Spelled, Spelling, Tracing
from nzpass.sites.subscripts import mask_alone, parts_of, through_whole

aten = torch.ops.aten


def _put_on_shards(
    input: Any, indices: Any, values: Any, accumulate: bool = False, *, in_place: bool = False
) -> Operation | None:
    if not is_dtensor(input):
        return None
    run = functools.partial(torch.index_put, accumulate=accumulate)
    return through_whole(
        "index_put", input, tuple(indices), values, run, input if in_place else None
    )


def _assigned(target: Tensor, key: Any, values: Any) -> Tensor:
    (result := target.clone())[key] = values
    return result


def _fits_rows(values: Tensor, target: Tensor, mask: Tensor, dim: int) -> bool:
    """Whether there are values, which broadcast to the indexed part but for its count."""
    part = packed_shape(target.shape, dim, mask.dim(), None)
    pairs = zip(reversed(values.shape), reversed(part), strict=False)
    fitting = all(b is None or same_size(a, 1) or same_size(a, b) for a, b in pairs)
    return fitting and values.dim() <= len(part) and not same_size(values.numel(), 0)


def _assign_on_shards(target: Any, key: Any, values: Any) -> Operation | None:
    if not any(map(is_mask, parts_of(key))):
        return None
    alone = mask_alone(target, key)
    if not alone or (isinstance(values, Tensor) and values.dim()):
        operation = through_whole("index_put", target, key, values, _assigned, target)
        if alone and _fits_rows(values, target, *alone):
            operation.assigned = range(alone[1], alone[1] + alone[0].dim())
        return operation
    mask, dim = alone
    operands = {"input": target, "mask": mask} | ({"values": values} if is_dtensor(values) else {})

    def rule(input: Layout, mask: Layout, value: Layout | None = None) -> Layout:
        if value:
            rules.accept("index_put", "value", value, None)
        return rules.index_put(input, mask, dim=dim)

    def fill(input: Any, mask: Any, value: Any = values) -> None:
        from torch.distributed.tensor import Partial

        if isinstance(value, Tensor) and not is_dtensor(value):
            value = replicated_result(input, value.to(input.device))
        if is_dtensor(value):  # each rank's gradient covers the places that it filled
            summed = [Partial() if p.is_shard() else p for p in input.placements]
            value = value.to_local(grad_placements=summed)
        covered = shards.local_mask(mask, input, dim, mask.dim())
        covered = covered[(..., *[None] * (input.dim() - dim - mask.dim()))]
        filled = input.to_local().masked_fill(covered, value)
        written = shards.wrap(filled, input, layout_of(input), input.shape)
        moves.write_back(target, written)

    return Operation("index_put", operands, rule, fill, ["mask"])


class IndexPut(Op):
    """`x[mask] = values`, `x[mask] += values` and `index_put`. One value becomes a `where`."""

    spellings = ("setitem", "index_put", "index_put_")
    sized, checks_data, writes = False, True, True
    substitutes = (subscripts.write_at_counts,)
    overloads = (INDEX_PUT, aten.index_put_.default)  # an exported graph may hold the second
    on_shards = {
        "setitem": _assign_on_shards,
        "index_put": _put_on_shards,
        "index_put_": functools.partial(_put_on_shards, in_place=True),
    }

    def applies(self, spelling: str, args: Sequence[Any], kwargs: Mapping[str, Any]) -> bool:
        return any(map(is_mask, parts_of(args[1] if len(args) > 1 else kwargs.get("indices"))))

    def trace(self, tracing: Tracing, call: Call) -> Any:
        if call.spelling != "setitem":
            return super().trace(tracing, call)
        counted = subscripts.counted_places(*call.args[:2])
        return call.run_as(subscripts.write_at_counts) if counted else call.run()

    def is_site(self, given: Arguments) -> bool:
        return any(map(is_mask, given["indices"]))

    def obstacle(self, given: Arguments) -> str | None:
        if reason := mask_obstacle(given.node):
            return reason
        (mask, dim), target, values = sole_mask(given.node), given["self"], given["values"]
        if not same_shape(value(mask).shape, target.shape[dim : dim + value(mask).dim()]):
            return "its mask may not have the shape of the dimensions that it indexes"
        if _aligned_values(given.node) is None:
            return "its values may not fit the indexed places"
        if values.dtype != target.dtype or (values.device != target.device and values.dim()):
            return "its values have another dtype or device"
        return None

    def selects(self, node: fx.Node) -> tuple[fx.Node, None]:
        return sole_mask(node)[0], None

    def spell(self, build: Spelling) -> Spelled | str:
        node, counts = build.origin, build.counts
        base, (mask, dim), lengths = node.all_input_nodes[0], sole_mask(node), _lengths(node)
        matched = any(all(same_size(n, count) for n in lengths) for count in counts)
        if is_mixed(node) and index_lengths(node) and not matched:
            return UNMATCHED
        values: Any = node.args[2]
        if value(values).device != value(base).device:
            values = build.call(torch.ops.prims.device_put.default, values, value(base).device)
        shape = _aligned_values(node) or []
        for _ in range(value(values).dim() - len(shape)):
            values = build.call(aten.squeeze.dim, values, 0)
        if not lengths and not is_mixed(node):
            return _fill(build, values, shape)

        selection = checked = build.scan(mask)
        # A backward repeats the sizes of its forward, which has checked them.
        if lengths and (matched or in_backward(node)):
            count = lengths[0]
        elif not lengths:
            count = counts[0] if counts else build.new_count(selection)
        else:
            checked, values, count = _fitted(build, selection, values, shape)
        if is_mixed(node):
            subscript = integer_subscript(build, checked, count)
            result = build.call(INDEX_PUT, base, subscript, values, accumulates(node))
            return Spelled(selection, result, "as scan and coordinates")
        values = build.broadcast(values, _indexed_shape(node, value(count)))
        result = build.expand(checked, values, base, dim, value(mask).dim(), accumulates(node))
        return Spelled(selection, result, "as scan and expand")


def _aligned_values(write: fx.Node) -> list[Size] | None:
    """The shape of a masked write's values, with the rank of the indexed part; None if they
    provably or possibly do not broadcast to it, the count's dimension aside."""
    part = _indexed_shape(write, None)
    shape = list(value(write.args[2]).shape)
    while len(shape) > len(part) and same_size(shape[0], 1):
        del shape[0]
    shape[:0] = [1] * (len(part) - len(shape))
    pairs = zip(shape, part, strict=False)
    fitting = all(b is None or same_size(a, 1) or same_size(a, b) for a, b in pairs)
    return shape if fitting and len(shape) == len(part) else None


def _indexed_shape(node: fx.Node, count: Size) -> list[Size]:
    """The shape of the part that a subscript with one mask picks."""
    sizes, indices = list(value(node.args[0]).shape), indices_of(node)
    whole: list[Size] = []
    outer: list[Size] = []
    for index in indices:
        if index is None:
            whole += sizes[:1]
        elif not is_mask(index):
            outer = broadcast_shape(outer, value(index).shape[:-1]) or outer
        del sizes[: value(index).dim() if is_mask(index) else 1]
    places = [place for place, index in enumerate(indices) if index is not None]
    # Index dimensions stay in place if they are adjacent, and otherwise come first.
    first = places[0] if places[-1] - places[0] == len(places) - 1 else 0
    return [*whole[:first], *outer, count, *whole[first:], *sizes]


def _count_dim(write: fx.Node) -> int:
    return next(d for d, size in enumerate(_indexed_shape(write, None)) if size is None)


def _lengths(write: fx.Node) -> list[Size]:
    """The sizes of the values and of other indices that have to match the count."""
    length = (_aligned_values(write) or [])[_count_dim(write)]
    return index_lengths(write) + [length] * (not same_size(length, 1))


def _fitted(
    build: Builder, selection: fx.Node, values: fx.Node, shape: list[Size]
) -> tuple[fx.Node, fx.Node, Any]:
    """The selection once it is known to fit the values, one value for each place, and the count."""
    dim = _count_dim(build.origin)
    length = build.size(shape[dim])
    given = length if isinstance(length, int) else "another number of"
    cause = (
        f"shape mismatch: the mask selects {NUMBER} places, and {given} values cannot be broadcast "
        "to them."
    )
    if not is_data_dependent(shape[dim]):
        return build.check(selection, -1, length, length, cause), values, shape[dim]

    # `single` is 1 if there is one value, which fits any count, and otherwise 0.
    do, last = build.arithmetic, build.arithmetic(operator.sub, length, 1)
    single = do(torch.sym_max, do(operator.sub, 1, do(operator.mul, last, last)), 0)
    most = do(operator.add, length, do(operator.mul, single, 2**62))
    checked = build.check(selection, -1, do(operator.sub, length, single), most, cause)
    count = build.new_count(checked)
    numbers = build.call(aten.clamp_max.default, build.numbers(count, values), last)
    before = dim - (len(shape) - value(values).dim())
    return checked, build.call(INDEX, values, [*[None] * before, numbers]), count


def _fill(build: Builder, values: fx.Node, shape: list[Size]) -> Spelled:
    node = build.origin
    base, (mask, dim) = node.all_input_nodes[0], sole_mask(node)
    ndim = value(mask).dim()
    values = build.reshape(values, [*shape[:dim], *[1] * ndim, *shape[dim + 1 :]])
    if accumulates(node):
        values = build.call(aten.add.Tensor, base, values)
    if in_backward(node):
        mask = build.saved_mask(build.scan(mask), value(mask).shape)
    for _ in range(value(base).dim() - dim - ndim):
        mask = build.call(aten.unsqueeze.default, mask, -1)
    result = build.call(aten.where.self, build.cast(mask, torch.bool), values, base)
    how = "it writes the same to every selected place, so it is a where"
    return Spelled(result, build.laid_out(result, value(node).stride()), how, "removed")
