"""What Dynamo traces for a module of a ModuleList, whose index differs from round to round."""

from typing import Any

import torch
from torch import Tensor, nn

from nzpass._torch import autograd
from nzpass._torch.dynamo import refuse
from nzpass._torch.fakes import tree_leaves
from nzpass.graph import markers

_OF_EVERY_MODULE = frozenset(vars(nn.Module())) - {"training"}
_UNLIKE = "its modules are not alike"


class Member:
    """The first module is traced, with the weights that `index` picks from those of all."""

    def __init__(self, modules: nn.ModuleList, index: Any) -> None:
        self.modules, self.index = modules, index

    def __call__(self, *args: Any, **kwargs: Any) -> Any:
        modules = list(self.modules)
        weights = _weights(modules)
        firsts = [each[0] for each in weights]
        own = [torch.stack(each).select(0, self.index) for each in weights]
        tensors = [each for each in tree_leaves([args, kwargs]) if isinstance(each, Tensor)]
        if any(given is first for given in tensors for first in firsts):
            refuse("it passes a module's own weight to it")
        if not own:
            refuse("its modules have no weights")
        markers.member(self.index, firsts, own)
        try:
            return modules[0](*args, **kwargs)
        finally:
            markers.member(None, [], [])


def _weights(values: list[Any]) -> list[list[Tensor]]:
    """For each tensor in some values, those of all of them. All else in them has to be equal."""
    first, kind = values[0], type(values[0])
    for each in values:
        if type(each) is not kind:
            refuse(_UNLIKE)
    if isinstance(first, Tensor):
        for each in values:
            if (
                each.dtype != first.dtype
                or each.shape != first.shape
                or each.requires_grad != first.requires_grad
            ):
                refuse(_UNLIKE)
        return [values]
    if isinstance(first, nn.Module):
        return _of_parts([_state(each) for each in values])
    plain = first is None or isinstance(first, (int, float, str, tuple))
    for each in values:
        if not (each == first if plain else each is first):
            refuse(_UNLIKE)
    return []


def _state(module: nn.Module) -> dict[str, Any]:
    if autograd.has_hooks(module):
        refuse("one of its modules has a hook")
    own = {name: getattr(module, name) for name in vars(module) if name not in _OF_EVERY_MODULE}
    return {**own, **autograd.registered(module)}


def _of_parts(states: list[dict[str, Any]]) -> list[list[Tensor]]:
    names = list(states[0])
    for state in states:
        if list(state) != names:
            refuse(_UNLIKE)
    return [found for name in names for found in _weights([state[name] for state in states])]
