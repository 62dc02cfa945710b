"""Traces the calls that are not sites, but take a count or a tensor of that size."""

from typing import Any

import torch
from torch import Tensor
from torch.fx.experimental.symbolic_shapes import statically_known_true

from nzpass._torch import autograd, dynamo
from nzpass._torch.dtensors import is_dtensor
from nzpass._torch.fakes import tree_leaves
from nzpass._torch.nodes import check
from nzpass._torch.symbols import is_data_dependent, is_sized
from nzpass.graph import any_count
from nzpass.graph.indices import MASK_DTYPES, is_mask
from nzpass.report import hints
from nzpass.sites import stand_ins, subscripts
from nzpass.sites.declaration import Tracing

_EXTREMES = ("max", "min", "amax", "amin", "aminmax", "argmax", "argmin")
CHECKED = (*_EXTREMES, "getitem", "select", "squeeze")  # for these, the trace checks a count
_NUMPY_KEYWORDS = {"axis": "dim", "keepdims": "keepdim"}
_INDEX_DTYPES = (torch.int64, torch.int32, *MASK_DTYPES)
_AT_COUNTS: dict[str, Any] = {
    "getitem": subscripts.read_at_counts,
    "setitem": subscripts.write_at_counts,
}


def read_index(index: Tensor) -> Any:
    return index.item()


def check_subscript(tracing: Tracing, call: dynamo.Call) -> None:
    """Checks the integers in a subscript, whether it has a mask or not."""
    source, key = call.args[:2]
    read = subscripts.parts_of(key) if call.spelling == "getitem" else ()
    tensors = [part for part in read if isinstance(part, Tensor)]
    # Eager takes a 0-d integer tensor of any width as a number.
    if any(t.dtype not in _INDEX_DTYPES and (t.dim() or t.is_floating_point()) for t in tensors):
        with tracing.site():
            raise IndexError("tensors used as indices must be long, int, byte or bool tensors")
    for place in [t for t in tensors if not (t.dim() or is_mask(t) or dynamo.is_constant(t))]:
        # Eager reads its number, and takes a view. With capture on, AOTAutograd fails at it.
        if node := call.node_of(place):
            number = call.replace_argument(node, read_index).meta["example_value"]
            if is_data_dependent(number):  # torch cannot slice after an index of unknown sign
                tracing.speculate(number >= 0)
    source, key = call.args[:2]
    for place, dim in subscripts.counted_places(source, key):
        _require_inside(source, place, dim)


def trace(tracing: Tracing, call: dynamo.Call, input: Tensor) -> Any:
    """The fake result of a call whose first argument is `input`."""
    name = call.spelling
    if name in _AT_COUNTS and subscripts.counted_places(*call.args[:2]):
        return call.run_as(_AT_COUNTS[name])
    if name in ("select", "select_scatter"):
        names = ("input", *["src"] * (name != "select"), "dim", "index")
        given = dict(zip(names, call.args, strict=False)) | call.kwargs
        _require_inside(input, given.get("index"), given.get("dim", given.get("axis")))
    if name == "squeeze" and call.args:
        _require_fixed_rank(tracing, *call.args, *call.kwargs.values())
    known = name in any_count.FUNCTIONS or name in _EXTREMES
    if (
        not known
        or "out" in call.kwargs
        or not any(is_data_dependent(t.numel()) for t in call.tensors)
    ):
        return call.run()

    call.rename_keywords(_NUMPY_KEYWORDS)
    plain = not (dynamo.own_dispatch(input) or autograd.in_forward_mode())
    if name in any_count.FUNCTIONS and input.is_floating_point() and plain:
        return call.run_as(any_count.FUNCTIONS[name])
    if name in any_count.FUNCTIONS and input.is_floating_point() and _replicated(call.tensors):
        return call.run_as(stand_ins.on_replicas(any_count.FUNCTIONS[name], name))
    result = call.run()
    dim = call.args[1] if len(call.args) > 1 else call.kwargs.get("dim", call.kwargs.get("other"))
    if name in _EXTREMES and not isinstance(dim, Tensor):
        for d in any_count.reduced_dims(input, dim):
            check(input.shape[d] > 0)  # eager raises; Inductor would return an infinity
    return result


def _replicated(tensors: list[Any]) -> bool:
    return all(is_dtensor(t) and all(p.is_replicate() for p in t.placements) for t in tensors)


def _require_inside(source: Tensor, place: Any, dim: Any) -> None:
    """Torch checks an index only if it and the size are known, and else reads past the tensor."""
    if not (isinstance(dim, int) and -source.dim() <= dim < source.dim()):
        return
    if is_data_dependent(place) or (isinstance(place, int) and is_sized(source.shape[dim])):
        check(place < source.shape[dim])
        check(place >= -source.shape[dim])


def _require_fixed_rank(tracing: Tracing, input: Tensor, *dims: Any) -> None:
    """Torch's `input.squeeze(*dims)` would keep a dimension whose count is 1."""
    named = [d for d in tree_leaves(dims) if isinstance(d, int)] if dims else range(input.dim())
    for size in (input.shape[d] for d in named if -input.dim() <= d < input.dim()):
        if is_data_dependent(size) and not statically_known_true(size != 1):
            if not tracing.fullgraph:
                dynamo.break_graph(
                    "squeeze drops a data-dependent dimension when its size is 1, so the result's "
                    "rank depends on the data",
                    hints.NAMED_SQUEEZE,
                )
            tracing.speculate(size != 1)
