"""What stands in Dynamo's graph for a call that runs in eager without a graph break."""

from typing import Any

import torch
from torch import Tensor

from nzpass._torch.fakes import tree_map_only
from nzpass.ops.eager import EAGER, EAGER_BACKWARD, RECIPES


class _Opaque(torch.autograd.Function):
    """A call in eager. The backward makes the call again, so that autograd supplies the formula."""

    @staticmethod
    def forward(ctx: Any, key: str, integers: Any, sizes: Any, *tensors: Tensor) -> Any:
        results = EAGER(key, tensors, integers, sizes)
        pairs = zip(results, RECIPES[key].results, strict=True)
        ctx.mark_non_differentiable(*(t for t, result in pairs if not result.differentiable))
        ctx.set_materialize_grads(False)
        # Copies, since the program may write to what eager would not have saved.
        ctx.save_for_backward(*(tensor.clone() for tensor in tensors))
        ctx.key, ctx.integers = key, integers
        return tuple(results)

    @staticmethod
    def backward(ctx: Any, *gradients: Tensor | None) -> Any:
        needs = ctx.needs_input_grad[3:]
        given = {place: g for place, g in enumerate(gradients) if g is not None}
        wanted = [place for place, needed in enumerate(needs) if needed] if given else []
        arguments = ctx.saved_tensors, ctx.integers, list(given.values()), list(given), wanted
        found = EAGER_BACKWARD(ctx.key, *arguments) if wanted else []
        return None, None, None, *map(dict(zip(wanted, found, strict=True)).get, range(len(needs)))


def eager_call(key: str, tensors: list[Any], integers: list[Any], sizes: list[Any]) -> Any:
    """A size is a number, or a function of the integers and the tensors' sizes: see `_size`."""
    recipe, sizes = RECIPES[key], [_size(size, tensors, integers) for size in sizes]
    operands = [
        t if isinstance(t, Tensor) else torch.scalar_tensor(t, dtype=torch.float64) for t in tensors
    ]
    operands += [torch.randint(2**62, (), device="cpu") for _ in range(recipe.random)]
    if any(result.differentiable for result in recipe.results):
        results = list(_Opaque.apply(key, integers, sizes, *operands))
    else:
        with torch.no_grad():
            results = EAGER(key, operands, integers, sizes)
    for number, place in enumerate(recipe.written):
        results[number] = tensors[place].copy_(results[number])
    return tree_map_only(int, results.__getitem__, recipe.structure)


def measures(tensors: list[Any], integers: list[Any]) -> list[Any]:
    """The numbers that a result's size may follow from."""
    shapes = [t.shape for t in tensors if isinstance(t, Tensor)]
    numels = [t.numel() for t in tensors if isinstance(t, Tensor)]
    return [*(size for shape in shapes for size in shape), *integers, *numels]


def _size(size: Any, tensors: list[Any], integers: list[Any]) -> Any:
    if isinstance(size, int):
        return size
    place, factor, offset = size
    scaled = measures(tensors, integers)[place] * factor
    return scaled + offset if offset >= 0 else torch.sym_max(scaled + offset, 0)
