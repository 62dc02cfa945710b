"""Symbolic sizes, and what torch's shape environment knows of them."""

import dataclasses
from collections.abc import Callable, Mapping, Sequence
from typing import Any

import sympy
import torch
from torch import fx
from torch._dynamo.source import TensorPropertySource
from torch._guards import TracingContext
from torch.fx.experimental import symbolic_shapes
from torch.fx.experimental.sym_node import SymNode
from torch.utils._pytree import SequenceKey, tree_leaves
from torch.utils._sympy.functions import FloatPow, Min
from torch.utils._sympy.interp import sympy_interp
from torch.utils._sympy.reference import PythonReferenceAnalysis
from torch.utils._sympy.value_ranges import ValueRanges, bound_sympy

NUMBERS = torch.SymInt, torch.SymFloat, torch.SymBool


def expression(size: int | torch.SymInt) -> sympy.Expr:
    return size.node.expr if isinstance(size, torch.SymInt) else sympy.Integer(size)


def is_data_dependent(size: object) -> bool:
    return isinstance(size, torch.SymInt) and bool(symbolic_shapes.free_unbacked_symbols(size))


def is_capped(size: sympy.Expr) -> bool:
    """Whether it is the lesser of a count and a size that does not depend on the data."""
    return isinstance(size, Min) and not all(map(symbolic_shapes.free_unbacked_symbols, size.args))


def substituted(size: Any, equal: Sequence[Any]) -> Any:
    """`size`, in terms of the first of some symbols that are equal."""
    if not (equal and isinstance(size, torch.SymInt)):
        return size
    first, *others = map(expression, equal)
    replaced = size.node.expr.xreplace(dict.fromkeys(others, first))
    return size.node.shape_env.create_symintnode(replaced, hint=size.node.hint)


def symbols_of(value: object) -> set[sympy.Symbol]:
    """The data-dependent symbols in a fake value or an expression."""
    symbolic = (torch.Tensor, *NUMBERS, sympy.Basic)
    return set(symbolic_shapes.free_unbacked_symbols(value) if isinstance(value, symbolic) else ())


def is_sized(argument: object) -> bool:
    """Whether it is a number that depends on the data, or a tensor with such a size."""
    if isinstance(argument, torch.Tensor):
        return not argument.is_nested and any(map(symbols_of, argument.shape))
    return bool(symbols_of(argument))


def shape_env_of(node: fx.Node) -> symbolic_shapes.ShapeEnv:
    """The shape environment of a node whose value is a fake tensor."""
    fake = tree_leaves(node.meta["val"])[0]
    return getattr(fake, "_local_tensor", fake).fake_mode.shape_env


def bound_symbols(node: fx.Node) -> list[sympy.Symbol]:
    """The data-dependent sizes that `node` is the first to define."""
    return list(node.meta.get("unbacked_bindings") or ())


def bind_symbol(node: fx.Node, symbol: sympy.Symbol) -> None:
    """Makes the integer that `node` returns the definition of `symbol`."""
    node.meta["unbacked_bindings"] = {symbol: ()}


def bind_size(symbol: sympy.Symbol, dim: int, sharded: bool = False) -> dict[sympy.Symbol, Any]:
    """The "unbacked_bindings" of a node whose result defines `symbol` by one of its sizes."""
    local = [symbolic_shapes.InnerTensorKey("_local_tensor")] * sharded
    return {symbol: (*local, symbolic_shapes.CallMethodKey("size"), SequenceKey(dim))}


def new_size(like: fx.Node) -> torch.SymInt:
    """A data-dependent size that nothing defines yet, in the shape environment of a tensor."""
    shape_env = shape_env_of(like)
    with shape_env.ignore_fresh_unbacked_symbols():
        size = shape_env.create_unbacked_symint()
    symbolic_shapes._constrain_range_for_size(size)
    return size


def new_count() -> torch.SymInt:
    """A data-dependent size, which the call that Dynamo is tracing defines."""
    size = TracingContext.get().fake_mode.shape_env.create_unbacked_symint()  # type: ignore[union-attr]
    symbolic_shapes._constrain_range_for_size(size)
    return size  # type: ignore[no-any-return]


def free_symbols(values: Any) -> set[sympy.Symbol]:
    """All the symbols in some numbers, expressions and shapes of tensors."""
    numbers = (
        n
        for leaf in tree_leaves(values)
        for n in (
            leaf.shape
            if isinstance(leaf, (torch.Tensor))
            else leaf
            if isinstance(leaf, torch.Size)
            else [leaf]
        )
    )
    found = (n.node.expr if isinstance(n, NUMBERS) else n for n in numbers)
    return {symbol for each in found for symbol in getattr(each, "free_symbols", ())}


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
    if dropped in shape_env.replacements and shape_env.replace(dropped) != shape_env.replace(kept):
        return False  # the program has fixed it, and only its own read checks that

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


def evaluated(number: sympy.Basic, values: Mapping[sympy.Symbol, Any]) -> Any:
    """An expression, given a number or a SymInt for each of its symbols."""
    if number.is_Integer:
        return int(number)
    return sympy_interp(PythonReferenceAnalysis, dict(values), number)


def upper_bound(size: int | torch.SymInt) -> int | None:
    """A size in the example that is being compiled, with each count at the most that it may be."""
    if not isinstance(size, torch.SymInt):
        return size
    env, counts = size.node.shape_env, symbols_of(size)
    bounds = {count: env.var_to_range[count].upper for count in counts}
    for check in (c.expr for count in counts for c in env.deferred_runtime_asserts.get(count, ())):
        if isinstance(check, sympy.Le) and check.lhs in counts and not symbols_of(check.rhs):
            bounds[check.lhs] = check.rhs
    most = size.node.expr.xreplace(bounds)
    return hinted(env, most) if most.free_symbols or most.is_Integer else None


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


def as_traced(number: Any) -> sympy.Basic:
    """A number's expression, before torch replaced the symbols that it found equal to others."""
    return number.node._expr if isinstance(number, NUMBERS) else sympy.sympify(number)


def number_of(shape_env: symbolic_shapes.ShapeEnv, like: Any, new: sympy.Basic) -> Any:
    """A number of the type of `like`, whose expression is `new`."""
    if not isinstance(like, NUMBERS):
        return like
    hint = None if symbols_of(new) else like.node.hint
    return type(like)(SymNode(new, shape_env, like.node.pytype, hint))


def fresh_symbol(shape_env: symbolic_shapes.ShapeEnv, like: sympy.Symbol) -> Any:
    """A number that depends on the data, of which nothing is known but whether it is a size."""
    with shape_env.ignore_fresh_unbacked_symbols():
        if not like.is_integer:
            return shape_env.create_unbacked_symfloat()
        number = shape_env.create_unbacked_symint()
    if shape_env.var_to_range[like].lower >= 0:
        symbolic_shapes._constrain_range_for_size(number)
    return number


def new_bindings(shape_env: symbolic_shapes.ShapeEnv, result: object) -> dict[sympy.Symbol, Any]:
    """What a node's "unbacked_bindings" are, if the last fake call gave its result."""
    forget_symbols_outside(shape_env, result)
    return symbolic_shapes.compute_unbacked_bindings(shape_env, result) or {}


def is_size(shape_env: symbolic_shapes.ShapeEnv, symbol: sympy.Symbol) -> bool:
    """Whether the symbol of an input is a tensor's size or stride, and not any integer."""
    sources = shape_env.var_to_sources.get(symbol, ())
    return any(isinstance(source, TensorPropertySource) for source in sources)


def magnitude(
    shape_env: symbolic_shapes.ShapeEnv, number: sympy.Expr, limit: Callable[[sympy.Symbol], Any]
) -> Any:
    """The most that abs(number) can be, if no symbol exceeds its `limit`, unless that is None."""
    # Torch fixes a float argument that an integer is made of. A root is at most its base, or 1.
    floats = (s for s in number.free_symbols if not s.is_integer and not symbols_of(s))
    number = number.xreplace({s: shape_env.backed_var_to_val[s] for s in floats})
    roots = (power for power in number.atoms(FloatPow) if power.args[1].is_number)
    number = number.xreplace({p: p.args[0] + 1.0 for p in roots if 0 <= p.args[1] <= 1})
    ranges = {}
    for symbol in number.free_symbols:
        known, most = shape_env.var_to_range[symbol], limit(symbol)
        if most is not None and known.is_int and known.lower <= most and -most <= known.upper:
            known &= ValueRanges(-most, most)
        ranges[symbol] = known
    bounds = bound_sympy(number, ranges)
    return max(bounds.upper, -bounds.lower)
