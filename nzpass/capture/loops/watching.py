"""Follows the one round that Dynamo traces of a loop that is to be flattened."""

import contextlib
from collections import Counter, defaultdict
from collections.abc import Callable, Collection
from typing import Any

import sympy
from torch import Tensor

from nzpass._torch import dynamo
from nzpass._torch.symbols import new_count, symbols_of
from nzpass.graph import markers
from nzpass.graph.markers import Arms, Body

_UNKNOWN = float("nan")


class BodyWatcher:
    """`proved` has the conditions on counts that cannot fail."""

    def __init__(self, proved: Callable[[], Collection[Any]] = tuple) -> None:
        self._proved, self._scopes = proved, list[contextlib.ExitStack]()
        self.body: Body | None = None  # the last one
        self._in_call = False

    @property
    def is_inside(self) -> bool:
        return bool(self._scopes)

    def close(self) -> None:
        while self._scopes:
            self._scopes.pop().close()

    def trace(self, call: dynamo.Call, run: Callable[[], Any]) -> Any:
        """The fake result of a call."""
        target = call.node.target
        if self.is_inside and call.node.graph is not self._graph and dynamo.is_outermost():
            self.close()  # Dynamo has started again
        if target in markers.ALL and target is not markers.begin and not self.is_inside:
            dynamo.break_graph("Python branches on the data")
        if target is markers.begin and (self.is_inside or not dynamo.is_outermost()):
            dynamo.refuse_call("it is inside another flattened loop, a branch or a checkpoint")
        if target is markers.end:
            return self._end(call.args[0])
        if target is markers.merge:
            return self._merge(list(call.args))
        self._in_call = call.spelling != "squeeze"  # any other call checks what it relies on
        try:
            result = run()
        finally:
            self._in_call = False
        steps: dict[Any, Any] = {
            markers.begin: lambda *_: self._begin(call),
            **{
                markers.enter: self._enter,
                markers.leave: self._leave,
                markers.collect: self._collect,
            },
        }
        if target in steps:
            steps[target](*call.args)
        return result

    def _begin(self, call: dynamo.Call) -> None:
        self.body = call.node.meta[markers.BODY] = Body(
            dynamo.current_location().file, call.args[1]
        )
        self._size, self._graph = call.args[0], call.node.graph
        self._logs = dynamo.deferred_logs()
        self._older = set(dynamo.shape_env().var_to_range)
        self._arms: Arms = ()
        self._merged = defaultdict[Any, Any](new_count)
        self._entered, self._items = 0, defaultdict[int, list[tuple[Arms, Tensor]]](list)
        # For each open arm, how many items a round that takes it appends to each list.
        self._appends: list[Any] = [Counter()]
        self._closed: list[Any] = []  # the same of first arms, or None for one that fails
        self._scopes.append(contextlib.ExitStack())
        self._scopes[-1].enter_context(dynamo.watching_sizes(self._assumed, self._relied_on))

    def _assumed(self, fact: sympy.Basic) -> None:
        assert self.body is not None
        if symbols_of(fact) and fact not in self._proved():
            self.body.facts[fact, self._arms] = None

    def _relied_on(self, condition: sympy.Basic) -> None:
        """Torch decides by all that it has assumed, in whichever arm."""
        assert self.body is not None
        for fact, _ in list(self.body.facts) if not self._in_call else ():
            if symbols_of(fact) & symbols_of(condition):
                self.body.facts[fact, self._arms] = None

    def _enter(self, test: Any, wanted: bool) -> None:
        self._arms, self._entered = (*self._arms, self._entered), self._entered + 1
        self._appends.append(Counter({"is first": test is not None and wanted}))
        self._scopes.append(contextlib.ExitStack())
        self._scopes[-1].enter_context(dynamo.without_side_effects())

    def _leave(self, fails: bool) -> None:
        self._scopes.pop().close()
        own, last, self._arms = self._appends.pop(), self._arms[-1], self._arms[:-1]
        for items in self._items.values() if fails else ():
            items[:] = [(arms, item) for arms, item in items if last not in arms]
        is_first, own = own.pop("is first"), None if fails else own
        if is_first:
            self._closed.append(own)
            return
        arms = [
            each for each in (self._closed.pop() if self._arms else None, own) if each is not None
        ]
        for slot in {slot for arm in arms for slot in arm}:
            self._appends[-1][slot] += (
                arms[0][slot] if arms[0][slot] == arms[-1][slot] else _UNKNOWN
            )

    def _collect(self, slot: int, item: Tensor, *_: bool) -> None:
        self._items[slot].append((self._arms, item))
        self._appends[-1][slot] += 1

    def _shape(self, items: list[Tensor]) -> markers.Shape:
        shape = markers.common_shape(items, lambda size: bool(symbols_of(size) - self._older))
        if shape is None:
            dynamo.refuse_call("its values differ in dtype, in rank or in two sizes")
        return shape

    def _merge(self, items: list[Tensor]) -> Tensor:
        """Values that have one size in each arm have one after them."""
        pairs = zip(*(each.shape for each in items), strict=True)
        keys = [(self._entered, str(a), str(b)) for a, b in pairs] if self._shape(items) else []
        sizes = zip(items[0].shape, keys, strict=True)
        return markers.like(
            items, [n if key[1] == key[2] else self._merged[key] for n, key in sizes]
        )

    def _end(self, slots: int) -> list[Tensor | None]:
        """Lists that get their items in the same arms have one length."""
        if dynamo.deferred_logs() != self._logs:
            dynamo.refuse_call("it logs a message")
        results, sizes = list[Tensor | None](), defaultdict[Any, Any](new_count)
        for slot in range(slots):
            if not self._items[slot]:
                results += [None, None]
                continue
            arms, items = zip(*self._items[slot], strict=True)
            shape, each = self._shape(list(items)), self._appends[0][slot]
            count = self._size * each if isinstance(each, int) else sizes[arms]
            own = [
                str(item.shape[dim]) for dim, n in enumerate(shape) if n is None for item in items
            ]
            results += markers.joined(
                list(items), shape, count, sizes[(arms, *own)] if own else None
            )
        self.close()
        return results
