"""Sorts the time of a run by the kind of work, with torch's profiler."""

import contextlib
import functools
from collections import Counter
from collections.abc import Callable, Iterator
from typing import Any
from unittest import mock

import torch
from torch._inductor.codecache import PyCodeCache
from torch.profiler import ProfilerActivity, profile

from nzpass.report import OTHER_OPS

OURS, INDUCTORS, PRODUCTS = "nzpass's kernels", "Inductor's kernels", "matrix products"
OVERHEAD, PYTHON = "compiled calls' overhead", "uncompiled Python"

_RUN = "nzpass: the whole run"
_OF_A_CALL = (
    "TorchDynamo Cache Lookup",
    "## Call CompiledFxGraph",
    "AOTDispatcher",
    "CompiledFunction",
)
_PRODUCTS = ("mm", "bmm", "addmm", "baddbmm", "mv", "addmv", "dot", "convolution", "attention")

_marked = torch._C._profiler._RecordFunctionFast


def _marking(kind: str, kernel: Any, *args: Any) -> Any:
    with _marked(kind):
        return kernel(*args)


@contextlib.contextmanager
def _marked_kernels() -> Iterator[None]:
    """The profiler does not see a C++ kernel that a wrapper calls."""
    with contextlib.ExitStack() as scope:
        for module in set(PyCodeCache.modules):
            for name, kernel in list(vars(module).items()):
                if name.startswith(("cpp_nzpass", "cpp_fused")):
                    kind = OURS if name.startswith("cpp_nzpass") else INDUCTORS
                    marking = functools.partial(_marking, kind, kernel)
                    scope.enter_context(mock.patch.object(module, name, marking))
        yield


def _kind(name: str) -> str:
    if name in (OURS, INDUCTORS):
        return name
    if name.startswith(("nzpass_", "triton_")):
        return OURS if "nzpass_" in name else INDUCTORS
    if name.startswith(_OF_A_CALL):
        return OVERHEAD
    if "::" not in name or name.startswith("autograd::"):
        return PYTHON
    return PRODUCTS if {*name.partition("::")[2].split("_")} & {*_PRODUCTS} else OTHER_OPS


def profiled(run: Callable[[], Any]) -> tuple[Counter[str], Counter[str], Counter[str]]:
    """The host's microseconds by kind and by other ATen op, and the calls of each event."""
    with _marked_kernels(), profile(activities=[ProfilerActivity.CPU]) as recorded, _marked(_RUN):
        run()
    kinds = Counter[str](dict.fromkeys([OURS, INDUCTORS, PRODUCTS, OTHER_OPS, OVERHEAD, PYTHON], 0))
    ops, calls = Counter[str](), Counter[str]()
    for event in recorded.events() or ():
        owners = [event]
        while owners[-1].cpu_parent:
            owners.append(owners[-1].cpu_parent)
        if owners[-1].name != _RUN:
            continue
        named = {owner.name: _kind(owner.name) for owner in owners}
        kind = PRODUCTS if PRODUCTS in named.values() else named[event.name]
        kinds[kind] += event.self_cpu_time_total
        calls[event.name] += 1
        if kind == OTHER_OPS:  # under the op that the program called
            outermost = [name for name, each in named.items() if each == OTHER_OPS][-1]
            ops[outermost.removeprefix("aten::")] += event.self_cpu_time_total
    return kinds, ops, calls
