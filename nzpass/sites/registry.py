"""Loads the ops of this folder, and finds the one that a call or a node belongs to."""

import functools
import importlib
import pkgutil
from collections.abc import Mapping, Sequence
from pathlib import Path
from typing import Any

import torch
from torch import Tensor, fx

from nzpass._torch.decompositions import WHOLE
from nzpass._torch.nodes import (
    OpOverload,
    first_argument,
    label,
    named_arguments,
    site_name,
    source_function,
)
from nzpass._torch.symbols import bound_symbols
from nzpass.graph.sizes import value
from nzpass.sites.declaration import OPS, Arguments, Op

for _module in pkgutil.iter_modules([str(Path(__file__).parent)]):
    if _module.name not in ("registry", "dtensor_dispatch"):  # which read the ops
        importlib.import_module(f"{__package__}.{_module.name}")

CHECKS_DATA = "nzpass_checks_data"  # the tracer's note on a call of such an op
SUBSCRIPTS = ("getitem", "setitem")
SPELLINGS = {spelling: op for op in OPS for spelling in op.spellings}
_OVERLOADS: dict[Any, Op] = {each: op for op in OPS if not op.is_companion for each in op.overloads}
_COMPANIONS: dict[Any, Op] = {
    each: op for op in OPS if op.is_companion for each in (*op.overloads, *op.foreign)
}


def of_call(spelling: str, args: Sequence[Any], kwargs: Mapping[str, Any]) -> Op | None:
    """The op of a Python call, if that is a site."""
    op, first = SPELLINGS.get(spelling), first_argument(args, kwargs)
    return op if op and isinstance(first, Tensor) and op.applies(spelling, args, kwargs) else None


def foreign_site(target: Any) -> Op | None:
    """The op of a call of another library's operator, by its overload or its packet."""
    return _COMPANIONS.get(
        getattr(getattr(target, "overloadpacket", target), "_qualified_op_name", "")
    )


def called(op: Op, spelling: str) -> str:
    """An op's name as the user spelled it."""
    return spelling if spelling in op.spellings and spelling not in SUBSCRIPTS else op.name


def _arguments(node: fx.Node) -> Arguments:
    given = Arguments(named_arguments(node.target, *fx.map_arg((node.args, node.kwargs), value)))
    given.node = node
    return given


def of_node(node: fx.Node) -> Op | None:
    """The op of an ATen node, if that is a site that nzpass knows."""
    op = _OVERLOADS.get(node.target)
    return op if op and op.is_site(_arguments(node)) else None


def companion_of(node: fx.Node) -> Op | None:
    """The op of an ATen node, if that is a companion with nothing in its way."""
    if not isinstance(node.target, OpOverload):
        return None
    op = _COMPANIONS.get(node.target) or _COMPANIONS.get(node.target.name())
    return op if op and op.is_site(given := _arguments(node)) and not op.obstacle(given) else None


def is_site(node: fx.Node) -> bool:
    """Whether an ATen node counts or searches its input, to learn a size or a place."""
    if node.target in _OVERLOADS:
        return of_node(node) is not None
    aten = isinstance(node.target, OpOverload) and node.target.namespace == "aten"
    return aten and torch.Tag.dynamic_output_shape in node.target.tags and bool(bound_symbols(node))  # type: ignore[union-attr]


def obstacle(node: fx.Node) -> str | None:
    """Why a site cannot be spelled with the primitives, if it cannot."""
    op = of_node(node)
    return op.obstacle(_arguments(node)) if op else "nzpass has no kernel for this operation"


def op_name(node: fx.Node) -> str:
    if name := site_name(node):
        return name
    spelling = source_function(node).rstrip("_")
    if spelling not in SPELLINGS or spelling.endswith(SUBSCRIPTS):
        spelling = label(node)
    op = SPELLINGS.get(spelling) or of_node(node)
    return called(op, spelling) if op else spelling


def may_raise(node: fx.Node) -> bool:
    """Whether a call in Dynamo's graph may get a check whose message quotes its line."""
    overloads = (each for op in OPS if op.checks_data for each in op.overloads)
    direct = any(node.target in (each, each.overloadpacket) for each in overloads)
    return bool(direct or CHECKS_DATA in node.meta or bound_symbols(node))


def _keep_whole(overload: OpOverload, *args: Any, **kwargs: Any) -> Any:
    op, given = _OVERLOADS[overload], Arguments(named_arguments(overload, args, kwargs))
    return WHOLE if op.is_site(given) and not op.obstacle(given) else NotImplemented


KEPT_WHOLE = {each: functools.partial(_keep_whole, each) for op in OPS for each in op.kept_whole}
