"""Fake tensors, which have sizes and no data, and calls on them."""

import contextlib
import warnings
from collections.abc import Callable, Iterator
from typing import Any
from unittest import mock

import torch
from torch import fx
from torch._dispatch.python import enable_python_dispatcher
from torch._guards import detect_fake_mode
from torch._subclasses.fake_tensor import FakeTensorMode, is_fake, maybe_get_fake_mode
from torch.fx.experimental.proxy_tensor import make_fx, maybe_enable_thunkify
from torch.fx.experimental.symbolic_shapes import ShapeEnv
from torch.utils._python_dispatch import TorchDispatchMode
from torch.utils._python_dispatch import _disable_current_modes as real_tensors
from torch.utils._pytree import tree_leaves, tree_map_only
from torch.utils.flop_counter import flop_registry

from nzpass._torch.symbols import typical_size

__all__ = ["is_fake", "real_tensors", "tree_leaves", "tree_map_only"]

# Where a fake tensor remembers the symbols that its value, or its counts, were given.
MEMOS = ("item_memo", "nonzero_memo", "unique_memo", "unique_consecutive_memo")


def storage_of(fake: object) -> int | None:
    """A number that all views of a plain tensor, or of a DTensor, share."""
    fake = getattr(fake, "_local_tensor", fake)
    plain = isinstance(fake, torch.Tensor) and torch._C._has_storage(fake)
    return fake.untyped_storage()._cdata if plain else None  # type: ignore[attr-defined]


def storage_bytes(fake: torch.Tensor) -> Any:
    """The size of a plain tensor's storage, which may be symbolic."""
    return fake.untyped_storage().nbytes() if torch._C._has_storage(fake) else 0


def same_storage(a: torch.Tensor, b: torch.Tensor) -> bool:
    return a.untyped_storage()._cdata == b.untyped_storage()._cdata


def fake_mode_of(graph: fx.Graph) -> FakeTensorMode:
    values = (leaf for node in reversed(graph.nodes) for leaf in tree_leaves(node.meta.get("val")))
    return next(filter(None, map(maybe_get_fake_mode, values)))


def fake_call(op: Callable[..., Any], *args: Any, **kwargs: Any) -> Any:
    """Runs `op` on fake values."""
    # The values' own mode: within a backend, the context's is another than that of Dynamo's graph.
    leaves = (getattr(leaf, "_local_tensor", leaf) for leaf in tree_leaves([args, kwargs]))
    active: Any = torch._C._get_dispatch_mode(torch._C._TorchDispatchModeKey.FAKE)
    mode = next(filter(None, map(maybe_get_fake_mode, leaves)), active) or detect_fake_mode()
    with mode or contextlib.nullcontext(), enable_python_dispatcher():
        return op(*args, **kwargs)


def aten_graph(
    function: Callable[..., Any], fakes: list[Any], decompositions: Any, like: Any = None
) -> fx.Graph:
    """The ATen ops that a function runs on fake values. A factory has only its result, `like`."""
    mode: Any = next(filter(None, map(maybe_get_fake_mode, tree_leaves([fakes, like]))))
    mode.shape_env.pending_fresh_unbacked_symbols.clear()  # those of earlier calls
    with mode:
        return fake_call(make_fx(function, decompositions), *fakes).graph


class _Counter(TorchDispatchMode):
    flops: Any = 0

    def __torch_dispatch__(self, op: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        formula, kwargs = flop_registry.get(op.overloadpacket), kwargs or {}
        # In inference mode, a composite op arrives whole.
        if not formula and op.namespace == "aten" and op._can_decompose():
            with self:
                return op.decompose(*args, **kwargs)
        result = op(*args, **kwargs)
        if formula:
            self.flops += formula(*args, **kwargs, out_val=result)
        elif op.__name__.startswith("_scaled_dot_product"):
            self.flops += 4 * args[0].numel() * args[1].shape[-2]
        return result


def multiply_adds(function: Callable[..., Any], fakes: list[Any]) -> int:
    """How many a function does in matrix products and convolutions, for the sizes at hand."""
    counter = _Counter()

    def run(*given: Any) -> None:
        with counter:
            function(*given)

    fake_call(run, *fakes)
    return (typical_size(counter.flops) or 0) // 2


class _Tracked(torch.autograd.Function):
    @staticmethod
    def forward(ctx: Any, leaf: torch.Tensor) -> torch.Tensor:
        return leaf.detach()


def fake_like(like: torch.Tensor, shape: Any, strides: Any) -> torch.Tensor:
    """A fake tensor of the backend's mode. If it needs a gradient it is no leaf, and no view."""
    with detect_fake_mode(), torch.enable_grad():  # type: ignore[union-attr]
        fake = torch.empty_strided(shape, strides, dtype=like.dtype, device=like.device)
        return _Tracked.apply(fake.requires_grad_()) if like.requires_grad else fake


def number_in(constant: torch.Tensor) -> Any:
    """The value of a constant in a traced graph, which may be fake."""
    with real_tensors():
        return (constant.constant if is_fake(constant) else constant).item()  # type: ignore[attr-defined]


def lazy_sizes() -> contextlib.AbstractContextManager[None]:
    """Lets code that is being traced compute with the sizes of another trace's fake tensors."""
    return maybe_enable_thunkify()


@contextlib.contextmanager
def trial() -> Iterator[None]:
    """Forgets what fake calls assert of the counts that they make."""
    env: Any = detect_fake_mode().shape_env  # type: ignore[union-attr]
    older = set(env.var_to_range)
    try:
        with env.ignore_fresh_unbacked_symbols():
            yield
    finally:
        for symbol in env.var_to_range.keys() - older:
            env.deferred_runtime_asserts.pop(symbol, None)


@contextlib.contextmanager
def faking() -> Iterator[None]:
    """Makes calls fake, in the backend's mode."""
    mode: Any = detect_fake_mode()
    with mode, mock.patch.object(mode, "allow_non_fake_inputs", True), enable_python_dispatcher():
        yield


@contextlib.contextmanager
def scratch() -> Iterator[None]:
    """Makes tensors fake, apart from the trace."""
    mode = FakeTensorMode(shape_env=ShapeEnv(), allow_non_fake_inputs=True)
    with real_tensors(), mode, warnings.catch_warnings():
        warnings.simplefilter("ignore")
        yield
