"""Watches the calls that Dynamo traces, and steps in at the data-dependent ones."""

from __future__ import annotations

import contextlib
import math
import operator
from collections.abc import Callable, Hashable, Iterator
from typing import Any, NoReturn

import torch
import torch.nn.functional as F
from torch import Tensor, fx
from torch.fx.experimental.symbolic_shapes import statically_known_true

from nzpass import sizeless, subscripts
from nzpass._torch import autograd, dynamo, failures
from nzpass._torch.graphs import check, is_data_dependent, storage_of, symbols_of, tree_leaves
from nzpass.analysis.sites import DTYPES, MASK_DTYPES, is_mask
from nzpass.analysis.sizes import is_contiguous, same_size
from nzpass.capture import broadcasts, handlers, loops, needs, reruns
from nzpass.capture.counts import EqualCounts
from nzpass.capture.eager_calls import EagerCalls
from nzpass.capture.plans import Plan
from nzpass.config import Options
from nzpass.distributed import operations
from nzpass.errors import Error
from nzpass.report import Site

_EXTREMES = ("max", "min", "amax", "amin", "aminmax", "argmax", "argmin")
_WITHOUT_GRADIENT = ("unique", "unique_consecutive", "bincount")
_OTHER_SITES = ("masked_scatter", "isin", "nonzero_static", "index_put")
_FUNCTIONS = (
    *("nonzero", "argwhere", "where", "masked_select", "squeeze", "repeat_interleave", "select"),
    "select_scatter",
    *(*_EXTREMES, *_WITHOUT_GRADIENT, *_OTHER_SITES, *sizeless.FUNCTIONS),
)
_NAMES = {
    operator.getitem: "__getitem__",
    operator.setitem: "__setitem__",
    **{getattr(torch, name, None) or getattr(F, name): name for name in _FUNCTIONS},
}
_COUNTING = ("getitem", "setitem", "item", "index_put", "index_put_", *_FUNCTIONS)
_NUMPY_KEYWORDS = {"axis": "dim", "keepdims": "keepdim"}
_CAUGHT = "a try statement catches its errors, which a compiled graph would raise outside it"
_INDEX_DTYPES = (torch.int64, torch.int32, *MASK_DTYPES)


class Tracer:
    """Follows one attempt to compile a frame.

    `fall_back` is told of each site that is left to eager, and `note` of each other call that is.
    """

    _call: dynamo.Call

    def __init__(
        self,
        plan: Plan,
        fullgraph: bool,
        options: Options,
        fall_back: Callable[[Site], None],
        note: Callable[[str, str], None],
    ) -> None:
        self.plan, self.fullgraph, self.fall_back = plan, fullgraph, fall_back
        self.note = note
        self.whole = fullgraph or options.strict or options.sync_free  # no site may fall back
        self.counts = EqualCounts()
        self.eager_calls = EagerCalls(plan, self.counts, self._runs_in_eager, options, fullgraph)
        self.captured: list[Site] = []
        self._aliases: dict[Hashable, fx.Node] = {}
        self.sized = False  # whether it has met a size or a number that depends on the data
        self.sharded = False  # whether a site is on DTensors, which eager cannot run
        self.refusal: BaseException | None = None  # to be raised in place of Dynamo's error

    def trace(self, call: dynamo.Call) -> Any:
        """The fake result of a call."""
        arguments = tree_leaves([call.args, call.kwargs])
        on_counts = any(map(_is_sized, arguments))  # the call itself may fix them
        sharded = self._sharded(call)
        result = sharded() if sharded else self._unsharded(call)
        self.sized |= any(map(symbols_of, tree_leaves(result)))
        inputs = [t for t in arguments if isinstance(t, Tensor)]
        computed = any(isinstance(leaf, Tensor) for leaf in tree_leaves(result))
        if self.plan.breaking and computed and any(is_data_dependent(t.numel()) for t in inputs):
            dynamo.break_graph(
                self.plan.breaking, "Pad the selection to a fixed size, with nonzero_static."
            )
        may_raise = computed or call.written or call.node.target is check or _divides_by_count(call)
        if may_raise and on_counts:
            self._break_if_caught()
        if call.node.target is check and on_counts:
            call.precede_with(needs.checked, *call.node.all_input_nodes[:1])
        self.counts.note(call, result)
        self.eager_calls.note_writes(call)
        if call.written:
            call.node.meta[reruns.WRITES] = list(map(storage_of, call.written))
        if call.is_site and any(map(loops.has_loop, dynamo.current_codes())):
            call.node.meta[reruns.IN_LOOP] = True
        return result

    def _unsharded(self, call: dynamo.Call) -> Any:
        def natively() -> Any:
            return self._plain(call)

        self._call, call.is_site = call, broadcasts.is_masked_write(call)
        if call.name in _COUNTING:
            self._use_aliases(call)
        if not any(_is_sized(node.meta.get("example_value")) for node in call.node.all_input_nodes):
            return natively()
        may_break = not (self.fullgraph or dynamo.in_branch())
        broadcasts.let_counts_broadcast(call, self.counts, may_break)
        if _divides_by_count(call):
            check(call.args[1] != 0)
        refusal, result = self.refusal, self.eager_calls.trace(call, natively)
        self.refusal = refusal  # eager takes what torch refused to trace
        return result

    def _runs_in_eager(self, call: dynamo.Call, reason: str) -> None:
        if call.is_site:
            op = {"getitem": "index", "setitem": "index_put"}.get(call.name, call.name)
            with self._site(op):
                self.fall_back(_here(op, reason))
        else:
            self.note(call.name, reason)

    def at_assert(self) -> Callable[[Any], None]:
        """What stands in the graph for an assert statement on a size."""
        self._break_if_caught()
        return needs.asserted

    def _use_aliases(self, call: dynamo.Call) -> None:
        """A fake tensor remembers its count, and an alias of it starts afresh.

        What one branch asserts of a remembered count would bind all. After a `cond`, Dynamo
        forgets the counts, but AOTAutograd, which has to find the same symbols, does not.
        """
        for source in call.node.all_input_nodes:
            fake = source.meta.get("example_value")
            if not isinstance(fake, Tensor):
                continue
            key = source, dynamo.version(fake), dynamo.epoch()
            if key in self._aliases:
                call.use_instead(source, self._aliases[key])
            elif dynamo.forgot_a_count(fake) or (source.op == "placeholder" and dynamo.in_branch()):
                self._aliases[key] = call.replace_argument(source, torch.ops.aten.alias.default)

    def _break_if_caught(self) -> None:
        if not (self.fullgraph or self.sharded) and handlers.catches(dynamo.current_stack()):
            dynamo.break_graph(_CAUGHT, "Test the count, as in `if len(kept) > 0`.")

    def _plain(self, call: dynamo.Call) -> Any:
        node = call.node
        name = node.target if node.op == "call_method" else _name_of(node.target)
        arguments = [*call.args, *call.kwargs.values()]
        if not arguments or not isinstance(arguments[0], Tensor):
            return call.run()
        if name == "nonzero" and call.kwargs.get("out") is not None:
            with self._site("nonzero"):
                self._leave_to_eager("nonzero", "it resizes its out=", "Use its result instead.")
        if name == "__getitem__":
            return self._index(call, *arguments)
        if name == "__setitem__" and _has_counted_places(*arguments[:2]):
            return call.run_as(subscripts.write_at_counts)
        if name in ("select", "select_scatter"):
            names = ("input", *["src"] * (name != "select"), "dim", "index")
            given = dict(zip(names, call.args, strict=False)) | call.kwargs
            _require_inside(arguments[0], given.get("index"), given.get("dim", given.get("axis")))
        if name == "masked_select" and [isinstance(a, Tensor) for a in arguments] == [True] * 2:
            return self._masked_select(call, *call.args, **call.kwargs)
        if name in ("nonzero", "argwhere") or (name == "where" and len(arguments) == 1):
            with self._site(str(name), arguments[0]):
                return self._counted(call, call.run(), arguments[0], arguments[0].numel())
        if name in _WITHOUT_GRADIENT or name == "repeat_interleave":
            return self._sized(call, str(name), [a for a in arguments if isinstance(a, Tensor)])
        if str(name).rstrip("_") in _OTHER_SITES:
            with self._site(str(name)):
                result = call.run()
                strided = name == "isin" and not is_contiguous(result)
                return call.run_as(subscripts.isin) if strided else result
        if name == "squeeze" and call.args:
            return self._squeeze(call)
        sized = any(isinstance(a, Tensor) and is_data_dependent(a.numel()) for a in arguments)
        if sized and "out" not in call.kwargs:
            return self._consumer(call, name, arguments[0])
        return call.run()

    def _consumer(self, call: dynamo.Call, name: Any, input: Tensor) -> Any:
        """A call on a tensor whose size depends on the data."""
        if name in (*sizeless.FUNCTIONS, *_EXTREMES):
            call.rename_keywords(_NUMPY_KEYWORDS)
        if (
            name in sizeless.FUNCTIONS
            and input.is_floating_point()
            and not (dynamo.own_dispatch(input) or autograd.in_forward_mode())
        ):
            return call.run_as(sizeless.FUNCTIONS[name])
        result = call.run()
        dim = (
            call.args[1] if len(call.args) > 1 else call.kwargs.get("dim", call.kwargs.get("other"))
        )
        if name in _EXTREMES and not isinstance(dim, Tensor):
            for d in sizeless.reduced_dims(input, dim):
                check(input.shape[d] > 0)  # eager raises; Inductor would return an infinity
        return result

    def _sharded(self, call: dynamo.Call) -> Callable[[], Any] | None:
        """How to trace a data-dependent operation on DTensors, if this call is one."""
        name = operations.name_of(call.node)
        if name is None:
            return None
        with self._site(name):
            operation = operations.describe(name, call.args, call.kwargs)
        if operation is None:
            return None
        self.sharded = True
        if operation.static:
            dynamo.keep_static()

        def trace() -> Any:
            with self._site(name):
                result = call.run_as(operations.SHARDED[name])
                if operation.masked:
                    source, mask = (operand.tensor for operand in operation.operands.values())
                    length = math.prod(source.shape[d] for d in operation.masked)
                    self._counted(call, result, mask, length)
                return result

        return trace

    @contextlib.contextmanager
    def _site(self, op: str, *tensors: Tensor) -> Iterator[None]:
        """Traces a site. Dynamo would wrap what it raises, but callers catch errors by type."""
        try:
            if tensors:
                self._admit(op, tensors)
            yield
        except Exception as error:
            *_, cause = failures.causes(error)
            if isinstance(cause, Error):
                self.refusal = cause.at(dynamo.current_location())
            elif type(cause) in (IndexError, RuntimeError):
                self.refusal = type(cause)(f"{cause}\n\n{dynamo.current_location().quote()}")
            raise

    def _admit(self, op: str, tensors: tuple[Tensor, ...]) -> None:
        if self.plan.refusing:
            self._leave_to_eager(op, self.plan.refusing, "Move that code out of this function.")
        for tensor in tensors:
            if kind := dynamo.own_dispatch(tensor):
                reason = f"a {kind} has its own implementation of {op}"
                self._leave_to_eager(op, reason, "Select from a plain tensor.")
            if tensor.is_neg() and not self.fullgraph:
                reason = "Inductor overlooks the negative bit of a tensor such as z.conj().imag"
                self._leave_to_eager(op, reason, "Call resolve_neg() before this function.")
        self.captured.append(_here(op, ""))
        self._call.is_site = True

    def _leave_to_eager(self, op: str, reason: str, hint: str) -> NoReturn:
        """Breaks the graph, as stock torch.compile does."""
        self.fall_back(_here(op, reason))
        dynamo.break_graph(f"{op} runs in eager: {reason}", hint)

    def _counted(self, call: dynamo.Call, result: Any, mask: Tensor, length: Any) -> Any:
        """Records what later operations may need to know of the count that a call introduced."""
        for count in dynamo.new_sizes():
            if isinstance(length, torch.SymInt):  # torch itself records a constant bound
                check(count <= length)
            if same_size(length, mask.numel()) and (node := call.node_of(mask)):
                self.counts.equate(node, count)
        return result

    def _index(self, call: dynamo.Call, source: Tensor, key: Any) -> Any:
        parts = subscripts.parts_of(key)
        tensors = [part for part in parts if isinstance(part, Tensor)]
        masks = [tensor for tensor in tensors if is_mask(tensor)]
        # Eager takes a 0-d integer tensor of any width as a number.
        if any(
            t.dtype not in _INDEX_DTYPES and (t.dim() or t.is_floating_point()) for t in tensors
        ):
            with self._site("index"):
                raise IndexError("tensors used as indices must be long, int, byte or bool tensors")
        if any(t.dim() == 0 and not is_mask(t) and not dynamo.is_constant(t) for t in tensors):
            # With capture on, AOTAutograd fails at it.
            dynamo.break_graph(
                "a 0-d integer tensor as an index selects a view at a data-dependent place",
                "Index with a 1-d tensor, as in x[index[None]][0].",
            )
        counted = _has_counted_places(source, key)
        if not masks:
            return call.run_as(subscripts.read_at_counts) if counted else call.run()
        with self._site("index", source, *tensors):
            if counted:
                return call.run_as(subscripts.read_at_counts)
            if _torch_traces(parts, masks):
                return self._counted(call, call.run(), masks[0], masks[0].numel())
            return call.run_as(subscripts.index)

    def _masked_select(self, call: dynamo.Call, input: Tensor, mask: Tensor) -> Any:
        with self._site("masked_select", input, mask):
            if mask.dtype != torch.bool or mask.device != input.device or input.dtype not in DTYPES:
                return call.run()  # ATen's own kernel runs, or raises
            result = call.run_as(subscripts.masked_select)
            length = math.prod(torch.broadcast_shapes(input.shape, mask.shape))
            return self._counted(call, result, mask, length)

    def _sized(self, call: dynamo.Call, name: str, tensors: list[Tensor]) -> Any:
        """The other operations whose size depends on the data."""
        if name == "repeat_interleave" and len(tensors) == 1 < len(call.args) + len(call.kwargs):
            return call.run()  # its repeats are one number
        with self._site(name, *tensors):
            tracked = torch.is_grad_enabled() and any(t.requires_grad for t in tensors)
            if tracked and name in _WITHOUT_GRADIENT and not self.fullgraph:
                reason = "its input needs a gradient, for which torch has no formula"
                self._leave_to_eager(name, reason, "Detach the input.")
            if name == "repeat_interleave" and tensors[-1].dtype not in _INDEX_DTYPES[:2]:
                self._leave_to_eager(name, "its repeats are not int32 or int64", "Convert them.")
            if name == "bincount" and same_size(tensors[0].numel(), 0):
                return call.run_as(subscripts.bincount_of_nothing)
            weighted = name == "bincount" and len(tensors) > 1 and not self.whole
            if (
                weighted
                and _is_sized(tensors[0])
                and not statically_known_true(tensors[0].numel() > 0)
            ):
                reason = "with weights, its result is int64 if nothing is selected"
                self._leave_to_eager(name, reason, "Use index_add, or pass fullgraph=True.")
            return call.run()

    def _squeeze(self, call: dynamo.Call) -> Any:
        sizes = subscripts.squeezed_sizes(*call.args, *call.kwargs.values())
        if all(statically_known_true(size != 1) for size in sizes):
            return call.run()
        if not self.fullgraph:
            dynamo.break_graph(
                "squeeze drops a data-dependent dimension when its size is 1, so the result's "
                "rank depends on the data",
                "Name the dimension to drop, as in mask.nonzero().squeeze(1).",
            )
        for size in sizes:
            check(size != 1)  # torch would keep the dimension: raise rather than be wrong
        return call.run()


def _is_sized(argument: object) -> bool:
    if isinstance(argument, Tensor) and argument.is_nested:
        return False
    sizes = argument.shape if isinstance(argument, Tensor) else [argument]
    return any(map(symbols_of, sizes))


def _divides_by_count(call: dynamo.Call) -> bool:
    """Whether Python divides a number by one that depends on the data, and would raise for 0."""
    divides = call.node.target in (operator.truediv, operator.floordiv, operator.mod)
    return divides and not isinstance(call.args[0], Tensor) and is_data_dependent(call.args[1])


def _has_counted_places(source: Tensor, key: Any) -> bool:
    """Whether a subscript has integers that depend on the data. It has each one checked."""
    places = subscripts.counted_places(source, key)
    for place, dim in places:
        _require_inside(source, place, dim)
    return bool(places)


def _require_inside(source: Tensor, place: Any, dim: Any) -> None:
    """Torch checks an index only if it and the size are known, and else reads past the tensor."""
    if not (isinstance(dim, int) and -source.dim() <= dim < source.dim()):
        return
    if is_data_dependent(place) or (isinstance(place, int) and _is_sized(source.shape[dim])):
        check(place < source.shape[dim])
        check(place >= -source.shape[dim])


def _here(op: str, reason: str) -> Site:
    where = dynamo.current_location()
    return Site(where.file, where.line, op, "fallback", reason)


def _name_of(target: Any) -> str | None:
    return next((name for function, name in _NAMES.items() if function is target), None)


def _torch_traces(parts: tuple[Any, ...], masks: list[Tensor]) -> bool:
    """Whether torch's own rule is right for a subscript: see `subscripts.index`."""
    mask, count = masks[0], dynamo.known_count(masks[0])
    integers = [part for part in parts if isinstance(part, Tensor) and not is_mask(part)]
    lengths = [index.shape[-1] for index in integers if index.dim()]
    return (
        all(other is mask for other in masks)
        and mask.dtype == torch.bool
        and mask.dim() > 0
        and not any(isinstance(part, subscripts.LITERALS) for part in parts)
        and all(same_size(n, 1) or (count is not None and same_size(n, count)) for n in lengths)
    )
