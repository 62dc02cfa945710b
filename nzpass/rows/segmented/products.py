"""Matrix products, of which each factor is fixed, is a round's own, or has a group's rows."""

from __future__ import annotations

from typing import TYPE_CHECKING, Any

import torch
from torch import Tensor, fx

from nzpass import ops
from nzpass._torch.nodes import OpOverload
from nzpass.graph.sizes import same_size, value
from nzpass.ops.predicate import HALF_DTYPES
from nzpass.rows.segmented.values import Rounds
from nzpass.rows.table import operands_of, operation

if TYPE_CHECKING:
    from nzpass.rows.segmented.layout import Segmented

aten = torch.ops.aten


def product(layout: Segmented, node: fx.Node) -> Rounds:
    name, given, fake = operation(node), layout.arguments(), value(node)
    if name == "bmm" and same_size(fake.shape[0], 1):  # as `einsum` writes a plain product
        factors = (_only(layout.tensor(each)) for each in operands_of(node))
        return layout.wrapped(_multiplied(layout, *factors)[:, None], fake, layout.domain())
    if name not in ("mm", "mv", "dot", "addmm", "addmv") or (
        given.get("beta", 1),
        given.get("alpha", 1),
    ) != (1, 1):
        raise layout.refuse(f"nzpass has no rule for {name} in all rounds at once")
    *added, left, right = map(layout.tensor, operands_of(node))
    segments = layout.domain()
    data = _by_lookup(layout, left, operands_of(node)[-1])
    data = _multiplied(layout, _matrix(left, 0), _matrix(right, 1)) if data is None else data
    data = data.reshape(layout.shape(fake, segments)) if fake.dim() < 2 else data
    for bias in added:
        data = data + (
            layout.lifted(bias, segments, fake.dim()) if isinstance(bias, Rounds) else bias
        )
    return layout.wrapped(data, fake, segments)


def reads_in_place(lookup: fx.Node) -> bool:
    """Whether only products use `weights[k]`, and are faster at once however large it is.

    That holds on a GPU in half precision. They then read `weights` itself, and nothing is copied.
    """

    def is_factor(node: fx.Node) -> bool:
        uses = [use for use in node.users if isinstance(use.target, OpOverload)]
        return all(
            is_factor(use)
            if use.target is aten.t.default
            else use.target in (aten.mm.default, aten.addmm.default) and node not in use.args[:-1]
            for use in uses
        )

    fake = value(lookup)
    return fake.is_cuda and fake.dim() == 2 and fake.dtype in HALF_DTYPES and is_factor(lookup)


def _by_lookup(layout: Segmented, left: Any, right: fx.Node) -> Tensor | None:
    """A group's rows times such a matrix. The rounds have to take the matrices in their order."""
    flips = 0
    while right.target is aten.t.default:
        right, flips = right.all_input_nodes[0], flips + 1
    has_rows = isinstance(left, Rounds) and left.dim == 0 and left.data.dim() == 3
    if right not in layout.lookups or not has_rows:
        return None
    (weights, place), numbers = layout.lookups[right], layout.scope.numbers
    index = layout.scope.narrowed(place).data.long() % weights.shape[0]
    layout.require(index >= index[(numbers - 1).clamp(min=0)])
    left.segments.require_order()
    ends = index.new_zeros(weights.shape[0]).index_add(0, index, left.segments.counts).cumsum(0)
    return ops.GROUPED_MM(left.data[:, 0], weights.mT if flips % 2 else weights, ends)[:, None]  # type: ignore[no-any-return]


def _only(batch: Any) -> Any:
    if not isinstance(batch, Rounds):
        return batch[0]
    return Rounds(batch.data[:, 0], batch.scope, batch.segments, batch.dim and batch.dim - 1)


def _matrix(factor: Any, new: int) -> Any:
    """A vector as a row, if `new` is 0, or as a column."""
    if not isinstance(factor, Rounds):
        return factor.unsqueeze(new) if factor.dim() == 1 else factor
    if factor.data.dim() == 3:
        return factor
    dim = None if factor.dim is None else 1 - new
    return Rounds(factor.data.unsqueeze(1 + new), factor.scope, factor.segments, dim)


def _transposed(factor: Any) -> Any:
    if not isinstance(factor, Rounds):
        return factor.mT
    return Rounds(
        factor.data.mT,
        factor.scope,
        factor.segments,
        None if factor.dim is None else 1 - factor.dim,
    )


def _multiplied(layout: Segmented, left: Any, right: Any) -> Tensor:
    dims = [
        getattr(factor, "dim", None) if isinstance(factor, Rounds) else None
        for factor in (left, right)
    ]
    if not isinstance(left, Rounds) and not isinstance(right, Rounds):
        return layout.lifted(left @ right, None)
    if not isinstance(left, Rounds) or (dims == [None, 1]):
        return _multiplied(layout, _transposed(right), _transposed(left)).mT
    lead, rows, inner = left.data.shape
    if not isinstance(right, Rounds):
        return torch.mm(left.data.reshape(lead * rows, inner), right).view(
            lead, rows, right.shape[1]
        )
    if dims == [0, None]:
        return ops.GROUPED_MM(left.data[:, 0], right.data, left.segments.ends)[:, None]  # type: ignore[union-attr, no-any-return]
    if dims == [1, 0]:
        return ops.GROUPED_OUTER(left.data[:, :, 0], right.data[:, 0], left.segments.ends)  # type: ignore[union-attr, no-any-return]
    if dims != [None, None]:
        raise layout.refuse("it pairs each row of a group with the others")
    return torch.bmm(left.data, right.data)
