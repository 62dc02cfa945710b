"""The writes of a loop. Those to a tensor from outside are done at its end, for all rounds at once.

That is eager's meaning if no round reads or writes what another writes, or if they only add.
"""

from __future__ import annotations

import math
from collections import Counter, defaultdict
from collections.abc import Callable, Hashable
from dataclasses import dataclass, replace
from typing import TYPE_CHECKING, Any

import torch
from torch import Tensor, fx

from nzpass._torch.fakes import tree_leaves
from nzpass._torch.nodes import label
from nzpass._torch.symbols import expression
from nzpass.graph.indices import is_mask
from nzpass.graph.sizes import value
from nzpass.graph.values import is_view
from nzpass.rows import table
from nzpass.rows.segmented import batching, grouping, indexing, ordered
from nzpass.rows.segmented.values import KeyMask, Place, Rounds, Scope, Segments, Target
from nzpass.rows.table import Kind

if TYPE_CHECKING:
    from nzpass.rows.segmented.layout import Segmented

aten = torch.ops.aten
_ADDS = "only adds"
_CARRIED = "it reads or writes what another round may have written"


@dataclass
class Pending:
    """`target[index] + added`, of which the first part is not known, so it can only be stored."""

    key: Hashable
    added: Any = None


@dataclass
class _Claim:
    scope: Scope
    places: Tensor
    rounds: Tensor
    size: Any
    is_apart: bool


class Writes:
    def __init__(self, layout: Segmented) -> None:
        self.layout, self.deferred = layout, list[Callable[[], Any]]()
        self.updates = 0  # how many values have been written to
        self._counts = Counter[Hashable]()
        self._families: dict[Hashable, Hashable] = {}  # by what the rounds share each storage out
        self._claims = defaultdict[Hashable, list[_Claim]](list)
        self._tracked = defaultdict[Hashable, list[Scope]](list)  # of the writes with a gradient

    def check(self) -> None:
        """Requires that no two rounds meet at a place, and that a tracked target is written to."""
        layout = self.layout
        for claims in self._claims.values():
            if len({each.scope for each in claims}) > 1 or not all(c.is_apart for c in claims):
                owners = layout.full([claims[0].size], -1, torch.int64)
                for each in claims:
                    owners = owners.index_put([each.places], each.rounds)
                for each in claims:
                    layout.require(owners[each.places] == each.rounds)
        for scopes in self._tracked.values():
            layout.require(layout.full([], sum(each.size for each in scopes), torch.int64) > 0)

    def _claim(
        self, target: Target, dim: int, places: list[Tensor], segments: Segments | None
    ) -> None:
        """Notes whose some places are. Within one arm, those of key masks are known to be apart."""
        scope, sizes, flat = (
            self.layout.scope,
            target.tensor.shape[dim : dim + len(places)],
            places[0],
        )
        for size, place in zip(sizes[1:], places[1:], strict=True):
            flat = flat * size + place
        rounds = scope.rounds[segments.groups] if segments else scope.rounds
        self._claims[target.storage].append(
            _Claim(scope, flat, rounds, math.prod(sizes), bool(segments))
        )

    def require_current(self, found: Rounds) -> None:
        if found.place and found.place.writes != self._counts[found.place.storage]:
            raise self.layout.refuse("it reads a view of a tensor that it has written to since")

    def _join(self, target: Target, family: Hashable, reads: bool = False) -> None:
        stale = reads and self._counts[target.storage]
        if stale or self._families.setdefault(target.storage, family) != family:
            raise self.layout.refuse(_CARRIED)

    def _family(self, old: fx.Node, dim: int, index: Hashable) -> Hashable:
        """Views of one tensor share it out alike if they have that dimension in common."""
        fake = value(old)
        return (
            index,
            id(self._root(old)),
            expression(fake.stride(dim)),
            expression(fake.storage_offset()),
        )

    def _root(self, node: fx.Node) -> Any:
        return (
            self._root(node.all_input_nodes[0])
            if is_view(node)
            else self.layout.values[node].tensor
        )

    def _defer(
        self,
        storage: Hashable,
        view: Callable[[], Tensor],
        places: list[Tensor],
        rows: Tensor,
        adds: bool = False,
    ) -> None:
        self._counts[storage] += 1
        rows = rows.to(places[0].device)  # a number that is assigned is traced on the CPU
        self.deferred.append(lambda: view().index_put_(tuple(places), rows, adds))
        if rows.requires_grad:  # with no round, eager's target would get no history
            self._tracked[storage].append(self.layout.scope)

    def read(self, node: fx.Node) -> Any:
        """What an op gives whose first operand the loop writes to, or else None."""
        layout, target = self.layout, self.layout.get(next(iter(node.args), None))
        if isinstance(target, Pending) and node.target is aten.add.Tensor and not node.kwargs:
            return self._added(target, node)
        if not isinstance(target, Target) or table.kind_of(node) is Kind.FILL:
            return None
        name, varies = (
            table.operation(node),
            any(layout.varies(value(n)) for n in node.all_input_nodes),
        )
        if is_view(node) and not varies:
            args, kwargs = fx.map_arg((node.args[1:], node.kwargs), layout.get)
            op: Any = node.target
            view = op(target.tensor, *args, **kwargs)  # type: ignore[misc, arg-type]
            anew = lambda: op(target.anew(), *args, **kwargs)  # type: ignore[misc, arg-type]  # noqa: E731
            return Target(view, target.storage, anew) if isinstance(view, Tensor) else None
        if name == "select":
            old, dim, index = layout.arguments().values()
            keys = layout.get(index)
            self._join(target, self._family(old, dim, layout.identity(keys)))
            places = indexing.inside(layout, keys.data, target.tensor.shape[dim], True)
            if layout.identity(keys) != layout.ROUND:
                self._claim(target, dim % target.tensor.dim(), [places], None)
            found = ordered.ALONG["select"](layout, node, target.tensor)
            found.data, count = found.data.clone(), self._counts[target.storage]
            found.place = Place(
                lambda: target.anew().movedim(dim, 0), places, target.storage, count
            )
            found.is_unknown = bool(self._counts[target.storage])
            return found
        if name == "index" and (address := self._address(node, target)):
            dim, index, family = address
            if family is None:
                return Pending(self._pending_key(target, dim, index))
            self._join(target, family, reads=True)
            self._claim(target, dim, *self._places(target, dim, index))
            if is_mask(index):
                return indexing.selected(
                    layout, target.tensor, indexing.selection(layout, index), dim
                )
            return indexing.gather(layout, node, target.tensor)
        return None

    def _pending_key(self, target: Target, dim: int, index: fx.Node) -> Hashable:
        places = self.layout.identity(self.layout.get(index))
        return id(target.tensor), dim, places, self._counts[target.storage]

    def _places(self, target: Target, dim: int, index: fx.Node) -> tuple[list[Tensor], Segments]:
        """The coordinates that a mask or a vector of indices names, and whose they are."""
        if is_mask(index):
            rows = indexing.selection(self.layout, index)
            return rows.places, rows.segments
        found, size = self.layout.get(index), target.tensor.shape[dim]
        return [indexing.inside(self.layout, found.data[:, 0], size, True)], found.segments

    def _added(self, pending: Pending, node: fx.Node) -> Pending:
        if pending.added is not None:
            raise self.layout.refuse(_CARRIED)
        return Pending(pending.key, self.layout.tensor(node.args[1]))

    def _address(self, node: fx.Node, target: Target) -> tuple[int, fx.Node, Hashable] | None:
        """The dimension and the one index of a subscript, and its family if rounds share no row."""
        used: Any = [(dim, index) for dim, index in enumerate(node.args[1]) if index is not None]  # type: ignore[arg-type]
        if len(used) != 1:
            return None
        ((dim, index),), old = used, node.all_input_nodes[0]
        found = self.layout.get(index)
        if isinstance(found, KeyMask) and found.lower and found.upper:
            return dim, index, self._family(old, dim, grouping.family(found))
        if (
            not isinstance(found, Rounds)
            or is_mask(index)
            or found.data.dim() != 2
            or not found.segments
        ):
            return None
        disjoint = isinstance(found.origin, tuple) and found.origin[0] == "rows"
        return dim, index, self._family(old, dim, found.origin[1]) if disjoint else None

    def note_views(self, node: fx.Node, found: Any) -> None:
        """A view of a value sees its writes. That of a place in a target is a place there too."""
        source = self.layout.values.get(next(iter(node.all_input_nodes), node))
        if not is_view(node) or isinstance(source, (tuple, list, Target)):
            return
        for view in (
            each for each in tree_leaves(found) if isinstance(each, Rounds) and each is not source
        ):
            view.is_shared = True
            if isinstance(source, Rounds):
                source.is_shared = True
                origin = source.origin if isinstance(source.origin, tuple) else ()
                if (
                    origin[:1] == ("rows",)
                    and table.kind_of(node) is not Kind.EXPAND
                    and view.segments is self.layout.get(node.args[0]).segments
                ):
                    view.origin = origin if view.data.dim() == 2 else None
                if source.place:
                    view.place = self._viewed(node, self.layout.get(node.args[0]).place)
                    view.is_unknown = source.is_unknown

    def _viewed(self, node: fx.Node, place: Place) -> Place:
        varies = any(self.layout.varies(value(each)) for each in node.all_input_nodes)
        known = table.operation(node) in ("select", "slice", "alias", "unsqueeze") and not varies
        base, op, (_, *given) = place.target, node.target, self.layout.arguments().values()
        args = fx.map_arg(given, self.layout.get) if known else []
        args = [args[0] + (args[0] >= 0), *args[1:]] if args else []  # type: ignore[operator, index]
        target = (lambda: op(base(), *args)) if base and known else None  # type: ignore[operator]
        return replace(place, target=target)

    def write(self, node: fx.Node) -> Any:
        layout, name = self.layout, label(node).removesuffix("_")
        target = layout.values.get(node.all_input_nodes[0])
        if isinstance(target, Pending) and node.target is aten.add_.Tensor and not node.kwargs:
            target.added = self._added(target, node).added
        elif isinstance(target, Target) and name in ("index_put", "index_add"):
            (self._put if name == "index_put" else self._index_add)(node, target)
        elif isinstance(target, Target) and name == "masked_fill":
            self._fill(node, target)
        elif not isinstance(target, Rounds) or table.kind_of(node) is not Kind.POINTWISE:
            raise layout.refuse(
                _CARRIED if isinstance(target, Target) else f"it writes with {name}"
            )
        else:
            self._update(node, target, name)
        return target

    def _update(self, node: fx.Node, target: Rounds, name: str) -> None:
        layout, overload = self.layout, node.target._overloadname  # type: ignore[union-attr]
        if not target.place and (target.is_shared or target.scope is not layout.scope):
            raise layout.refuse("it writes to a tensor that has a view, or from outside an `if`")
        if target.place and (target.place.target is None or target.scope is not layout.scope):
            raise layout.refuse("it writes through a view for which nzpass has no rule")
        layout.overwritten = node.all_input_nodes[0] if name in ("copy", "fill", "zero") else None
        new = batching.elementwise(
            layout, getattr(getattr(aten, name), overload, None), [value(node)]
        )
        layout.overwritten = None
        target.data, target.origin, target.is_unknown = new.data, None, False
        target.is_linear, target.source, self.updates = False, None, self.updates + 1
        if (place := target.place) and place.target:
            self._defer(place.storage, place.target, [place.index], new.data)
            place.writes = self._counts[place.storage]

    def _rows(
        self, values: Any, fake: Tensor, segments: Segments, dim: int, covered: int
    ) -> Tensor:
        """Values that broadcast to an indexed part of `fake`, with its rows first."""
        rank = fake.dim() - covered + 1
        if isinstance(values, Rounds) and values.segments:
            values = self.layout.aligned(values, segments)
        if (
            isinstance(values, Rounds)
            and values.segments
            and (values.dim or 0) + rank + 1 - values.data.dim() != dim
        ):
            raise self.layout.refuse("it pairs the rows of a group with another dimension")
        data = self.layout.lifted(values, segments, rank)
        if (
            data.dim() != rank + 1
            or not isinstance(data.shape[1 + dim], int)
            or data.shape[1 + dim] != 1
        ):
            raise self.layout.refuse("it writes a fixed number of values to each group")
        return data.select(1 + dim, 0).to(fake.dtype)

    def _store(
        self, target: Target, dim: int, places: list[Tensor], rows: Tensor, adds: bool
    ) -> None:
        dims = tuple(range(dim, dim + len(places))), tuple(range(len(places)))
        self._defer(target.storage, lambda: target.anew().movedim(*dims), places, rows, adds)

    def _put(self, node: fx.Node, target: Target) -> None:
        layout, given, fake = self.layout, self.layout.arguments(), value(node)
        if not (address := self._address(node, target)):
            raise layout.refuse("it writes through an index for which nzpass has no rule")
        (dim, index, family), adds = address, given["accumulate"]
        values, (places, segments) = layout.get(given["values"]), self._places(target, dim, index)
        if isinstance(values, Pending) and values.added is not None and not adds:
            if values.key != self._pending_key(target, dim, index):
                raise layout.refuse(_CARRIED)
            values, adds = values.added, True
            # Eager adds only once to a row that one round names twice.
            named = (segments.groups * target.tensor.shape[dim] + places[0]).sort().values
            layout.require(
                (segments.rows == 0) | (named != named[(segments.rows - 1).clamp(min=0)])
            )
        else:
            values = layout.tensor(given["values"])
        if family is None and not adds:
            raise layout.refuse("two rounds may write to the same row")
        self._join(target, family or _ADDS)
        if family:
            self._claim(target, dim, places, segments)
        self._store(target, dim, places, self._rows(values, fake, segments, dim, len(places)), adds)

    def _fill(self, node: fx.Node, target: Target) -> None:
        layout, (old, mask, filler) = self.layout, self.layout.arguments().values()
        found, fake = layout.get(mask), value(node)
        if (
            not (isinstance(found, KeyMask) and found.lower and found.upper)
            or value(mask).shape != fake.shape
        ):
            raise layout.refuse("it writes through a mask for which nzpass has no rule")
        self._join(target, self._family(old, 0, grouping.family(found)))
        rows, filler = indexing.selection(layout, mask), layout.tensor(filler)
        self._claim(target, 0, rows.places, rows.segments)
        filler = (
            filler if isinstance(filler, (Tensor, Rounds)) else layout.full([], filler, fake.dtype)
        )
        self._store(
            target, 0, rows.places, self._rows(filler, fake, rows.segments, 0, fake.dim()), False
        )

    def _index_add(self, node: fx.Node, target: Target) -> None:
        layout, (_, dim, index, source, alpha) = self.layout, self.layout.arguments().values()
        found, dim = layout.tensor(index), dim % value(node).dim()
        if not getattr(found, "segments", None) or alpha != 1:
            raise layout.refuse("it adds at an index for which nzpass has no rule")
        self._join(target, _ADDS)
        places = indexing.inside(layout, found.data[:, 0], target.tensor.shape[dim], False)
        self._store(
            target,
            dim,
            [places],
            self._rows(layout.tensor(source), value(node), found.segments, dim, 1),
            True,
        )
