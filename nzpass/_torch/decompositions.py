"""Inductor's table of decompositions, with some entries of our own in front."""

import functools
from collections.abc import Callable, Mapping
from typing import Any

from torch._inductor.decomposition import select_decomp_table

WHOLE = object()  # what an entry returns to keep its operation in the graph


class Decompositions:
    """An entry of `own` that returns NotImplemented leaves the call to Inductor's."""

    def __init__(self, own: Mapping[Any, Callable[..., Any]]) -> None:
        self.own = own

    def __call__(self) -> dict[Any, Any]:
        stock = select_decomp_table()
        return stock | {
            op: functools.partial(_either, f, stock.get(op)) for op, f in self.own.items()
        }

    def __reduce__(self) -> Any:
        """Inductor pickles it for a cache key, which has nzpass's source and options already."""
        return Decompositions, ({},)


def _either(own: Callable[..., Any], stock: Any, /, *args: Any, **kwargs: Any) -> Any:
    result = own(*args, **kwargs)
    if result is NotImplemented and stock:
        return stock(*args, **kwargs)
    return NotImplemented if result is WHOLE else result
