"""What Dynamo traces in place of an `if` on the data: see `branches`."""

from collections.abc import Callable
from typing import Any

import torch
from torch import Tensor
from torch.fx.experimental.symbolic_shapes import has_static_value, statically_known_true
from torch.utils._pytree import tree_map, tree_map_only

from nzpass._torch import VERSION
from nzpass._torch.nodes import check
from nzpass.capture.loops import rounds


def _copy(tensor: Tensor) -> Tensor:
    """Inductor would drop a clone alone, and then fail if the arms' views start at other places."""
    dense = tensor.clone(memory_format=torch.contiguous_format)
    return torch.where(tensor.new_ones((), dtype=torch.bool), dense, dense)


def _resized(tensor: Any, like: Any) -> Any:
    """`tensor`, traced with the sizes of `like`, which the trace cannot know that it has."""
    for dim, size in enumerate(like.shape if isinstance(like, Tensor) else ()):
        if not statically_known_true(tensor.shape[dim] == size):
            tensor = tensor.index_select(dim, torch.arange(size, device=tensor.device))
    return tensor


def _with_own_sizes(values: list[Any]) -> list[Any]:
    """`values`, with each size that is not a constant read anew, once."""
    sizes: list[tuple[Any, Any]] = []

    def renewed(value: Any) -> Any:
        for dim, size in enumerate(value.shape if isinstance(value, Tensor) else ()):
            if not has_static_value(size):
                known = [new for old, new in sizes if statically_known_true(old == size)]
                if not known:
                    known = [torch.full((), size, dtype=torch.int64).item()]
                    check(known[0] >= 0)
                    sizes.append((size, known[0]))
                value = value.index_select(dim, torch.arange(known[0], device=value.device))
        return value

    return [renewed(value) for value in values]


def choose(
    test: Any,
    then: Callable[..., Any],
    otherwise: Callable[..., Any],
    given: tuple[Any, ...],
    written: int,
    remedies: tuple[str, ...],
    in_rounds: bool = False,
) -> Any:
    """The result of one arm, which may write to the first `written` of the values `given`.

    The backward of torch.cond asserts that both arms' results have one size, which they have if
    they are "measured" by a first run. What an arm asserts of a count binds the whole graph, unless
    it has its "own_sizes".
    """
    if in_rounds:
        return rounds.choose(test, then, otherwise, given)
    if isinstance(test, Tensor):
        test = test.reshape(()).bool()
    elif not isinstance(test, (bool, int, torch.SymBool, torch.SymInt)):
        return then(*given) if test else otherwise(*given)
    else:
        test = test if isinstance(test, (bool, torch.SymBool)) else test != 0
        if statically_known_true(test):
            return then(*given)
        if statically_known_true(torch.sym_not(test)):
            return otherwise(*given)
        if VERSION < (2, 13):  # whose Inductor takes no symbolic bool as an input of a backward
            test = torch.full((), torch.sym_ite(test, 1, 0)).bool()
    places = [place for place in range(written) if isinstance(given[place], Tensor)]
    # torch.cond saves its operands, and its arms may neither write to them nor return them.
    saved = [value.clone() if place in places else value for place, value in enumerate(given)]

    def on_copies(arm: Callable[..., Any], like: Any = None) -> Callable[[], Any]:
        def run() -> Any:
            own = [value.clone() if place in places else value for place, value in enumerate(saved)]
            own = _with_own_sizes(own) if "own_sizes" in remedies else own
            found = arm(*own), [own[place] for place in places]
            return tree_map_only(
                Tensor, _copy, found if like is None else tree_map(_resized, found, like)
            )

        return run

    like = None
    if "measured" in remedies:
        with torch.no_grad():
            like = torch.cond(test, on_copies(then), on_copies(otherwise))
    result, changed = torch.cond(test, on_copies(then, like), on_copies(otherwise, like))
    for place, value in zip(places, changed, strict=True):
        given[place].copy_(value)
    return result


def updated(old: Any, new: Any) -> Any:
    return old if isinstance(old, Tensor) else new
