"""The calls that need only some rows of a tensor, and how each takes those rows alone."""

from __future__ import annotations

import inspect
import math
from collections.abc import Hashable, Iterator
from typing import TYPE_CHECKING, Any

import torch
import torch.nn.functional as F
from torch import Tensor, fx

from nzpass._torch.nodes import named_arguments, spelling
from nzpass._torch.symbols import expression, is_data_dependent, typical_size, upper_bound
from nzpass.graph.notes import fake_of, notes
from nzpass.graph.sizes import Size, broadcast_shape, broadcasts_to, same_shape, same_size, value
from nzpass.rows.places import Column, Demand, whole
from nzpass.sites import dtensor_dispatch
from nzpass.sites.masked_select import masked_select

if TYPE_CHECKING:
    from nzpass.passes.upstream.emission import Emitter

aten = torch.ops.aten
_REDUCTIONS = "none", "mean", "sum"
_LOSSES = {"cross_entropy": aten.cross_entropy_loss.default, "nll_loss": aten.nll_loss_nd.default}
_CASTS_AND_VIEWS = {
    *("to", "type", "type_as", "float", "double", "half", "bfloat16", "int", "long", "_to_copy"),
    *("unsqueeze", "view", "reshape", "expand", "expand_as", "getitem"),
}


class Use:
    """`node` needs some places of the dimensions `dims` of `source`.

    Uses with one `key` need the same places, unless their `selectors` are written to in between.
    """

    selectors: list[fx.Node]
    name = ""  # of the site that the use becomes, if it was none
    density: float | None = None  # the share of the rows that are needed, if that is known

    def __init__(self, node: fx.Node, source: fx.Node, dims: list[int], key: Hashable) -> None:
        self.node, self.source, self.dims = node, source, dims
        self.key, self.shape = (key, notes(node).tracking), fake_of(source).shape
        columns = {d: Column(n, expression(self.shape[d])) for n, d in enumerate(dims)}
        places = (whole(columns[d]) if d in dims else () for d in range(len(self.shape)))
        self.demand = Demand(tuple(places))

    def select(self, emit: Emitter) -> None:
        """Gives the emitter the selection, at each use in turn."""
        raise NotImplementedError

    def finish(self, emit: Emitter, rows: fx.Node) -> None:
        """Rewrites the use, given the source's selected rows along a first dimension."""
        raise NotImplementedError


class Subscript(Use):
    """`y[mask]`, and `masked_select` with a mask of the source's shape."""

    def __init__(self, node: fx.Node, source: fx.Node, mask: fx.Node, dim: int) -> None:
        self.mask, self.selectors, self.count = mask, [mask], fake_of(node).shape[dim]
        key = notes(node).mask or (mask, expression(self.count))
        super().__init__(node, source, list(range(dim, dim + fake_of(mask).dim())), key)

    def select(self, emit: Emitter) -> None:
        emit.select(self.mask, self.count)

    def finish(self, emit: Emitter, rows: fx.Node) -> None:
        emit.replace(emit.moved(rows, 0, self.dims[0]))


class Gather(Use):
    """`y[ids]` and `index_select`, with fewer indices than there are rows."""

    def __init__(self, node: fx.Node, source: fx.Node, ids: list[fx.Node], dim: int) -> None:
        self.selectors, self.wraps = ids, "index_select" not in name_of(node)
        sizes = fake_of(source).shape[dim : dim + len(ids)]
        key = *ids, *map(expression, sizes), self.wraps
        super().__init__(node, source, list(range(dim, dim + len(ids))), key)
        self.indexed = _common_shape(ids) or []
        count, rows = math.prod(self.indexed), math.prod(sizes)
        most, rows = upper_bound(count), typical_size(rows) or 0
        # Indices of a data-dependent number are like a mask, if they are no more than the rows.
        like_a_mask = is_data_dependent(count) and most is not None and most <= rows
        self.density = None if like_a_mask else most / rows if most is not None and rows else 1

    def select(self, emit: Emitter) -> None:
        ids = [emit.build.broadcast(each, self.indexed) for each in self.selectors]
        emit.select_by(ids, [self.shape[d] for d in self.dims], self.wraps)

    def finish(self, emit: Emitter, rows: fx.Node) -> None:
        shape, rank = self.indexed, len(self.indexed)
        rows = emit.build.reshape(rows, [*shape, *value(rows).shape[1:]])
        others = list(range(rank, value(rows).dim()))
        order = [*others[: self.dims[0]], *range(rank), *others[self.dims[0] :]]
        emit.replace(emit.build.permute(rows, order))


class Masked(Use):
    """A `where`, `masked_fill` or product, which takes `source` only where `mask` is `wanted`."""

    def __init__(self, node: fx.Node, source: fx.Node, mask: fx.Node, wanted: bool) -> None:
        self.mask, self.wanted, self.name = mask, wanted, name_of(node)
        fake, spare = fake_of(mask), fake_of(source).dim() - fake_of(mask).dim()
        varies = [not (same_size(n, 1) or same_size(t, 0)) for n, t in _layout(fake)]
        self.own_dims = [dim for dim, is_own in enumerate(varies) if is_own]
        self.selectors, key = [mask], (mask, wanted, self.name == "mul")
        super().__init__(node, source, [dim + spare for dim in self.own_dims], key)

    def select(self, emit: Emitter) -> None:
        if not emit.columns:
            mask, call = self.mask, emit.build.call
            for dim in reversed(range(value(mask).dim())):
                mask = mask if dim in self.own_dims else call(aten.select.int, mask, dim, 0)
            if not self.wanted or value(mask).dtype != torch.bool:
                mask = call(aten.ne.Scalar if self.wanted else aten.eq.Scalar, mask, 0)
            emit.select(mask)

    def finish(self, emit: Emitter, rows: fx.Node) -> None:
        """The call stays, and gets zeros in the rows that it does not take."""
        new = emit.like(emit.scattered(rows, self.shape, self.dims), self.source)
        self.node.replace_input_with(self.source, new)


class Broadcast(Masked):
    """`masked_select` or `y[mask]`, with a mask that is the same along the last dimensions."""

    def finish(self, emit: Emitter, rows: fx.Node) -> None:
        every = emit.build.full(value(rows).shape, True, torch.bool, rows)
        emit.replace(emit.site(aten.index.Tensor, (rows, [every]), fake_of(self.node)))


class Loss(Use):
    """`cross_entropy` and `nll_loss`, which leave out each row whose label is `ignore_index`."""

    def __init__(self, node: fx.Node, name: str, given: dict[str, Any]) -> None:
        self.name, self.given, self.labels = name, given, given["target"]
        self.selectors, key = [self.labels], (self.labels, given["ignore_index"])
        dims = [0, *range(2, fake_of(given["self"]).dim())]
        super().__init__(node, given["self"], dims, key)

    def select(self, emit: Emitter) -> None:
        if not emit.columns:
            emit.select(emit.build.call(aten.ne.Scalar, self.labels, self.given["ignore_index"]))

    def finish(self, emit: Emitter, rows: fx.Node) -> None:
        places = tuple(self.demand.places[dim] for dim in self.dims)
        dims = list(range(len(places)))
        labels = emit.flat(emit.gathered(self.labels, Demand(places)), Demand(places), dims)
        with emit.as_at_the_use():
            loss = emit.build.call(_LOSSES[self.name], rows, labels, *list(self.given.values())[2:])
        if _REDUCTIONS[self.given["reduction"]] == "none":
            loss = emit.scattered(loss, value(self.labels).shape, dims)
        emit.replace(loss)


def name_of(node: fx.Node) -> str:
    """What a node of Dynamo's graph or of an exported one calls, if that is torch's own."""
    if node.target is masked_select or node.target in dtensor_dispatch.SHARDED.values():
        return str(node.target.__name__).removeprefix("sharded_")  # type: ignore[union-attr]
    if getattr(node.target, "namespace", "") == "aten":
        return str(node.target.__name__).partition(".")[0]  # type: ignore[union-attr]
    builtin = getattr(node.target, "__module__", "") == "torch._C._nn"
    return spelling(node) or (node.target.__name__ if builtin else "")  # type: ignore[union-attr]


def _layout(fake: Tensor) -> Iterator[tuple[Any, Any]]:
    return zip(fake.shape, getattr(fake, "_local_tensor", fake).stride(), strict=True)


def _is_written(node: fx.Node) -> bool:
    return getattr(fake_of(node), "is_inference", bool)() or fake_of(node)._version != 0


def _is_tensor(node: Any, *dtypes: torch.dtype) -> bool:
    fake = fake_of(node) if isinstance(node, fx.Node) else None
    return isinstance(fake, Tensor) and fake.dim() > 0 and (not dtypes or fake.dtype in dtypes)


def _bound(node: fx.Node, *names: str) -> list[Any]:
    given = dict(zip(names, node.args, strict=False)) | dict(node.kwargs)
    return [None if "out" in given else given.get(name) for name in names]


def _subscript(node: fx.Node, source: fx.Node, parts: list[Any]) -> Use | None:
    """`parts` has None for each dimension that is taken whole, and may have an ellipsis."""
    used = [n for n, part in enumerate(parts) if part is not None and part is not Ellipsis]
    indices = [parts[n] for n in used]
    if not (used and all(map(_is_tensor, indices))) or used[-1] - used[0] >= len(used):
        return None
    fakes, shape = list(map(fake_of, indices)), fake_of(source).shape
    is_mask = len(fakes) == 1 and fakes[0].dtype == torch.bool
    covered, dim = fakes[0].dim() if is_mask else len(fakes), used[0]
    if Ellipsis in parts[:dim]:
        dim = len(shape) - covered - (len(parts) - 1 - used[-1])
    if is_mask and same_shape(fakes[0].shape, shape[dim : dim + covered]):
        if covered == len(shape) and len(indices[0].users) == 1:
            return _selecting(node, source, indices[0])
        return Subscript(node, source, indices[0], dim)
    integers = all(fake.dtype in (torch.int32, torch.int64) for fake in fakes)
    return Gather(node, source, indices, dim) if integers and _common_shape(indices) else None


def _common_shape(indices: list[fx.Node]) -> list[Size] | None:
    shape: list[Size] | None = []
    for index in indices:
        shape = None if shape is None else broadcast_shape(shape, fake_of(index).shape)
    return shape


def _selecting(node: fx.Node, source: fx.Node, mask: fx.Node) -> Use | None:
    """The use of a mask that picks single elements."""
    shape = fake_of(source).shape
    if not broadcasts_to(fake_of(mask).shape, shape):
        return None
    use = Broadcast(node, source, mask, True)
    leading = [dim for dim in range(max(use.dims, default=0)) if dim not in use.dims]
    short = max(use.dims, default=0) < len(shape) - 1
    if short and all(same_size(shape[dim], 1) for dim in leading):
        return use if len(mask.users) == 1 or not same_shape(fake_of(mask).shape, shape) else None
    return Subscript(node, source, mask, 0) if same_shape(fake_of(mask).shape, shape) else None


def _loss(node: fx.Node, name: str) -> Use | None:
    op = _LOSSES[name]
    if node.target in (F.cross_entropy, F.nll_loss):
        bound = inspect.signature(node.target).bind(*node.args, **node.kwargs)  # type: ignore[arg-type]
        bound.apply_defaults()
        given = dict(bound.arguments)
        if (given.pop("size_average"), given.pop("reduce")) != (None, None):
            return None
        given |= {"self": given.pop("input"), "reduction": _REDUCTIONS.index(given["reduction"])}
        given = named_arguments(op, (), given)
    else:
        given = named_arguments(op, node.args, node.kwargs)
    if not (_is_tensor(given["self"]) and _is_tensor(given["target"], torch.int64)):
        return None
    shape, labels = fake_of(given["self"]).shape, fake_of(given["target"]).shape
    fits = len(shape) > 1 and same_shape([shape[0], *shape[2:]], labels)
    return Loss(node, name, given) if fits else None


def is_made_of_bools(node: Any) -> bool:
    if not _is_tensor(node):
        return False
    converts = name_of(node) in _CASTS_AND_VIEWS and node.args and not _is_written(node)
    converts = converts and not any(
        isinstance(a, torch.dtype) and name_of(node) == "view" for a in node.args
    )
    return fake_of(node).dtype == torch.bool or bool(converts and is_made_of_bools(node.args[0]))


def _masked(node: fx.Node, source: Any, mask: Any, wanted: bool) -> Use | None:
    fits = _is_tensor(source) and _is_tensor(mask) and source is not mask
    once = [*node.args, *node.kwargs.values()].count(source) == 1
    if fits and once and broadcasts_to(fake_of(mask).shape, fake_of(source).shape):
        return Masked(node, source, mask, wanted)
    return None


def uses_at(node: fx.Node) -> list[Use]:
    """A product with a mask is among them, although it keeps a NaN in a row that is masked."""
    name, found = name_of(node) if node.op.startswith("call") else "", list[Use | None]()
    if name in ("getitem", "index") and _is_tensor(node.args[0]):
        key = node.args[1]
        parts = list(key) if isinstance(key, tuple) or name == "index" else [key]  # type: ignore[arg-type]
        if name == "index" or not any(part is None for part in parts):
            parts = [None if isinstance(p, slice) and p == slice(None) else p for p in parts]
            found = [_subscript(node, node.all_input_nodes[0], parts)]
    elif name == "index_select":
        source, dim, index = _bound(node, "input", "dim", "index")
        if _is_tensor(source) and isinstance(dim, int):
            found = [_subscript(node, source, [*[None] * (dim % fake_of(source).dim()), index])]
    elif name == "masked_select":
        source, mask = _bound(node, "input", "mask")
        found = (
            [_selecting(node, source, mask)]
            if _is_tensor(source) and _is_tensor(mask, torch.bool)
            else []
        )
    elif name == "where":
        names = ("input", "condition") if node.op == "call_method" else ("condition", "input")
        given = dict(zip((*names, "other"), _bound(node, *names, "other"), strict=True))
        found = [
            _masked(node, given[n], given["condition"], n == "input") for n in ("input", "other")
        ]
    elif name in ("masked_fill", "masked_fill_"):
        found = [_masked(node, *_bound(node, "input", "mask"), False)]  # type: ignore[call-arg]
    elif name == "mul" and len(node.args) == 2 and not node.kwargs:
        pairs = (node.args, node.args[::-1])
        found = [_masked(node, a, b, True) for a, b in pairs if is_made_of_bools(b)]
    elif name.removesuffix("_loss").removesuffix("_nd") in ("cross_entropy", "nll", "nll_loss"):
        found = [_loss(node, "cross_entropy" if "cross" in name else "nll_loss")]
    return [use for use in found if use and use.demand.dims]
