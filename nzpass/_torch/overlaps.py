"""Inductor's writes in place, where the values come from the memory that is written.

It drops the clone of `old = h[:-1].clone(); h[1:] = old`, and then copies within `h`.
"""

from __future__ import annotations

import contextlib
import dataclasses
from collections.abc import Iterator
from typing import Any
from unittest import mock

import torch
from torch import fx
from torch._inductor import ir, lowering
from torch._inductor.fx_passes import reinplace

from nzpass._torch.graphs import same_storage, symbols_of, tree_leaves


def _reads_its_target(node: fx.Node, place: int) -> bool:
    target = getattr(node.args[place], "meta", {}).get("val")
    others = tree_leaves([node.args[:place], node.args[place + 1 :]])
    fakes = (other.meta.get("val") for other in others if isinstance(other, fx.Node))
    return isinstance(target, torch.Tensor) and any(
        isinstance(fake, torch.Tensor) and same_storage(fake, target) for fake in fakes
    )


def _guarded(op: Any, stock: Any) -> Any:
    def allowed(node: fx.Node) -> bool:
        if op is reinplace._generalized_scatter:
            # For `out[i, :n] = rows`, Inductor would rather write all of `out` again, for each i.
            values = node.args[1].meta["val"]  # type: ignore[union-attr]
            return bool(symbols_of(values)) or stock.extra_check(node)
        return not _reads_its_target(node, stock.mutated_arg) and stock.extra_check(node)

    return dataclasses.replace(stock, extra_check=allowed)


@contextlib.contextmanager
def writing_in_place_safely() -> Iterator[None]:
    """A scatter that reads its target stays out of place, and a copy goes through a buffer."""
    mutate_to = lowering.mutate_to

    def copy(target: Any, source: Any, unsafe_alias: bool = False) -> Any:
        view = source.data if isinstance(source, ir.TensorBox) else source
        if isinstance(view, ir.BaseView) and view.get_read_names() & target.get_read_names():
            source = lowering.clone(ir.TensorBox(view))
            source.realize()
        return mutate_to(target, source, unsafe_alias)

    table = {
        op: _guarded(op, entry)
        for op, entry in reinplace.inplaceable_ops.items()
        if isinstance(entry.mutated_arg, int)
    }
    with (
        mock.patch.dict(reinplace.inplaceable_ops, table),
        mock.patch.object(lowering, "mutate_to", copy),
    ):
        yield
