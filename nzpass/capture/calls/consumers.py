"""Traces the calls that are not sites, but take a count or a tensor of that size."""

from __future__ import annotations

import math
from collections.abc import Callable, Iterable
from typing import TYPE_CHECKING, Any

import torch
from torch import Tensor, fx
from torch.fx.experimental.symbolic_shapes import statically_known_true

from nzpass._torch import autograd, dynamo
from nzpass._torch.dtensors import is_dtensor
from nzpass._torch.fakes import storage_bytes, tree_leaves
from nzpass._torch.nodes import check, first_argument
from nzpass._torch.symbols import bound_symbols, is_data_dependent, is_sized, symbols_of
from nzpass.graph import any_count
from nzpass.graph.indices import MASK_DTYPES, is_mask
from nzpass.report import hints
from nzpass.sites import dtensor_dispatch, subscripts

if TYPE_CHECKING:
    from nzpass.capture.calls.tracer import Tracer

EXTREMES = ("max", "min", "amax", "amin", "aminmax", "argmax", "argmin")
SELECTS, SQUEEZES = ("select", "select_scatter"), ("squeeze", "squeeze_", "squeeze_copy")
STRIDED = ("as_strided", "as_strided_", "as_strided_copy", "as_strided_scatter")
INDEXED_WRITES = [f"index_{name}{end}" for name in ("add", "copy", "reduce") for end in ("", "_")]
# For these, the trace checks a count.
CHECKED = ("getitem", *EXTREMES, *SELECTS, *SQUEEZES, *STRIDED, *INDEXED_WRITES, "addmv", "addmv_")
RESHAPES_IN_PLACE = (
    *("squeeze_", "unsqueeze_", "t_", "transpose_", "swapaxes_", "swapdims_", "as_strided_"),
)
_NUMPY_KEYWORDS = {"axis": "dim", "keepdims": "keepdim"}
_INDEX_DTYPES = (torch.int64, torch.int32, *MASK_DTYPES)
_AT_COUNTS: dict[str, Any] = {
    "getitem": subscripts.read_at_counts,
    "setitem": subscripts.write_at_counts,
}


def read_index(index: Tensor) -> Any:
    return index.item()


def _read_as_number(call: dynamo.Call, argument: Any) -> Any:
    """Eager reads a 0-d integer tensor, and takes a view. With capture on, AOTAutograd fails."""
    if not isinstance(argument, Tensor) or argument.dim() or is_mask(argument):
        return None
    node = None if dynamo.is_constant(argument) else call.node_of(argument)
    return node and call.replace_argument(node, read_index).meta["example_value"]


def _speculate_nonnegative(tracer: Tracer, places: Iterable[Any]) -> None:
    """Torch cannot slice after an index of unknown sign."""
    for place in filter(is_data_dependent, places):
        tracer.speculate(place >= 0)


def check_subscript(tracer: Tracer, call: dynamo.Call) -> None:
    """Checks the integers in a subscript, whether it has a mask or not."""
    source, key = call.args[:2]
    read = subscripts.parts_of(key) if call.spelling == "getitem" or tracer.body.is_inside else ()
    tensors = [part for part in read if isinstance(part, Tensor)]
    # Eager takes a 0-d integer tensor of any width as a number.
    if any(t.dtype not in _INDEX_DTYPES and (t.dim() or t.is_floating_point()) for t in tensors):
        with tracer.site():
            raise IndexError("tensors used as indices must be long, int, byte or bool tensors")
    for tensor in tensors:
        number = _read_as_number(call, tensor)
        _speculate_nonnegative(tracer, [number])
    source, key = call.args[:2]
    if tracer.body.is_inside:
        _speculate_nonnegative(tracer, subscripts.parts_of(key))
    for place, dim in subscripts.counted_places(source, key):
        _require_inside(source, place, dim)


def read_from_something(tracer: Tracer, call: dynamo.Call, rest: Callable[[], Any]) -> Any:
    """On a GPU, eager refuses on the host to gather from nothing, and a kernel would assert."""
    source, result = call.tensors[0], rest()
    if not source.is_cpu and is_sized(source) and not is_sized(result) and len(call.tensors) > 1:
        check((source.numel() > 0) | (result.numel() == 0))
    return result


def check_select(tracer: Tracer, call: dynamo.Call) -> None:
    given = call.named("input", *["src"] * (call.spelling != "select"), "dim", "index")
    if tracer.body.is_inside:
        _speculate_nonnegative(tracer, [given.get("index")])
    _require_inside(call.tensors[0], given.get("index"), given.get("dim", given.get("axis")))


def check_strided(tracer: Tracer, call: dynamo.Call, rest: Callable[[], Any]) -> Any:
    """Torch checks that a view fits in its storage only if both sizes are known."""
    result = rest()
    names = ("input", *["src"] * call.spelling.endswith("scatter"), "size", "stride")
    given = call.named(*names, "storage_offset")
    input, sizes, strides = call.tensors[0], given["size"], given["stride"]
    first = given.get("storage_offset")
    last = input.storage_offset() if first is None else first
    last += sum((size - 1) * stride for size, stride in zip(sizes, strides, strict=False))
    room = storage_bytes(input)
    if is_sized(last) or is_sized(room):
        check((math.prod(sizes) == 0) | ((last + 1) * input.element_size() <= room))
    return result


def check_other_dimensions(tracer: Tracer, call: dynamo.Call) -> None:
    """Torch traces `index_add` and its kin as a write, which would broadcast the source."""
    given = call.named("input", "dim", "index", "source")
    input, dim, source = call.tensors[0], given.get("dim"), given.get("source")
    if isinstance(source, Tensor) and isinstance(dim, int) and source.dim() == input.dim() > 0:
        for d in set(range(input.dim())) - {dim % input.dim()}:
            if is_sized(input.shape[d]) or is_sized(source.shape[d]):
                check(input.shape[d] == source.shape[d])


def check_addend(tracer: Tracer, call: dynamo.Call) -> None:
    """If `beta` is 0, torch traces `addmv` without a look at its input."""
    input, matrix = call.tensors[0], call.named("input", "mat").get("mat")
    if is_sized(input) and isinstance(matrix, Tensor) and matrix.dim() == 2:
        fits = input.numel() == matrix.shape[0]
        check(fits if call.spelling == "addmv_" else fits | (input.numel() == 1))


def reshape_in_place(tracer: Tracer, call: dynamo.Call, rest: Callable[[], Any]) -> Any:
    """To check a count, Dynamo reads it at the dimension that had it when its site was traced."""
    input = call.tensors[0]
    before, result = _counts_by_dimension(input), rest()
    if _counts_by_dimension(input) == before or not tracer.may_break or tracer.sharded:
        return result
    holders = (n for n in call.node.graph.nodes if bound_symbols(n))
    if any(t is input for n in holders for t in tree_leaves(n.meta.get("example_value"))):
        reason = f"{call.name} moves, in place, a dimension whose size depends on the data"
        dynamo.break_graph(reason, hints.NOT_IN_PLACE)
    return result


def _counts_by_dimension(tensor: Tensor) -> dict[int, Any]:
    return {dim: symbols for dim, size in enumerate(tensor.shape) if (symbols := symbols_of(size))}


def read_start(tracer: Tracer, call: dynamo.Call) -> None:
    """The start of a `narrow` may be a tensor."""
    start = call.named("input", "dim", "start").get("start")
    if getattr(start, "dtype", None) in _INDEX_DTYPES:
        _read_as_number(call, start)


def subscript_at_count(tracer: Tracer, call: dynamo.Call, rest: Callable[[], Any]) -> Any:
    counted = subscripts.counted_places(*call.args[:2])
    return call.run_as(_AT_COUNTS[call.spelling]) if counted else rest()


def for_any_count(tracer: Tracer, call: dynamo.Call, rest: Callable[[], Any]) -> Any:
    input, function = first_argument(call.args, call.kwargs), any_count.FUNCTIONS[call.spelling]
    call.rename_keywords(_NUMPY_KEYWORDS)
    if input.is_floating_point() and not (dynamo.own_dispatch(input) or autograd.in_forward_mode()):
        return call.run_as(function)
    if input.is_floating_point() and _replicated(call.tensors):
        return call.run_as(dtensor_dispatch.on_replicas(function, call.spelling))
    return rest()


def of_something(tracer: Tracer, call: dynamo.Call, rest: Callable[[], Any]) -> Any:
    """Eager raises at an extreme of nothing, where Inductor would return an infinity."""
    call.rename_keywords(_NUMPY_KEYWORDS)
    input, result = first_argument(call.args, call.kwargs), rest()
    dim = call.args[1] if len(call.args) > 1 else call.kwargs.get("dim", call.kwargs.get("other"))
    for d in () if isinstance(dim, Tensor) else any_count.reduced_dims(input, dim):
        check(input.shape[d] > 0)
    return result


def is_norm(call: dynamo.Call) -> bool:
    """Whether it is one of the norms that take `dim` third."""
    of_linalg = any(call.node.target is f for f in (torch.linalg.norm, torch.linalg.vector_norm))
    named = of_linalg or call.spelling in ("norm", "normalize")
    return named and bool(call.args) and is_sized(call.args[0])


def count_dimensions_from_first(tracer: Tracer, call: dynamo.Call) -> None:
    """Torch's trace refuses some norms of no rows if their dimension is given from the end."""
    rank = call.args[0].dim()

    def from_first(dim: Any) -> Any:
        return dim + rank if type(dim) is int and -rank <= dim < 0 else dim

    if len(call.args) > 2:
        call.node.update_arg(2, fx.node.map_aggregate(call.node.args[2], from_first))
    elif "dim" in call.kwargs:
        call.node.update_kwarg("dim", fx.node.map_aggregate(call.node.kwargs["dim"], from_first))
    call.read_arguments()


def use_aliases(tracer: Tracer, call: dynamo.Call) -> None:
    """A fake tensor remembers its count, and an alias of it starts afresh.

    What one branch asserts of a remembered count would bind all. After a `cond`, Dynamo forgets
    the counts, but AOTAutograd, which has to find the same symbols, does not.
    """
    for source in call.node.all_input_nodes:
        if not isinstance(fake := source.meta.get("example_value"), Tensor):
            continue
        key = source, dynamo.version(fake), dynamo.epoch()
        if key in tracer.aliases:
            call.use_instead(source, tracer.aliases[key])
        elif dynamo.forgot_a_count(fake) or (source.op == "placeholder" and dynamo.in_branch()):
            tracer.aliases[key] = call.replace_argument(source, torch.ops.aten.alias.default)


def _replicated(tensors: list[Any]) -> bool:
    return all(is_dtensor(t) and all(p.is_replicate() for p in t.placements) for t in tensors)


def _require_inside(source: Tensor, place: Any, dim: Any) -> None:
    """Torch checks an index only if it and the size are known, and else reads past the tensor."""
    if not (isinstance(dim, int) and -source.dim() <= dim < source.dim()):
        return
    if is_data_dependent(place) or (isinstance(place, int) and is_sized(source.shape[dim])):
        check(place < source.shape[dim])
        check(place >= -source.shape[dim])


def require_fixed_rank(tracer: Tracer, call: dynamo.Call) -> None:
    """Torch's `squeeze` would keep a dimension whose count is 1."""
    input = call.tensors[0]
    dims = [each for each in (*call.args, *call.kwargs.values()) if each is not input]
    named = [d for d in tree_leaves(dims) if isinstance(d, int)] if dims else range(input.dim())
    for size in (input.shape[d] for d in named if -input.dim() <= d < input.dim()):
        if is_data_dependent(size) and not statically_known_true(size != 1):
            if not tracer.fullgraph:
                dynamo.break_graph(
                    "squeeze drops a data-dependent dimension when its size is 1, so the result's "
                    "rank depends on the data",
                    hints.NAMED_SQUEEZE,
                )
            tracer.speculate(size != 1)
