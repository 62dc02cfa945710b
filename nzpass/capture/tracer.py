"""Watches the calls that Dynamo traces, and steps in at the data-dependent ones."""

from __future__ import annotations

import contextlib
import math
import operator
import re
from collections.abc import Iterator
from typing import Any

import torch
from torch import Tensor
from torch.fx.experimental.symbolic_shapes import statically_known_true

from nzpass._torch import dynamo
from nzpass._torch.graphs import check
from nzpass._torch.inductor import InvalidCxxCompiler
from nzpass.analysis.sites import DTYPES, MASK_DTYPES, is_mask
from nzpass.analysis.sizes import same_size
from nzpass.capture import spellings
from nzpass.capture.counts import EqualCounts
from nzpass.config import Options
from nzpass.errors import CompilerError, Error
from nzpass.report import Blocker, Location, Report, Site

_NAMES = {
    operator.getitem: "__getitem__",
    **{getattr(torch, name): name for name in ("nonzero", "argwhere", "where", "masked_select")},
    torch.squeeze: "squeeze",
}
_INDEX_DTYPES = (torch.int64, torch.int32, *MASK_DTYPES)


class Tracer:
    """Follows the compile of one frame."""

    def __init__(self, options: Options, report: Report, fullgraph: bool) -> None:
        self.options, self.report, self.fullgraph = options, report, fullgraph
        self.counts = EqualCounts()
        self.refusal: BaseException | None = None

    @contextlib.contextmanager
    def tracing(self) -> Iterator[None]:
        """Captures through data-dependent sizes, and frees our errors of Dynamo's wrappers."""
        try:
            with dynamo.graph_breaks(self._record_break), dynamo.capturing(self._trace):
                yield
        except Exception as error:
            for cause in dynamo.causes(self.refusal or error):
                if cause is self.refusal or isinstance(cause, Error):
                    raise cause.with_traceback(None) from None
                if isinstance(cause, InvalidCxxCompiler):
                    raise CompilerError(
                        "nzpass builds its CPU kernels with a C++ compiler, and found none.",
                        fix="Install g++ (`apt install g++`, `dnf install gcc-c++`; on macOS, "
                        "`xcode-select --install`), or set CXX to the path of g++ or clang++.",
                    ) from None
            raise

    def _record_break(self, where: Location, message: str) -> None:
        explanation = re.search(r"Explanation: (.*)", message)
        hint = re.search(r"Hint: (.*)", message)
        blocker = Blocker(
            where.file,
            where.line,
            explanation[1] if explanation else message.strip().partition("\n")[0],
            hint[1] if hint else "Keep Python's control flow independent of the data here.",
        )
        if blocker not in self.report.blockers:
            self.report.blockers.append(blocker)

    def _trace(self, call: dynamo.Call) -> Any:
        node = call.node
        name = node.target if node.op == "call_method" else _name_of(node.target)
        arguments = [*call.args, *call.kwargs.values()]
        if not arguments or not isinstance(arguments[0], Tensor) or "out" in call.kwargs:
            result = call.run()
        elif name == "__getitem__":
            result = self._index(call, *arguments)
        elif name == "masked_select" and [isinstance(a, Tensor) for a in arguments] == [True] * 2:
            result = self._masked_select(call, *call.args, **call.kwargs)
        elif name in ("nonzero", "argwhere") or (name == "where" and len(arguments) == 1):
            with self._site(str(name), arguments[0]):
                result = self._counted(call, call.run(), arguments[0], arguments[0].numel())
        elif name == "squeeze" and call.args:
            result = self._squeeze(call)
        else:
            result = call.run()
        self.counts.note(node, result)
        return result

    @contextlib.contextmanager
    def _site(self, op: str, *tensors: Tensor) -> Iterator[None]:
        """Traces a site. Dynamo would wrap what it raises, but callers catch errors by type."""
        try:
            self._require_plain(op, *tensors)
            yield
        except Exception as error:
            *_, cause = dynamo.causes(error)
            if isinstance(cause, Error):
                self.refusal = cause
            elif type(cause) in (IndexError, RuntimeError):
                self.refusal = type(cause)(f"{cause}\n\n{dynamo.current_location().quote()}")
            raise

    def _counted(self, call: dynamo.Call, result: Any, mask: Tensor, length: Any) -> Any:
        """Records what later operations may need to know of the count that a call introduced."""
        for count in dynamo.new_sizes():
            if isinstance(length, torch.SymInt):  # torch itself records a constant bound
                check(count <= length)
            if same_size(length, mask.numel()) and (node := call.node_of(mask)):
                self.counts.equate(node, count)
        return result

    def _require_plain(self, op: str, *tensors: Tensor) -> None:
        """Breaks the graph, as stock torch.compile does, at tensors with their own dispatch."""
        for tensor in tensors:
            if dynamo.is_traceable_wrapper_subclass(tensor) or tensor.is_nested:
                reason = f"a {type(tensor).__name__} has its own implementation of {op}"
                where = dynamo.current_location()
                site = Site(where.file, where.line, op, "fallback", reason)
                self.options.permit(site)
                self.report.sites.append(site)
                dynamo.break_graph(reason, "Select from a plain tensor.")

    def _index(self, call: dynamo.Call, source: Tensor, key: Any) -> Any:
        parts = key if isinstance(key, tuple) else (key,)
        tensors = [part for part in parts if isinstance(part, Tensor)]
        masks = [tensor for tensor in tensors if is_mask(tensor)]
        # Eager takes a 0-d integer tensor of any width as a number.
        refused = any(
            t.dtype not in _INDEX_DTYPES and (t.dim() or t.is_floating_point()) for t in tensors
        )
        if not refused and any(t.dim() == 0 and not is_mask(t) for t in tensors):
            dynamo.break_graph(
                "a 0-d integer tensor as an index selects a view at a data-dependent place",
                "Index with a 1-d tensor, as in x[index[None]][0].",
            )
        if not masks and not refused:
            return call.run()
        with self._site("index", source, *tensors):
            if refused:
                raise IndexError("tensors used as indices must be long, int, byte or bool tensors")
            if _torch_traces(parts, masks):
                return self._counted(call, call.run(), masks[0], masks[0].numel())
            return call.run_as(spellings.index)

    def _masked_select(self, call: dynamo.Call, input: Tensor, mask: Tensor) -> Any:
        with self._site("masked_select", input, mask):
            if mask.dtype != torch.bool or mask.device != input.device or input.dtype not in DTYPES:
                return call.run()  # ATen's own kernel runs, or raises
            result = call.run_as(spellings.masked_select)
            length = math.prod(torch.broadcast_shapes(input.shape, mask.shape))
            return self._counted(call, result, mask, length)

    def _squeeze(self, call: dynamo.Call) -> Any:
        sizes = spellings.squeezed_sizes(*call.args, *call.kwargs.values())
        if all(statically_known_true(size != 1) for size in sizes):
            return call.run()
        if self.fullgraph:
            return call.run_as(spellings.squeeze)
        dynamo.break_graph(
            "squeeze drops a data-dependent dimension when its size is 1, so the result's rank "
            "depends on the data",
            "Name the dimension to drop, as in mask.nonzero().squeeze(1).",
        )


def _name_of(target: Any) -> str | None:
    return next((name for function, name in _NAMES.items() if function is target), None)


def _torch_traces(parts: tuple[Any, ...], masks: list[Tensor]) -> bool:
    """Whether torch's own rule is right for a subscript: see `spellings.index`."""
    mask, count = masks[0], dynamo.known_count(masks[0])
    integers = [part for part in parts if isinstance(part, Tensor) and not is_mask(part)]
    lengths = [index.shape[-1] for index in integers if index.dim()]
    return (
        all(other is mask for other in masks)
        and mask.dtype == torch.bool
        and mask.dim() > 0
        and not any(isinstance(part, (bool, list, tuple)) for part in parts)
        and all(same_size(n, 1) or (count is not None and same_size(n, count)) for n in lengths)
    )
