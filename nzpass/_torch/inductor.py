"""Inductor's entry point, configuration and hooks."""

from __future__ import annotations

import contextlib
from collections.abc import Callable, Iterator, Sequence
from typing import Any
from unittest import mock

import torch
from torch import fx
from torch._inductor import config, ir, list_mode_options
from torch._inductor.compile_fx import compile_fx
from torch._inductor.custom_graph_pass import CustomGraphPass, get_hash_for_files
from torch._inductor.exc import InvalidCxxCompiler
from torch._inductor.graph import GraphLowering
from torch._inductor.inductor_prims import force_stride_order
from torch._inductor.utils import get_free_symbols

from nzpass._torch.decompositions import preferring
from nzpass.config import unknown
from nzpass.errors import OptionError

__all__ = ["InvalidCxxCompiler", "force_stride_order", "get_hash_for_files"]

HOOKED = [
    (config, "joint_custom_pre_pass", "post_grad_custom_pre_pass"),
    (GraphLowering, "save_output_code"),
]

JOINT_HOOK = "joint_custom_pre_pass"
LOWERING_HOOK = "post_grad_custom_pre_pass"


def option_names() -> list[str]:
    # torch.compile takes guard_filter_fn out of the options for itself.
    return [*config._config, "guard_filter_fn"]  # type: ignore[attr-defined]


def settings(mode: str | None, options: dict[str, Any]) -> dict[str, Any]:
    """Inductor's settings for `mode`, overridden by `options`, checked as torch checks them."""
    modes = list_mode_options()
    if mode is not None and mode not in modes:
        raise unknown("a mode of Inductor", mode, modes)
    options = {key: value for key, value in options.items() if key != "guard_filter_fn"}
    try:
        return torch._TorchCompileInductorWrapper(mode, options, None).config
    except RuntimeError as error:
        raise OptionError(f"Inductor refuses an option: {error}") from None


class Hook(CustomGraphPass):
    """Runs the user's own passes for a hook, then `run`.

    `key` stands for `run` in Inductor's caches; None bypasses them.
    """

    def __init__(
        self, name: str, patches: dict[str, Any], run: Callable[[fx.Graph], None], key: object
    ) -> None:
        users = patches.get(name, getattr(config, name)) or ()
        self.users = list(users) if isinstance(users, (list, tuple)) else [users]
        self.run, self.key = run, key

    def __call__(self, graph: fx.Graph) -> None:
        for user_pass in self.users:
            user_pass(graph)
        self.run(graph)

    def uuid(self) -> Any:
        keys = [p.uuid() if isinstance(p, CustomGraphPass) else None for p in self.users]
        return None if None in (self.key, *keys) else (self.key, *keys)


def mark_cacheable(patches: dict[str, Any], functions: Sequence[Any], key: str) -> None:
    """Lets AOTAutograd cache graphs that call `functions`, whose behaviour `key` stands for."""
    name = "unsafe_marked_cacheable_functions"
    marked = {f"{function.__module__}.{function.__name__}": key for function in functions}
    patches[name] = {**patches.get(name, getattr(config, name)), **marked}


def compile_graph(
    module: fx.GraphModule, inputs: Sequence[Any], patches: dict[str, Any], decompositions: Any
) -> Any:
    with (
        preferring(decompositions),
        _waiting_for(ir.DynamicSliceSize, "size", "step"),
        _waiting_for(ir.DynamicSelectStorageOffset, "size", "base_offset", "base_dim_stride"),
    ):
        return compile_fx(module, inputs, config_patches=patches)


def _waiting_for(node_type: Any, *fields: str) -> contextlib.AbstractContextManager[Any]:
    """Torch 2.11 overlooks these fields, and so may slice a selection before it reads the count."""
    stock = node_type.get_free_symbol_uses

    def uses(node: Any, unbacked_only: bool = False) -> Any:
        more = (get_free_symbols(getattr(node, field), unbacked_only) for field in fields)
        return stock(node, unbacked_only).union(*more)

    return mock.patch.object(node_type, "get_free_symbol_uses", uses)


def keeping_equal_sizes_apart() -> contextlib.AbstractContextManager[None]:
    """Inductor fails if the partitioner merges two masks, or two reads, with a symbol each."""
    return torch._functorch.config.patch(cse=False)  # type: ignore[attr-defined]


def keeping_convolution_layouts() -> contextlib.AbstractContextManager[None]:
    """Inductor mistakes the strides of a channels-last convolution over a data-dependent batch."""
    return config.patch(layout_optimization=False)


def reset() -> None:
    """Drops what Inductor keeps outside Dynamo's caches, as its own backend does on a reset."""
    if torch.cuda.is_initialized():
        from torch._inductor.cudagraph_trees import reset_cudagraph_trees

        reset_cudagraph_trees()


@contextlib.contextmanager
def generated_code(on_code: Callable[[str], None]) -> Iterator[None]:
    """Passes each wrapper that Inductor generates to `on_code`."""
    with mock.patch.object(GraphLowering, "save_output_code", staticmethod(on_code)):
        yield
