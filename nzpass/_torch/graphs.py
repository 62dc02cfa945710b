"""Fake tensors, symbols and metadata of ATen FX graphs."""

from __future__ import annotations

import contextlib
import dataclasses
import re
from collections.abc import Callable
from typing import Any

import sympy
import torch
from torch import fx
from torch._dispatch.python import enable_python_dispatcher
from torch._guards import detect_fake_mode
from torch._ops import OpOverload
from torch._subclasses import FakeTensorMode
from torch._subclasses.fake_tensor import maybe_get_fake_mode
from torch.export import ExportedProgram
from torch.fx.experimental import symbolic_shapes
from torch.fx.passes.fake_tensor_prop import FakeTensorProp
from torch.fx.passes.infra.pass_base import PassResult
from torch.utils._python_dispatch import _disable_current_modes as real_tensors
from torch.utils._pytree import tree_leaves, tree_map_only

from nzpass._torch.fakes import right_dtypes
from nzpass.report import Location

__all__ = ["OpOverload", "real_tensors", "tree_leaves", "tree_map_only"]

read_scalar = torch.ops.aten._local_scalar_dense.default
assert_scalar = torch.ops.aten._assert_scalar.default
check = torch._check

# Where a fake tensor remembers the symbols that its value, or its counts, were given.
MEMOS = ("item_memo", "nonzero_memo", "unique_memo", "unique_consecutive_memo")

_FRAME = re.compile(r'^\s*File "(.*)", line (\d+), in ', re.MULTILINE)


def location(node: fx.Node) -> Location:
    """The innermost line that led to `node`, outside torch itself if there is one."""
    frames = _FRAME.findall(node.meta.get("stack_trace") or "")
    outside = [frame for frame in frames if not frame[0].startswith(f"{torch.__path__[0]}/")]
    file, line = (outside or frames or [("<graph>", 0)])[-1]
    return Location(file, int(line))


def source_function(node: fx.Node) -> str:
    """The name of the torch function that the user called, or "" if it is not recorded."""
    stack = node.meta.get("source_fn_stack")
    function = stack[-1][1] if stack else ""
    return function if isinstance(function, str) else getattr(function, "__name__", "")


def in_backward(node: fx.Node) -> bool:
    # The writes to a forward's inputs come last, and get the backward's tag.
    tag = node.meta.get("partitioner_tag")
    return tag in ("is_backward", "must_be_in_backward") and not may_mutate(node)


def keep_out_of_backward(node: fx.Node) -> None:
    """The partitioner would run a forward node that has a side effect in both graphs."""
    if "partitioner_tag" in node.meta and not in_backward(node):
        node.meta["partitioner_tag"] = "must_be_in_forward"


def storage_of(fake: object) -> int | None:
    """A number that all views of a plain tensor share."""
    plain = isinstance(fake, torch.Tensor) and torch._C._has_storage(fake)
    return fake.untyped_storage()._cdata if plain else None  # type: ignore[attr-defined]


def all_nodes(module: fx.GraphModule) -> list[fx.Node]:
    """Those of its subgraphs too."""
    parts = (part for part in module.modules() if isinstance(part, fx.GraphModule))
    return [node for part in parts for node in part.graph.nodes]


def same_storage(a: torch.Tensor, b: torch.Tensor) -> bool:
    return a.untyped_storage()._cdata == b.untyped_storage()._cdata


def mark_local(node: fx.Node) -> None:
    """Marks a node of Dynamo's graph, and all that it is traced to, as part of a sharded site."""
    node.meta["custom"] = {**node.meta.get("custom", {}), "nzpass": "local"}


def is_local(node: fx.Node) -> bool:
    return node.meta.get("custom", {}).get("nzpass") == "local"


def may_mutate(node: fx.Node) -> bool:
    """Whether running `node` may write to a tensor that existed before it."""
    if not node.op.startswith("call"):
        return False
    name = node.target if isinstance(node.target, str) else getattr(node.target, "__name__", "")
    # Their schemas do not say that they update their running statistics.
    if node.op == "call_module" or "batch_norm" in name or "instance_norm" in name:
        return "no_training" not in name and "functional" not in name and "backward" not in name
    if isinstance(node.target, OpOverload):
        return node.target._schema.is_mutable
    # A higher-order op mutates what its subgraphs do; of Python's operators, some are in place.
    module = node.graph.owning_module
    for argument in node.all_input_nodes:
        subgraph = (
            getattr(module, str(argument.target), None) if argument.op == "get_attr" else None
        )
        if isinstance(subgraph, fx.GraphModule) and any(map(may_mutate, subgraph.graph.nodes)):
            return True
    if name.startswith("__"):
        name = name.strip("_")
    return name.endswith(("setitem", "_mutation")) or bool(_IN_PLACE.fullmatch(name))


_IN_PLACE = re.compile(r"i(add|sub|mul|truediv|floordiv|mod|pow|and|or|xor)|(?!and_|or_|not_)\w+_")


def named_arguments(op: Any, args: Any, kwargs: Any) -> dict[str, Any]:
    """Every argument of a call of an ATen op, by its name in the schema."""
    named = {a.name: kwargs.get(a.name, a.default_value) for a in op._schema.arguments}
    return named | dict(zip(named, args, strict=False))


def fake_mode_of(graph: fx.Graph) -> FakeTensorMode:
    values = (leaf for node in reversed(graph.nodes) for leaf in tree_leaves(node.meta.get("val")))
    return next(filter(None, map(maybe_get_fake_mode, values)))


def fake_call(op: Callable[..., Any], *args: Any, **kwargs: Any) -> Any:
    """Runs `op` on fake values."""
    # The values' own mode: within a backend, the context's is another than that of Dynamo's graph.
    leaves = (getattr(leaf, "_local_tensor", leaf) for leaf in tree_leaves([args, kwargs]))
    mode = next(filter(None, map(maybe_get_fake_mode, leaves)), None) or detect_fake_mode()
    with mode or contextlib.nullcontext(), enable_python_dispatcher():
        return op(*args, **kwargs)


def expression(size: int | torch.SymInt) -> sympy.Expr:
    return size.node.expr if isinstance(size, torch.SymInt) else sympy.Integer(size)


def is_data_dependent(size: object) -> bool:
    return isinstance(size, torch.SymInt) and bool(symbolic_shapes.free_unbacked_symbols(size))


def shape_env_of(node: fx.Node) -> symbolic_shapes.ShapeEnv:
    """The shape environment of a node whose value is a fake tensor."""
    return tree_leaves(node.meta["val"])[0].fake_mode.shape_env


def bound_symbols(node: fx.Node) -> list[sympy.Symbol]:
    """The data-dependent sizes that `node` is the first to define."""
    return list(node.meta.get("unbacked_bindings") or ())


def bind_symbol(node: fx.Node, symbol: sympy.Symbol) -> None:
    """Makes the integer that `node` returns the definition of `symbol`."""
    node.meta["unbacked_bindings"] = {symbol: ()}


def new_size(like: fx.Node) -> torch.SymInt:
    """A data-dependent size that nothing defines yet, in the shape environment of a tensor."""
    shape_env = shape_env_of(like)
    with shape_env.ignore_fresh_unbacked_symbols():
        size = shape_env.create_unbacked_symint()
    symbolic_shapes._constrain_range_for_size(size)
    return size


def _original(shape_env: symbolic_shapes.ShapeEnv, count: fx.Node) -> sympy.Symbol:
    # Every retrace binds a new symbol and renames it to the first.
    (symbol,) = bound_symbols(count)
    return shape_env.unbacked_renamings.get(symbol, symbol)


def merge_counts(keep: fx.Node, drop: fx.Node) -> bool:
    """Declares two scalar reads equal, so that `drop` may be erased. False if it must stay."""
    shape_env = shape_env_of(keep.all_input_nodes[0])
    kept, dropped = _original(shape_env, keep), _original(shape_env, drop)
    if dropped in shape_env.replace(kept).free_symbols:
        return False

    # Inductor emits the checks on a symbol where it is defined, so they move to the survivor.
    asserts = shape_env.deferred_runtime_asserts
    asserts.setdefault(kept, []).extend(asserts.pop(dropped, []))
    for symbol, checks in asserts.items():
        moved = [dataclasses.replace(c, expr=c.expr.xreplace({dropped: kept})) for c in checks]
        if any(c.expr is sympy.false for c in moved):
            raise RuntimeError("The program asserts that two counts of one mask differ.")
        asserts[symbol] = [c for c in moved if c.expr is not sympy.true]
    if dropped not in shape_env.replacements:
        shape_env._set_replacement(dropped, kept, "nzpass: two counts of one mask")
    return True


def hinted(shape_env: symbolic_shapes.ShapeEnv, size: sympy.Expr) -> int | None:
    """A size in the example that is being compiled, or as suggested. This adds no guard."""
    hints = shape_env.backed_var_to_val | shape_env.var_to_hint_override
    if not size.free_symbols <= hints.keys():
        return None
    return int(
        size.xreplace({symbol: sympy.Integer(hints[symbol]) for symbol in size.free_symbols})
    )


def typical_size(size: int | torch.SymInt) -> int | None:
    return hinted(size.node.shape_env, size.node.expr) if isinstance(size, torch.SymInt) else size


def suggest_size(count: fx.Node, size: int | torch.SymInt) -> None:
    """Tells Inductor what size to tune the consumers of `count` for; results do not change."""
    shape_env = shape_env_of(count.all_input_nodes[0])
    if (hint := typical_size(size)) is not None:
        # Torch fails on a Python int here, for a size that is asserted to equal the count.
        hints: dict[sympy.Symbol, Any] = shape_env.var_to_hint_override
        hints.setdefault(_original(shape_env, count), sympy.Integer(max(hint, 2)))


def forget_symbols_outside(shape_env: symbolic_shapes.ShapeEnv, result: object) -> None:
    """Lets an operation use data-dependent sizes that do not show in its result."""
    visible = {s for leaf in tree_leaves(result) for s in symbols_of(leaf)}
    pending = shape_env.pending_fresh_unbacked_symbols
    pending[:] = [symbol for symbol in pending if symbol in visible]


def symbols_of(value: object) -> set[sympy.Symbol]:
    """The data-dependent symbols in a fake value or an expression."""
    symbolic = (torch.Tensor, torch.SymInt, torch.SymFloat, torch.SymBool, sympy.Basic)
    return set(symbolic_shapes.free_unbacked_symbols(value) if isinstance(value, symbolic) else ())


def defines_its_value(count: fx.Node) -> bool:
    """False once torch has found a count equal to another, and uses that one in its place."""
    shape_env = shape_env_of(count.all_input_nodes[0])
    return expression(count.meta["val"]) == _original(shape_env, count)


def range_of(shape_env: symbolic_shapes.ShapeEnv, symbol: sympy.Symbol) -> tuple[int, int]:
    """The least and the most that a size may be, by what the program has asserted of it."""
    known = shape_env.var_to_range[symbol]
    return int(max(known.lower, 0)), int(min(known.upper, 2**63 - 1))


def is_known(shape_env: symbolic_shapes.ShapeEnv, condition: sympy.Basic) -> bool:
    return condition is sympy.true or shape_env._maybe_evaluate_static(condition) is sympy.true


def asserts_on(shape_env: symbolic_shapes.ShapeEnv, symbol: sympy.Symbol) -> set[sympy.Basic]:
    """The conditions on a symbol that Inductor is to check at run time."""
    found = (
        shape_env.replace(c.expr) for cs in shape_env.deferred_runtime_asserts.values() for c in cs
    )
    return {condition for condition in found if condition.has(symbol)}


def forget_asserts_on(shape_env: symbolic_shapes.ShapeEnv, symbol: sympy.Symbol) -> None:
    for checks in shape_env.deferred_runtime_asserts.values():
        checks[:] = [c for c in checks if not shape_env.replace(c.expr).has(symbol)]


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
    allowed, mode.allow_non_fake_inputs = mode.allow_non_fake_inputs, True
    try:
        with enable_python_dispatcher(), torch.no_grad(), right_dtypes():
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
