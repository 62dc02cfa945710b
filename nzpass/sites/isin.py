"""torch.isin(elements, members)  ->  isin(elements, members), in their common dtype"""

import functools
from typing import Any

import torch
from torch import Tensor, fx
from torch.fx.experimental.symbolic_shapes import guard_or_false

from nzpass import ops
from nzpass._torch.dtensors import is_dtensor
from nzpass._torch.dynamo import Call
from nzpass._torch.fakes import fake_call
from nzpass.distributed import shards
from nzpass.distributed.description import Operation, on_every_rank
from nzpass.distributed.shards import layout_of
from nzpass.graph.builder import Builder
from nzpass.graph.limits import widest_float
from nzpass.graph.sizes import is_contiguous, value
from nzpass.layout import rules
from nzpass.sites.declaration import Arguments, Op, Spelled, Spelling, Tracing, real_obstacle

aten = torch.ops.aten

# From this many members, eager tests one element by sorting, and so promotes as cat does.
_EAGER_SORTS_FROM = 10


def isin(*args: Any, **kwargs: Any) -> Tensor:
    """Eager's result is contiguous; torch 2.14 traces it with the strides of its input."""
    return torch.isin(*args, **kwargs).contiguous()


def _on_shards(elements: Any, test_elements: Any, **flags: Any) -> Operation:
    # Eager refuses a few members that are not contiguous, which a redistribute can leave.
    if not isinstance(elements, Tensor):
        return on_every_rank(
            "isin",
            lambda tests: rules.isin(tests.with_dims([]), tests),
            lambda tests: torch.isin(elements, tests.contiguous(), **flags),
            {"test_elements": test_elements},
        )

    def local(elements: Any, tests: Any = test_elements) -> Any:
        tests = tests.to_local().contiguous() if is_dtensor(tests) else tests
        found = torch.isin(elements.to_local(), tests, **flags)
        return shards.wrap(found, elements, layout_of(elements), elements.shape)

    operands = {"elements": elements}
    if is_dtensor(test_elements):
        operands["test_elements"] = test_elements
    return Operation("isin", operands, functools.partial(rules.isin, **flags), local)


class IsIn(Op):
    """`isin`, with `invert`, `assume_unique`, a scalar on either side, and mixed dtypes."""

    spellings, sized, substitutes = ("isin",), False, (isin,)
    overloads = kept_whole = (
        aten.isin.Tensor_Tensor,
        aten.isin.Tensor_Scalar,
        aten.isin.Scalar_Tensor,
    )
    on_shards = {"isin": _on_shards}

    def trace(self, tracing: Tracing, call: Call) -> Any:
        with tracing.site():
            result = call.run()
            return result if is_contiguous(result) else call.run_as(isin)

    def obstacle(self, given: Arguments) -> str | None:
        refused = any(tensor.dtype == torch.bool for tensor in given.tensors())
        return real_obstacle(given) or ("eager refuses bool" if refused else None)

    def spell(self, build: Spelling) -> Spelled:
        elements, members, _, invert = build.arguments().values()
        fakes = [_promoted_as(value(argument)) for argument in (elements, members)]
        if getattr(fakes[0], "ndim", 0) == 0 < getattr(fakes[1], "ndim", 0):
            many = guard_or_false(fakes[1].numel() >= _EAGER_SORTS_FROM)
            real = widest_float(fakes[1].device)
            dtype = getattr(fakes[0], "dtype", real if isinstance(fakes[0], float) else torch.int64)
            fakes[0] = fake_call(fakes[1].new_empty, 1, dtype=dtype) if many else fakes[0]
        dtype = fake_call(torch.result_type, *fakes)
        found = build.call(
            ops.ISIN, _as_tensor(build, elements, dtype), _as_tensor(build, members, dtype)
        )
        result = build.call(aten.logical_not.default, found) if invert else found
        return Spelled(found, result, "as a search of its set")


def _promoted_as(fake: Any) -> Any:
    return {torch.SymInt: 0, torch.SymFloat: 0.0}.get(type(fake), fake)


def _as_tensor(build: Builder, argument: Any, dtype: torch.dtype) -> fx.Node:
    if not isinstance(fake := value(argument), torch.Tensor):
        # From the widest type, so that it wraps or rounds as in eager.
        real = widest_float(value(build.origin).device)
        exact = real if isinstance(_promoted_as(fake), float) else torch.int64
        argument = build.full([], argument, exact, build.origin)
    return build.cast(argument, dtype)
