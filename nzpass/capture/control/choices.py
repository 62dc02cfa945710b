"""What Dynamo traces in place of an `if` on the data: see `branches`."""

from collections.abc import Callable
from typing import Any

import torch
from torch import Tensor
from torch.fx.experimental.symbolic_shapes import statically_known_true
from torch.utils._pytree import tree_map_only


def _copy(tensor: Tensor) -> Tensor:
    return tensor.clone(memory_format=torch.contiguous_format)


def choose(
    test: Any,
    then: Callable[..., Any],
    otherwise: Callable[..., Any],
    given: tuple[Any, ...],
    written: int,
) -> Any:
    """The result of one arm, which may write to the first `written` of the values `given`."""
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
    places = [place for place in range(written) if isinstance(given[place], Tensor)]

    # The arms of torch.cond may neither write to their operands nor return them.
    def on_copies(arm: Callable[..., Any]) -> Callable[[], Any]:
        def run() -> Any:
            own = [value.clone() if place in places else value for place, value in enumerate(given)]
            return tree_map_only(Tensor, _copy, (arm(*own), [own[place] for place in places]))

        return run

    result, changed = torch.cond(test, on_copies(then), on_copies(otherwise))
    for place, value in zip(places, changed, strict=True):
        given[place].copy_(value)
    return result


def updated(old: Any, new: Any) -> Any:
    return old if isinstance(old, Tensor) else new
