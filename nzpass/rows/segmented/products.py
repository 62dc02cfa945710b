"""Matrix products, of which each factor is fixed, is a round's own, or has a group's rows."""

from __future__ import annotations

from typing import TYPE_CHECKING, Any

import torch
from torch import Tensor, fx

from nzpass import ops
from nzpass.graph import markers
from nzpass.graph.sizes import same_size, value
from nzpass.ops.predicate import HALF_DTYPES
from nzpass.rows.segmented.values import Rounds
from nzpass.rows.table import operands_of, operation

if TYPE_CHECKING:
    from nzpass.rows.segmented.layout import Segmented

aten = torch.ops.aten
_PRODUCTS = aten.mm.default, aten.addmm.default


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


def read_in_place(layout: Segmented, lookup: fx.Node, weights: Tensor, place: Rounds) -> bool:
    """Has products read `weights[place]` where it lies, if nothing else uses that matrix.

    Only on a GPU in half precision are they faster at once than round by round, at any size.
    """
    if not (weights.is_cuda and weights.dim() == 3 and weights.dtype in HALF_DTYPES):
        return False
    found, pending = {}, [(lookup, weights)]
    while pending:
        node, matrices = pending.pop()
        found[node] = matrices, place
        for use in node.users:
            swaps = use.target is aten.permute.default and use.args[1] == [1, 0]
            if use.target is markers.result and not use.args[2]:
                pending += [(use, matrices)] * (use.args[0] == [node])
            elif use.target is aten.alias.default:
                pending.append((use, matrices))
            elif use.target is aten.t.default or swaps:
                pending.append((use, matrices.mT))
            elif use.target not in _PRODUCTS or node in use.args[:-1]:
                return False
    layout.lookups |= found
    return True


def _by_lookup(layout: Segmented, left: Any, right: fx.Node) -> Tensor | None:
    """A group's rows times such a matrix. The rounds have to take the matrices in their order."""
    if right not in layout.lookups:
        return None
    if not (isinstance(left, Rounds) and left.segments and left.dim == 0 and left.data.dim() == 3):
        raise layout.refuse("it would copy a large matrix for each round")
    (weights, place), numbers = layout.lookups[right], layout.scope.numbers
    index = layout.scope.narrowed(place).data.long() % weights.shape[0]
    layout.require(index >= index[(numbers - 1).clamp(min=0)])
    left.segments.require_order()
    ends = index.new_zeros(weights.shape[0]).index_add(0, index, left.segments.counts).cumsum(0)
    return ops.GROUPED_MM(left.data[:, 0], weights, ends)[:, None]  # type: ignore[no-any-return]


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
