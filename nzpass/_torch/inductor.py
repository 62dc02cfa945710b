"""Inductor's entry point, configuration and hooks."""

from collections.abc import Callable, Sequence
from typing import Any

import torch
from torch import fx
from torch._dynamo.eval_frame import cached_backends, innermost_fn
from torch._inductor import config, list_mode_options
from torch._inductor.compile_fx import compile_fx, compile_fx_inner
from torch._inductor.custom_graph_pass import CustomGraphPass, get_hash_for_files
from torch._inductor.exc import CppCompileError, InvalidCxxCompiler
from torch._inductor.fx_passes import post_grad
from torch._inductor.inductor_prims import force_stride_order
from torch._inductor.pattern_matcher import CallFunctionVarArgs, register_graph_pattern

from nzpass._torch import VERSION
from nzpass._torch.nodes import all_nodes
from nzpass._torch.symbols import is_sized
from nzpass.config import unknown
from nzpass.errors import OptionError

__all__ = ["CppCompileError", "InvalidCxxCompiler", "force_stride_order", "get_hash_for_files"]


JOINT_HOOK = "joint_custom_pre_pass"
SIMPLIFIED_HOOK = "joint_custom_post_pass"
LOWERING_HOOK = "post_grad_custom_pre_pass"
_CONVOLUTIONS = torch.ops.aten.convolution.default, torch.ops.aten.convolution_backward.default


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


def records_graphs(given: dict[str, Any]) -> bool:
    return bool(given.get("triton.cudagraphs", config.triton.cudagraphs))


class Hook(CustomGraphPass):
    """Runs the user's own passes for a hook, then `run`.

    `key` stands for `run` in Inductor's caches; None bypasses them.
    """

    def __init__(
        self, name: str, given: dict[str, Any], run: Callable[[fx.Graph], None], key: object
    ) -> None:
        users = given.get(name, getattr(config, name)) or ()
        self.users = list(users) if isinstance(users, (list, tuple)) else [users]
        self.run, self.key = run, key

    def __call__(self, graph: fx.Graph) -> None:
        for user_pass in self.users:
            user_pass(graph)
        self.run(graph)

    def uuid(self) -> Any:
        keys = [p.uuid() if isinstance(p, CustomGraphPass) else None for p in self.users]
        return None if None in (self.key, *keys) else (self.key, *keys)


def before_lowering(op: Any) -> Callable[[Callable[[fx.Node], None]], None]:
    """Has every compile, stock ones too, call a rewrite on each node of one of our ops."""

    def register(rewrite: Callable[[fx.Node], None]) -> None:
        @register_graph_pattern(CallFunctionVarArgs(op), pass_dict=post_grad.pass_patterns[0])
        def _(match: Any, *args: Any) -> None:
            rewrite(match.output_node())

    return register


def mark_cacheable(given: dict[str, Any], functions: Sequence[Any], key: str) -> None:
    """Lets AOTAutograd cache graphs that call `functions`, whose behaviour `key` stands for."""
    name = "unsafe_marked_cacheable_functions"
    marked = {f"{function.__module__}.{function.__name__}": key for function in functions}
    given[name] = {**given.get(name, getattr(config, name)), **marked}


def compile_graph(
    module: fx.GraphModule,
    inputs: Sequence[Any],
    given: dict[str, Any],
    on_code: Callable[[str], None],
) -> Any:
    """`on_code` gets each wrapper that Inductor generates."""

    def compile_part(part: fx.GraphModule, *args: Any, **kwargs: Any) -> Any:
        # Inductor mistakes the strides of a channels-last convolution over a data-dependent batch.
        found = (
            node.all_input_nodes[0] for node in all_nodes(part) if node.target in _CONVOLUTIONS
        )
        counted = any(is_sized(node.meta["val"]) for node in found)
        changes: dict[str, Any] = {"layout_optimization": False} if counted else {}
        # Torch 2.11 divides by zero as it launches a tiled Triton kernel for an empty selection.
        if VERSION < (2, 12) and any(is_sized(node.meta.get("val")) for node in all_nodes(part)):
            changes["triton.max_tiles"] = 1
        with config.patch(changes):
            compiled = compile_fx_inner(part, *args, **kwargs)
        on_code(getattr(compiled, "source_code", None) or "")
        return compiled

    compiled: Any = compile_fx(module, inputs, inner_compile=compile_part, config_patches=given)
    return innermost_fn(compiled)  # Dynamo disables itself round whatever a backend returns


def tell_of_resets(backend: Any) -> None:
    """Dynamo forgets a backend at a reset, although functions that use it compile again."""
    cached_backends[id(backend)] = backend


def reset() -> None:
    """Drops what Inductor keeps outside Dynamo's caches, as its own backend does on a reset."""
    if torch.cuda.is_initialized():
        from torch._inductor.cudagraph_trees import reset_cudagraph_trees

        reset_cudagraph_trees()
