"""How the dimensions of an op's results come from those of its operands, as in an einsum.

Each dimension gets a label, its *axis*. An axis with no role is *kept*: what a result holds at one
place of it depends only on what the operands hold at that place.
"""

import enum
import math
from collections.abc import Callable, Hashable, Sequence
from dataclasses import dataclass, field
from typing import Any

import torch
from torch import Tensor

from nzpass.graph.sizes import same_size

Axes = Sequence[Hashable]


class Role(enum.Enum):
    REDUCED = enum.auto()
    CONTRACTED = enum.auto()  # a result that lacks the axis sums products over it
    INDEXED = enum.auto()  # an operand holds places of it
    SCATTERED = enum.auto()  # each of its places writes where an index says
    ORDERED = enum.auto()  # any other use, as by a scan, a sort or a slice


@dataclass
class Flow:
    operands: Sequence[Axes]  # for each tensor among the arguments, in the schema's order
    results: Sequence[Axes]
    roles: dict[Hashable, Role] = field(default_factory=dict)
    broadcasts: bool = False  # whether an operand's size of 1 stands for every place
    # Under the number of each operand that is an index, the first operand's dimension for it.
    indices: dict[int, int] = field(default_factory=dict)


@dataclass
class Call:
    given: dict[str, Any]  # fake or real values, by their names in the schema
    tensors: list[Tensor]
    results: list[Tensor]

    @property
    def rank(self) -> int:
        return max(tensor.dim() for tensor in (*self.tensors, *self.results))

    def dims(self) -> list[int]:
        """The dimensions that the arguments name, or all of them if they name none."""
        named = self.given.get("dim", self.given.get("dims"))
        named = [named] if isinstance(named, int) else named or range(self.rank)
        return sorted({dim % max(self.rank, 1) for dim in named})


FlowRule = Callable[[Call], Flow | None]


def _last(axes: Axes, tensor: Tensor) -> Axes:
    return axes[len(axes) - tensor.dim() :]


def pointwise(call: Call, mixed: Sequence[int] = (), role: Role = Role.ORDERED) -> Flow:
    """Operands broadcast to the results, but for the dimensions that are `mixed`."""
    axes = range(call.rank)
    operands, results = ([_last(axes, t) for t in each] for each in (call.tensors, call.results))
    return Flow(operands, results, dict.fromkeys(mixed, role), broadcasts=True)


def loss(call: Call) -> Flow:
    return pointwise(call, range(call.rank) if call.given["reduction"] else (), Role.REDUCED)


def factory(call: Call) -> Flow:
    """A tensor among the arguments gives only its dtype and device."""
    return Flow([()] * len(call.tensors), [range(call.results[0].dim())])


def opaque(call: Call) -> Flow:
    return pointwise(call, range(call.rank))


def along(call: Call, role: Role = Role.ORDERED, dims: Sequence[int] | None = None) -> Flow:
    """The op works along the dimensions that it names, which a tensor of lower rank lacks."""
    every, dims = range(call.rank), call.dims() if dims is None else dims
    others = [dim for dim in every if dim not in dims]
    operands, results = (
        [others if t.dim() == len(others) else every if t.dim() == call.rank else () for t in each]
        for each in (call.tensors, call.results)
    )
    return Flow(operands, results, dict.fromkeys(dims, role))


def reduction(call: Call) -> Flow:
    return along(call, Role.REDUCED)


def truth(call: Call) -> Flow:
    """`any` and `all` take an empty list for no dimension, where a sum takes it for all."""
    return pointwise(call) if call.given.get("dim") in ([], ()) else reduction(call)


def sliced(call: Call) -> Flow:
    start, end, step = (call.given[name] for name in ("start", "end", "step"))
    whole = start is None or same_size(start, 0), end is None or same_size(end, 2**63 - 1)
    return pointwise(call) if all(whole) and same_size(step, 1) else along(call)


def squeezed(call: Call) -> Flow:
    (source,), dims = call.tensors, call.dims()
    left = [d for d, size in enumerate(source.shape) if d not in dims or not same_size(size, 1)]
    left = left if len(left) < source.dim() > call.results[0].dim() else list(range(source.dim()))
    return Flow([range(source.dim())], [left], dict.fromkeys(dims, Role.ORDERED))


def permuted(call: Call) -> Flow:
    rank, given = call.rank, call.given
    order = [dim % rank for dim in given.get("dims", range(rank))]
    if rank > 1 and "dims" not in given:
        a, b = given.get("dim0", 0), given.get("dim1", 1)
        order[a], order[b] = order[b], order[a]
    return Flow([range(rank)], [order])


def reshaped(call: Call) -> Flow:
    """A dimension is kept if it has its size, and as many places before it, in both shapes."""
    (before,), (after,) = ([t.shape for t in each] for each in (call.tensors, call.results))

    def old(new: int) -> int | None:
        place = after[new], math.prod(after[:new])
        sizes = enumerate((size, math.prod(before[:d])) for d, size in enumerate(before))
        same = (d for d, other in sizes if all(map(same_size, place, other)))
        return None if same_size(after[new], 1) else next(same, None)

    axes = [-1 - d if old(d) is None else old(d) for d in range(len(after))]
    merged = {*axes}.symmetric_difference(range(len(before)))
    return Flow([range(len(before))], [axes], dict.fromkeys(merged, Role.ORDERED))


def padded(call: Call) -> Flow:
    amounts = enumerate(call.given["pad"])
    return pointwise(call, [call.rank - 1 - n // 2 for n, by in amounts if not same_size(by, 0)])


def repeated(call: Call) -> Flow:
    return pointwise(
        call, [d for d, by in enumerate(call.given["repeats"]) if not same_size(by, 1)]
    )


def normalized(call: Call) -> Flow:
    return pointwise(call, range(call.rank)[-len(call.given["normalized_shape"]) :])


def membership(call: Call) -> Flow:
    elements, *members = (t.dim() for t in call.tensors)
    searched = range(-sum(members), 0)
    operands = [range(elements), *[searched] * len(members)]
    return Flow(operands, operands[:1], dict.fromkeys(searched, Role.ORDERED))


def product(call: Call) -> Flow:
    """The flow of a product of matrices, vectors or batches, after any tensor that is added."""
    *added, left, right = call.tensors
    own = ["row"] * (left.dim() > 1), ["column"] * (right.dim() > 1)
    batches = [range(min(2 - t.dim(), 0), 0) for t in (left, right)]
    result = [*max(batches, key=len), *own[0], *own[1]]
    factors = [*batches[0], *own[0], "inner"], [*batches[1], "inner", *own[1]]
    operands = [*(_last(result, t) for t in added), *factors]
    return Flow(operands, [result], {"inner": Role.CONTRACTED}, broadcasts=True)


def linear(call: Call) -> Flow:
    input, weight, *bias = call.tensors
    rows, column = range(input.dim() - 1), ["column"] * (weight.dim() - 1)
    result = [*rows, *column]
    operands = [[*rows, "inner"], [*column, "inner"], *(_last(result, t) for t in bias)]
    return Flow(operands, [result], {"inner": Role.CONTRACTED}, broadcasts=True)


def convolution(call: Call) -> Flow:
    """Only the batch is kept. The backward also sums over it, for the weight and the bias."""
    batched, backward = ["batch", *range(1, call.rank)], "grad_output" in call.given
    own = [range(-tensor.dim(), 0) for tensor in call.tensors[1 + backward :]]
    gives_batch = not backward or call.given["output_mask"][0]
    results: list[Axes] = [range(-tensor.dim(), 0) for tensor in call.results]
    results[:gives_batch] = [batched] * gives_batch
    roles: dict[Hashable, Role] = dict.fromkeys(range(-call.rank, call.rank), Role.ORDERED)
    roles |= {"batch": Role.CONTRACTED} if backward else {}
    return Flow([*[batched] * (1 + backward), *own], results, roles)


def _subscript(call: Call, indices: Sequence[Any], first: int) -> tuple[Flow, Axes] | None:
    """The flow of `source[indices]`, whose first index is operand `first`, and the new axes."""
    places = [dim for dim, index in enumerate(indices) if index is not None]
    if not places or any(indices[dim].dtype in (torch.bool, torch.uint8) for dim in places):
        return None
    source, new = range(call.tensors[0].dim()), range(-max(indices[d].dim() for d in places), 0)
    others = [dim for dim in source if dim not in places]
    at = places[0] if places[-1] - places[0] == len(places) - 1 else 0
    result = [*others[:at], *new, *others[at:]]
    operands = [source, *(_last(result, tensor) for tensor in call.tensors[1:first])]
    operands += [_last(new, indices[dim]) for dim in places]
    operands += [_last(result, tensor) for tensor in call.tensors[len(operands) :]]
    roles: dict[Hashable, Role] = dict.fromkeys(places, Role.INDEXED)
    return Flow(operands, [result], roles, True, dict(enumerate(places, first))), new


def index(call: Call) -> Flow | None:
    found = _subscript(call, call.given["indices"], 1 + ("mask" in call.given))
    return found and found[0]


def index_put(call: Call) -> Flow | None:
    if not (found := _subscript(call, call.given["indices"], 1 + ("mask" in call.given))):
        return None
    flow, new = found
    flow.results, flow.roles = flow.operands[:1], flow.roles | dict.fromkeys(new, Role.SCATTERED)
    return flow


def gather(call: Call) -> Flow | None:
    """The index has every dimension of the source, or is a vector for the one that is indexed."""
    (source, index, *written), dims = call.tensors, call.dims()
    if not source.dim() or not index.dim():
        return None
    axes = ["new" if dim in dims else dim for dim in range(source.dim())]
    operands = [range(source.dim()), axes if index.dim() > 1 else ["new"], *[axes] * len(written)]
    return Flow(operands, [axes], {dims[0]: Role.INDEXED}, indices={1: dims[0]})


def scatter(call: Call) -> Flow | None:
    if flow := gather(call):
        flow.results, flow.roles["new"] = flow.operands[:1], Role.SCATTERED
    return flow


def embedding(call: Call) -> Flow | None:
    """With either of its options, the gradient shows how many rows were looked up."""
    counts = call.given["scale_grad_by_freq"] or call.given["sparse"]
    found = None if counts else _subscript(call, call.tensors[1:], 1)
    return found and found[0]


def nll_loss(call: Call) -> Flow:
    scores, target, *weights = call.tensors
    classes = min(scores.dim() - 1, 1)
    rows = [dim for dim in range(scores.dim()) if dim != classes]
    roles: dict[Hashable, Role] = {classes: Role.INDEXED}
    roles |= dict.fromkeys(rows if call.given["reduction"] else (), Role.REDUCED)
    operands = [range(scores.dim()), rows[: target.dim()], *[[classes]] * len(weights)]
    return Flow(operands, [rows[: call.results[0].dim()], ()], roles, indices={1: classes})
