"""The table of all that nzpass replaces in torch.

Each row has its target, the fault that it mends, and the `versions` of torch that have it, unless
all do. tests/_torch/test_patches.py shows each fault without its row.
"""

import contextlib
import dataclasses
import dis
import functools
import re
import sys
from collections import ChainMap
from collections.abc import Collection, Mapping
from pathlib import Path
from typing import Any
from unittest import mock

import sympy
import torch
from torch import Tensor, fx
from torch._dynamo import convert_frame, eval_frame, exc, symbolic_convert, trace_rules, utils
from torch._dynamo.output_graph import OutputGraph
from torch._dynamo.symbolic_convert import (
    InstructionTranslator,
    InstructionTranslatorBase,
    break_graph_if_unsupported,
)
from torch._dynamo.variables import NestedUserFunctionVariable, UserFunctionVariable, functions
from torch._functorch._aot_autograd import graph_compile, runtime_wrappers
from torch._inductor import codecache, compile_fx, config, graph, ir, lowering, scheduler
from torch._inductor.codegen import cpp, cpp_utils
from torch._inductor.fx_passes import reinplace
from torch._inductor.sizevars import SizeVarAllocator
from torch._inductor.utils import get_free_symbols
from torch._inductor.virtualized import V
from torch._library.fake_impl import FakeImplCtx
from torch._subclasses import fake_impls, fake_tensor
from torch.fx.experimental.proxy_tensor import get_proxy_mode
from torch.fx.experimental.symbolic_shapes import GuardOnDataDependentSymNode, ShapeEnv
from torch.fx.passes.fake_tensor_prop import FakeTensorProp
from torch.utils._sympy.functions import Max, Min

from nzpass._torch import openmp, reliances
from nzpass._torch.calls import light_wrapper
from nzpass._torch.decompositions import Decompositions
from nzpass._torch.direct_writes import write_into
from nzpass._torch.fakes import MEMOS, storage_of, tree_leaves, tree_map_only
from nzpass._torch.ordering import wait_for_checks
from nzpass._torch.patching import applied, patch
from nzpass._torch.symbols import bound_symbols, is_sized, symbols_of

__all__ = ["applied"]

aten = torch.ops.aten

_STEPS_PER_GATHER = 8  # more arithmetic than this repays the vectors


def _torch_frame() -> Any:
    """The frame that has called a patched function."""
    caller: Any = sys._getframe(1)
    while caller.f_globals["__name__"].startswith("nzpass._torch"):
        caller = caller.f_back
    return caller


# The way in. Dynamo calls these before it calls any backend, so there is no moment at which to
# apply them: they stay, and `ours` passes the frames of other backends through untouched.


@patch((convert_frame.ConvertFrameAssert, "__call__"))
def compiling_a_frame(stock: Any, ours: Any, *args: Any, **kwargs: Any) -> Any:
    """Dynamo reads its capture flags before it calls a backend, which thus cannot set them."""
    return ours(functools.partial(stock, *args, **kwargs), *args[:2])


@patch((eval_frame.OptimizeContext, "__call__"))
def wrapping_a_function(stock: Any, ours: Any, context: Any, fn: Any) -> Any:
    """Dynamo skips, for every backend, a function that it gave up on under one.

    Its wrapper also takes longer than a small graph does.
    """
    return ours(context, fn, stock(context, fn))


# While Dynamo traces.


@patch((utils, "run_node"))
def calls(stock: Any, on_call: Any, tracer: Any, node: Any, a: Any, k: Any, module: Any) -> Any:
    """Torch traces many calls on a count wrongly, and shows a backend only the finished graph."""
    return on_call(node, a, k, lambda args, kwargs: stock(tracer, node, args, kwargs, module))


@patch((functions.WrapperUserFunctionVariable, "call_function"))
def cached_functions(stock: Any, on_call: Any, variable: Any, *args: Any) -> Any:
    """Dynamo traces through functools.lru_cache, so the function runs at every call."""
    wrapper, run = variable.wrapper_obj, functools.partial(stock, variable, *args)
    is_torchs = (getattr(wrapper, "__module__", None) or "").partition(".")[0] == "torch"
    return on_call(run) if hasattr(wrapper, "cache_info") and not is_torchs else run()


@patch((trace_rules, "is_callable_allowed"), versions=(13, 14))
def whole_functions(stock: Any, functions: Collection[Any], function: Any) -> Any:
    """Dynamo inlines torch.nn.functional, some of which branches on a count in Python."""
    return any(function is each for each in functions) or stock(function)


@patch((InstructionTranslator, "dispatch_table"), wraps=False)
def resuming_at_operators(stock: list[Any]) -> list[Any]:
    """Dynamo resumes after a graph break at a call, but not after one at an operator."""
    resumable = break_graph_if_unsupported(push=True, msg_prefix="The graph breaks at an operator")
    pattern = re.compile("(BINARY|INPLACE)_(?!SUBSCR|SLICE).*|COMPARE_OP")
    codes = {code for name, code in dis.opmap.items() if pattern.fullmatch(name)}
    return [resumable(step) if code in codes else step for code, step in enumerate(stock)]


@patch((symbolic_convert, "guard_bool"), (InstructionTranslatorBase, "call_function"))
def resuming_at_counts(stock: Any, *args: Any, **kwargs: Any) -> Any:
    """Dynamo resumes after `if count > 0`, but crashes at `if count` and at `kept.tolist()`."""
    try:
        return stock(*args, **kwargs)
    except GuardOnDataDependentSymNode as error:
        raise exc.UserError(exc.UserErrorType.ANTI_PATTERN, str(error)) from error


@patch(
    (UserFunctionVariable, "get_code"),
    (NestedUserFunctionVariable, "get_code"),
    (functions, "init_cellvars"),
)
def rewritten_functions(stock: Any, rewrite: Any, *args: Any) -> Any:
    """Dynamo has no way to trace both arms of an `if`. `rewrite` gives code that has a `cond`."""
    if stock.__name__ == "get_code":
        return rewrite(stock(*args))
    return stock(*args[:-1], rewrite(args[-1]))


@patch((OutputGraph, "call_user_compiler"))
def finished_graphs(stock: Any, ours: Any, output: Any, module: Any, *args: Any, **k: Any) -> Any:
    """No backend sees the whole of Dynamo's graph under DDP, or any of it in an export."""
    return ours(module, lambda: stock(output, module, *args, **k))


@patch((sympy.Basic, "__new__"), (fx.Graph, "create_node"))
def deadlines(stock: Any, check: Any, *args: Any, **kwargs: Any) -> Any:
    """Nothing bounds the time of a compile, and sympy may never finish with one size."""
    check()
    return stock(*args, **kwargs)


@patch((fake_tensor.log, "disabled"), wraps=False)
def quiet_fakes(stock: bool) -> bool:
    """Torch logs a traceback for each fake call that fails, even if its caller recovers."""
    return True


@patch((fake_impls, "op_implementations_dict"), versions=(11, 12), wraps=False)
def right_dtypes(stock: dict[Any, Any]) -> dict[Any, Any]:
    """Torch traces counts and inverses with the dtype of the input."""

    def cast(fake: Tensor, dtype: torch.dtype) -> Tensor:
        return fake if fake.dtype == dtype else fake.new_empty(fake.shape, dtype=dtype)

    def unique(mode: Any, op: Any, *args: Any, **kwargs: Any) -> Any:
        values, *numbers = stock[op](mode, op, *args, **kwargs)
        return values, *(cast(each, torch.int64) for each in numbers)

    def bincount(mode: Any, op: Any, bins: Any, weights: Any = None, *rest: Any) -> Any:
        sums = torch.float32 if getattr(weights, "dtype", None) == torch.float32 else torch.float64
        counts = stock[op](mode, op, bins, weights, *rest)
        return cast(counts, torch.int64 if weights is None else sums)

    uniques = aten._unique2.default, aten.unique_dim.default, aten.unique_consecutive.default
    return stock | dict.fromkeys(uniques, unique) | {aten.bincount.default: bincount}


@patch((ShapeEnv, "_update_var_to_range"), versions=(11, 12, 13, 14, 15))
def small_counts(stock: Any, env: Any, symbol: Any, bounds: Any, *args: Any, **kwargs: Any) -> None:
    """A size that is asserted to be 0 or 1 stays a symbol, taken for 1 only in some places.

    An assert that it is at most 1 becomes one that it is at most 2.
    """
    bounded = symbol in env.size_like and bounds.upper < 2
    if bounded and (bounds.is_singleton() or env.var_to_range[symbol].upper >= 2):
        env.size_like.discard(symbol)
    stock(env, symbol, bounds, *args, **kwargs)


@patch((FakeImplCtx, "create_unbacked_symint"), wraps=False)
def small_results(stock: Any) -> Any:
    """The older way to write a fake rule, which torchvision's nms has, promises a size of 2."""
    return FakeImplCtx.new_dynamic_size


@patch((torch._prims_common, "are_strides_like_channels_last_or_false"))
def channels_last_batches(stock: Any, shape: Any, strides: Any) -> Any:
    """Torch takes a batch that may be empty for contiguous, and so mistakes a kernel's strides."""
    return stock([2, *shape[1:]] if len(shape) and is_sized(shape[0]) else shape, strides)


@patch((fake_impls, "op_implementations_dict"), wraps=False)
def channels_last_convolutions(stock: dict[Any, Any]) -> dict[Any, Any]:
    """For the same reason, `reshape` may copy a convolution's result where eager takes a view."""

    def convolve(mode: Any, op: Any, input: Tensor, *args: Any, **kwargs: Any) -> Any:
        result = stock[op](mode, op, input, *args, **kwargs)
        if not is_sized(input) or any(map(is_sized, (*input.shape[1:], *input.stride()))):
            return result
        with mode:
            pair = input.new_empty_strided([2, *input.shape[1:]], input.stride())
        strides = stock[op](mode, op, pair, *args, **kwargs).stride()
        with mode:
            return result.new_empty_strided(result.shape, strides)

    return stock | {aten.convolution.default: convolve}


@patch(("torch.distributed.tensor._ops.utils", "is_tensor_shardable"), versions=(13, 14, 15, 16))
def unsharded_counts(stock: Any, *args: Any, **kwargs: Any) -> Any:
    """DTensor asks whether a count is large enough to shard. Unless that is known, it is not."""
    return stock(*args[:2], allow_unbacked_sharding=False)


# While AOTAutograd traces.


@patch((fx.traceback, "set_stack_trace"))
def derivatives(stock: Any, trail: list[str], stack: list[str]) -> None:
    """An error in a derivative does not say whose it is. `trail` gets that call's stack trace."""
    trail[:] = stack[:1]
    stock(stack)


@patch((ShapeEnv, "guard_or_defer_runtime_assert"))
def late_asserts(stock: Any, review: Any, env: Any, condition: Any, *a: Any, **k: Any) -> Any:
    """A decomposition or a derivative may assert more of a count than eager requires."""
    before, holds = env.num_deferred_runtime_asserts, stock(env, condition, *a, **k)
    place = fx.traceback.get_current_meta().get("stack_trace")
    if place and env.num_deferred_runtime_asserts > before:
        review(place, condition.xreplace(env.unbacked_renamings))
    return holds


@patch((ShapeEnv, "_evaluate_expr"))
def product_strides(stock: Any, env: Any, condition: Any, *args: Any, **kwargs: Any) -> Any:
    """The backward of a matrix product compares strides that hold a count.

    It does so only to choose between a product and its transpose, which are equal for any count.
    """
    try:
        return stock(env, condition, *args, **kwargs)
    except GuardOnDataDependentSymNode:
        running = type(torch._C._current_autograd_node()).__name__
        if not isinstance(condition, sympy.Eq) or running not in ("MmBackward0", "AddmmBackward0"):
            raise
        two = dict.fromkeys(symbols_of(condition), sympy.Integer(2))
        return stock(env, condition.xreplace(two))


@patch((ShapeEnv, "_rename_unbacked_to"), versions=(15, 16))
def renamed_counts(stock: Any, env: Any, old: sympy.Symbol, new: sympy.Symbol) -> None:
    """The trace knows a count only by its old name, so it fails at a reshape in place."""
    stock(env, old, new)
    if (mode := get_proxy_mode()) and old in (tracked := mode.tracer.sympy_expr_tracker):
        tracked.setdefault(new, tracked[old])


@patch(("torch._higher_order_ops.cond", "create_bw_fn"))
def dense_gradients(stock: Any, *args: Any, **kwargs: Any) -> Any:
    """cond's backward fails if one arm's gradient is expanded, as that of a sum is."""
    backward = stock(*args, **kwargs)
    dense = functools.partial(Tensor.clone, memory_format=torch.contiguous_format)
    return lambda *given: tree_map_only(Tensor, dense, backward(*given))


@patch((fx.Node, "is_impure"))
def kept_all_to_alls(stock: Any, node: fx.Node, *args: Any, **kwargs: Any) -> bool:
    """A rank with an empty shard drops DTensor's all-to-all as dead code, and the others hang."""
    return getattr(node.target, "namespace", None) == "_dtensor" or stock(node, *args, **kwargs)


@patch((fx.Node, "is_impure"))
def fixed_counts(stock: Any, node: fx.Node, *args: Any, **kwargs: Any) -> bool:
    """A selection whose count must be a constant is dropped as dead code, with that check."""
    values = tree_leaves(node.meta.get("val", ())) if bound_symbols(node) else ()
    return bool(values and not any(map(is_sized, values))) or stock(node, *args, **kwargs)


@patch((compile_fx, "select_decomp_table"), wraps=False)
def own_decompositions(stock: Any, own: Mapping[Any, Any]) -> Any:
    """Inductor takes sites apart, and turns its caches off if it is given another table."""
    return Decompositions(own)


@patch((graph_compile, "collect_bw_donated_buffer_idxs"))
def undonated(stock: Any, *args: Any) -> list[int]:
    """A backward that is compiled before it runs overwrites what was saved, so it runs once."""
    return []


@patch((runtime_wrappers, "_create_runtime_wrapper"), versions=(13, 14, 15, 16))
def light_calls(stock: Any, compiled: Any, **facts: Any) -> Any:
    """AOTAutograd's and Inductor's wrappers take longer than a small graph does."""
    plain = not (facts["trace_joint"] or facts["disable_amp"])
    return light_wrapper(stock(compiled, **facts), compiled, facts["runtime_metadata"], plain)


# While Inductor compiles.


@patch((FakeTensorProp, "run_node"))
def reading_afresh(stock: Any, interpreter: Any, node: fx.Node) -> Any:
    """Inductor drops the copy in `a.item() + a.clone().item()`, and misses the second symbol."""
    for source in node.all_input_nodes if bound_symbols(node) else ():
        if isinstance(fake := interpreter.env.get(source), Tensor):
            for memo in MEMOS:
                setattr(fake, memo, None)
    return stock(interpreter, node)


@patch((SizeVarAllocator, "evaluate_min"), (SizeVarAllocator, "evaluate_max"))
def exact_extremes(stock: Any, sizes: Any, *pair: Any) -> Any:
    """Inductor guesses which of two sizes is the smaller, and so takes max(count, 0) for 0."""
    extreme = Min if stock.__name__ == "evaluate_min" else Max
    return extreme(*pair) if any(map(symbols_of, pair)) else stock(sizes, *pair)


@patch(
    (ir.DynamicSliceSize, "get_free_symbol_uses"),
    (ir.DynamicSelectStorageOffset, "get_free_symbol_uses"),
    versions=(11,),
)
def slices_wait(stock: Any, node: Any, unbacked_only: bool = False) -> Any:
    """Inductor overlooks these fields, and so may slice a selection before it reads the count."""
    fields = (vars(node).get(name) for name in ("size", "step", "base_offset", "base_dim_stride"))
    return stock(node, unbacked_only).union(*(get_free_symbols(f, unbacked_only) for f in fields))


@patch((lowering, "mutate_to"), versions=(11, 12, 13, 14))
def buffered_copies(stock: Any, target: Any, source: Any, *args: Any, **kwargs: Any) -> Any:
    """Inductor drops the clone of `old = h[:-1].clone(); h[1:] = old`, and copies within `h`."""
    view = source.data if isinstance(source, ir.TensorBox) else source
    if isinstance(view, ir.BaseView) and view.get_read_names() & target.get_read_names():
        source = lowering.clone(ir.TensorBox(view))
        source.realize()
    return stock(target, source, *args, **kwargs)


@patch((lowering, "mutate_to"), versions=(13, 14, 15, 16))
def direct_writes(stock: Any, target: Any, source: Any, *args: Any, **kwargs: Any) -> Any:
    """For `out[i, :n] = x[m]`, Inductor copies the result, with a kernel of its own for each i."""
    return target if write_into(target, source) else stock(target, source, *args, **kwargs)


@patch((reinplace, "inplaceable_ops"), wraps=False)
def safe_scatters(stock: dict[Any, Any]) -> dict[Any, Any]:
    """Inductor scatters in place even where the values or the indices lie in the target.

    It also overlooks that it computes the parts of a `cat` in the memory of the whole, and that it
    cannot write through a view of another dtype. From torch 2.15 it errs only the other way, and
    writes all of a tensor again for a slice whose length is a count.
    """

    def has_hidden_alias(target: fx.Node) -> bool:
        calls = functools.partial(target.graph.find_nodes, op="call_function")
        cats, aliases = calls(target=aten.cat.default), calls(target=aten.view.dtype)
        shared = (
            (cat, part) for cat in cats for part in cat.all_input_nodes if len(part.users) > 1
        )
        aliases += [node for pair in shared for node in pair]
        storages = {storage_of(node.meta.get("val")) for node in aliases}
        return storage_of(target.meta.get("val")) in storages - {None}

    def allowed(op: Any, node: Any) -> bool:
        if has_hidden_alias(node.args[stock[op].mutated_arg]):
            return False
        if op is reinplace._generalized_scatter:
            # For `out[i, :n] = rows`, Inductor would rather write all of `out` again, for each i.
            return bool(symbols_of(node.args[1].meta["val"])) or stock[op].extra_check(node)
        others = list(node.args)
        target = others.pop(stock[op].mutated_arg)
        written, *read = (
            storage_of(getattr(n, "meta", {}).get("val")) for n in (target, *tree_leaves(others))
        )
        return (written is None or written not in read) and stock[op].extra_check(node)

    return stock | {
        op: dataclasses.replace(entry, extra_check=functools.partial(allowed, op))
        for op, entry in stock.items()
        if isinstance(entry.mutated_arg, int)
    }


@patch((reinplace, "_decompose_scatter_mutating"), versions=(11,))
def stored_targets(stock: Any, *args: Any) -> fx.Node:
    """A `select` copies a tensor that has a count and no buffer yet, so a write to it is lost."""
    target: fx.Node = stock(*args)
    target.meta["inductor_realize_to_strides"] = target.op == "call_function"
    return target


@patch((graph, "lowerings"), versions=(11,), wraps=False)
def unpadded_sorts(stock: Mapping[Any, Any]) -> Any:
    """Triton's sort of a tensor that has a count takes its padding for rows."""

    def sort(op: Any, x: Any, *args: Any, **kwargs: Any) -> Any:
        counted = any(map(symbols_of, x.get_size()))
        own = lowering.fallback_handler(op, add_to_fallback_set=False) if counted else stock[op]
        return own(x, *args, **kwargs)

    sorts = aten.sort.default, aten.sort.stable
    return ChainMap({op: functools.partial(sort, op) for op in sorts}, stock)  # type: ignore[arg-type]


@patch((scheduler.Scheduler, "compute_dependencies"))
def checks_first(stock: Any, owner: Any) -> None:
    """Inductor may run a kernel before the check that keeps its indices in range."""
    wait_for_checks(owner.nodes)
    stock(owner)


@patch((scheduler.Scheduler, "should_partition"))
def uncaptured_counts(stock: Any, owner: Any, node: Any, *args: Any, **kwargs: Any) -> Any:
    """Inductor records another CUDA graph, and keeps its memory, for each value of a count."""
    return stock(owner, node, *args, **kwargs) or (
        "a size that depends on the data"
        if any(map(symbols_of, scheduler.get_scheduler_node_symbol_uses(node)))
        else None
    )


@patch((cpp.KernelGroup, "codegen_group"))
def vector_masks(stock: Any, header: str, *args: Any, **kwargs: Any) -> str:
    """On the CPU, storing a vector of bools takes as long as some fifty other instructions."""
    code, prefix = stock(*args, **kwargs), f"{reliances.CPP_PREFIX}\n"
    # The header has vector extensions that g++ and clang++ know, and MSVC does not.
    wanted = "VecMask" in code and "bool*" in code and sys.platform != "win32"
    return str(code.replace(prefix, prefix + header, 1) if wanted else code)


@patch((cpp.KernelGroup, "codegen_group"))
def parallel_errors(stock: Any, *args: Any, **kwargs: Any) -> str:
    """An index that is out of range ends the process, if the loop runs on several threads.

    With clang on Linux, a reduction also keeps the share of only one thread.
    """
    code = openmp.carried_out(stock(*args, **kwargs))
    return openmp.numbered_threads(code) if openmp.has_two_runtimes() else code


@patch((cpp.CppKernelProxy, "codegen_functions"))
def masked_loads(stock: Any, proxy: Any, functions: Any, sizes: Any) -> Any:
    """A vector's masked load ignores the end of its loop, and for bools also its mask.

    So padding reads beside its input, which for an empty one is the null pointer.
    """
    blocks = (b for body in cpp_utils._get_loop_body(functions) for b in body.subblocks.values())
    loads = [n for block in blocks for n in block.graph.find_nodes(op="call_method", target="load")]
    with contextlib.ExitStack() as scope:
        if loads:
            scope.enter_context(config.patch({"cpp.enable_loop_tail_vec": False}))
        if any(V.graph.get_dtype(load.args[1]) == torch.bool for load in loads):
            scope.enter_context(mock.patch.object(proxy, "picked_vec_isa", None))
        return stock(proxy, functions, sizes)


@patch((graph, "lowerings"), versions=(11, 12), wraps=False)
def checked_divisions(stock: dict[Any, Any]) -> Any:
    """On the CPU, dividing by a tensor of integers that holds a zero ends the process."""

    def divide(op: Any, a: Any, b: Any, **kwargs: Any) -> Any:
        integers = all(not t.get_dtype().is_floating_point for t in (a, b) if hasattr(t, "data"))
        checked = integers and hasattr(b, "data") and b.get_device().type == "cpu"
        own = lowering.fallback_handler(op, add_to_fallback_set=False) if checked else stock[op]
        return own(a, b, **kwargs)

    divisions = aten.div.Tensor_mode, aten.remainder.Tensor, aten.remainder.Scalar_Tensor
    return ChainMap(
        {op: functools.partial(divide, op) for op in (*divisions, aten.fmod.Tensor)}, stock
    )


@patch((cpp.TilingSelect, "select_tiling"))
def scalar_gathers(stock: Any, owner: Any, functions: Any, sizes: Any) -> Any:
    """On the CPU, Inductor vectorises a loop of gathers or scatters, which makes it slower."""
    chosen, bodies = stock(owner, functions, sizes), cpp_utils._get_loop_body(functions)
    indirect = sum(len(body.indirect_vars) for body in bodies)
    steps = sum(node.op == "call_method" for body in bodies for node in body.get_nodes())
    flat = all(len(tree_leaves(each)) == 1 for each in sizes)
    return ([], [], *chosen[2:]) if flat and steps <= _STEPS_PER_GATHER * indirect else chosen


@patch((codecache, "_precompile_header"))
def warm_builds(stock: Any, *args: Any, **kwargs: Any) -> Any:
    """Inductor has the compiler read all its headers before it looks for a finished build."""
    source = _torch_frame().f_locals.get(reliances.BUILT_SOURCE)
    return None if source and Path(source).with_suffix(".so").exists() else stock(*args, **kwargs)


TRACING = (
    resuming_at_operators,
    resuming_at_counts,
    quiet_fakes,
    dense_gradients,
    right_dtypes,
    small_counts,
    small_results,
    channels_last_batches,
    channels_last_convolutions,
    unsharded_counts,
)
# For a graph with a size that depends on the data, where stock's graph break hides these faults.
COUNTING = (
    channels_last_batches,
    channels_last_convolutions,
    product_strides,
    renamed_counts,
    fixed_counts,
    undonated,
    reading_afresh,
    exact_extremes,
    buffered_copies,
    direct_writes,
    safe_scatters,
    stored_targets,
    unpadded_sorts,
    checks_first,
    uncaptured_counts,
    scalar_gathers,
    masked_loads,
)
