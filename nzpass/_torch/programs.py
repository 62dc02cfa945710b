"""Gives a stored graph fake values of its own, and puts it back into its program."""

from typing import Any

import torch
from torch import fx
from torch._dispatch.python import enable_python_dispatcher
from torch._subclasses import FakeTensorMode
from torch.export import ExportedProgram
from torch.fx.experimental import symbolic_shapes
from torch.fx.passes.fake_tensor_prop import FakeTensorProp
from torch.fx.passes.infra.pass_base import PassResult
from torch.utils._pytree import tree_leaves

from nzpass._torch.symbols import forget_symbols_outside


class _Retrace(FakeTensorProp):
    def call_function(self, target: Any, args: Any, kwargs: Any) -> Any:
        result = super().call_function(target, args, kwargs)
        if target is torch.ops.aten.index.Tensor:
            assert self._mode.shape_env is not None
            forget_symbols_outside(self._mode.shape_env, result)
        return result


def retrace(module: fx.GraphModule) -> None:
    """Gives `module` fake values and data-dependent symbols that no other graph shares."""
    inputs = [node.meta.get("val") for node in module.graph.find_nodes(op="placeholder")]
    mode = next((v.fake_mode for v in tree_leaves(inputs) if hasattr(v, "fake_mode")), None)
    if mode is None or mode.shape_env is None or not any(map(_is_symbolic, tree_leaves(inputs))):
        mode = FakeTensorMode(shape_env=symbolic_shapes.ShapeEnv(), allow_non_fake_inputs=True)
        with mode:
            inputs = [_fresh_like(v) if isinstance(v, torch.Tensor) else v for v in inputs]
    for node in module.graph.nodes:
        node.meta.pop("unbacked_bindings", None)
        node.meta.pop("example_value", None)
    allowed, mode.allow_non_fake_inputs = mode.allow_non_fake_inputs, True
    try:
        with enable_python_dispatcher(), torch.no_grad():
            _Retrace(module, mode).propagate_dont_convert_inputs(*inputs)
    finally:
        mode.allow_non_fake_inputs = allowed


def _is_symbolic(value: Any) -> bool:
    symbolic_types = (torch.Tensor, torch.SymInt, torch.SymFloat)
    return isinstance(value, symbolic_types) and symbolic_shapes.has_free_symbols(value)


def _fresh_like(value: torch.Tensor) -> torch.Tensor:
    return torch.empty_strided(value.shape, value.stride(), dtype=value.dtype, device=value.device)


def with_graph(program: ExportedProgram, module: fx.GraphModule) -> Any:
    """A program like `program` that runs `module`, which has the same inputs and outputs."""
    return program._transform_do_not_use(lambda _: PassResult(module, True))
