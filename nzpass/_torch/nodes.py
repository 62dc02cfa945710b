"""What a node of an FX graph does, and where it comes from."""

import operator
import re
import types
from collections.abc import Callable, Mapping, Sequence
from pathlib import Path
from typing import Any

import torch
import torch.nn.functional as F
from torch import fx
from torch._ops import OpOverload
from torch.fx._lazy_graph_module import _LazyGraphModule

from nzpass.report import Location

__all__ = ["OpOverload"]

read_scalar = torch.ops.aten._local_scalar_dense.default
assert_scalar = torch.ops.aten._assert_scalar.default
check = torch._check
_BUILTINS = [
    name
    for name in dir(torch._C._VariableFunctions)
    if name in vars(torch) and name not in torch.functional.__all__ and name[0] != "_"
]
SHAPE_READS = "size", "numel", "nelement", "len", "dim"
_PACKAGE = f"{Path(__file__).parents[1]}/"
_FRAME = re.compile(r'^\s*File "(.*)", line (\d+), in ', re.MULTILINE)
_IN_PLACE = re.compile(r"i(add|sub|mul|truediv|floordiv|mod|pow|and|or|xor)|(?!and_|or_|not_)\w+_")


def is_ours(file: str) -> bool:
    return file.startswith(_PACKAGE)


def is_programs(file: str) -> bool:
    return not file.startswith((f"{torch.__path__[0]}/", _PACKAGE))


def innermost(stack: Sequence[Location]) -> Location:
    """The last line of a stack, outside torch and nzpass if there is one."""
    outside = [each for each in stack if is_programs(each.file)]
    return (outside or stack or [Location("<graph>", 0)])[-1]


def stack_of(node: fx.Node) -> list[Location]:
    frames = _FRAME.findall(node.meta.get("stack_trace") or "")
    return [Location(file, int(line)) for file, line in frames]


def location(node: fx.Node) -> Location:
    return innermost(stack_of(node))


def source_function(node: fx.Node) -> str:
    """The name of the torch function that the user called, or "" if it is not recorded."""
    stack = node.meta.get("source_fn_stack")
    function = stack[-1][1] if stack else ""
    return function if isinstance(function, str) else getattr(function, "__name__", "")


def spelling(node: fx.Node) -> str:
    """The method, or the function of torch or `operator`, that a node of Dynamo's graph calls."""
    if node.op == "call_method":
        return str(node.target).removeprefix("__").removesuffix("__")
    name = replaced_builtin(node.target) or getattr(node.target, "__name__", "")
    return name if any(vars(m).get(name) is node.target for m in (torch, operator, F)) else ""


def overloads_of(name: str) -> list[Any]:
    """Those of the ATen operator of this name, if there is one."""
    packet = getattr(torch.ops.aten, name, None)
    return [getattr(packet, each) for each in getattr(packet, "overloads", tuple)()]


def replaced_builtin(target: Any) -> str:
    """The name of the builtin of torch that a library has put this wrapper in the place of."""
    names = _BUILTINS if isinstance(target, types.FunctionType) else ()
    return next((name for name in names if vars(torch)[name] is target), "")


def label(node: fx.Node) -> str:
    """The name of any overload, to show it or to estimate its cost. It proves nothing."""
    return node.target.overloadpacket.__name__ if isinstance(node.target, OpOverload) else ""


def function_of(node: fx.Node) -> Any:
    """What a node of Dynamo's graph calls, as a function."""
    if node.op == "call_function":
        return node.target
    name = str(node.target)
    return lambda self, *args, **kwargs: getattr(self, name)(*args, **kwargs)


def is_aten(target: Any) -> bool:
    """Whether it is an overload of ATen's, or a packet of them, as Dynamo gives for `x.mT`."""
    return getattr(target, "namespace", "") == "aten" or getattr(
        target, "_qualified_op_name", ""
    ).startswith("aten::")


def is_assertion(node: fx.Node) -> bool:
    """Whether it states a condition on sizes, which the shape environment has too."""
    ranges = (
        torch.ops.aten.sym_constrain_range.default,
        torch.ops.aten.sym_constrain_range_for_size.default,
    )
    return node.target in (assert_scalar, check, torch._check_is_size, *ranges)


def is_tangent(node: fx.Node) -> bool:
    """Whether it is an input of a joint graph that only the backward has."""
    joint = node.op == "placeholder" and str(node.target).startswith("tangents")
    return joint and any(in_backward(user) for user in node.users)


def in_backward(node: fx.Node) -> bool:
    # The writes to a forward's inputs come last, and get the backward's tag.
    tag = node.meta.get("partitioner_tag")
    return tag in ("is_backward", "must_be_in_backward") and not may_mutate(node)


def keep_out_of_backward(node: fx.Node) -> None:
    """The partitioner would run a forward node that has a side effect in both graphs."""
    if "partitioner_tag" in node.meta and not in_backward(node):
        node.meta["partitioner_tag"] = "must_be_in_forward"


def all_nodes(module: fx.GraphModule) -> list[fx.Node]:
    """The nodes of a module's graph and of its subgraphs."""
    parts = (part for part in module.modules() if isinstance(part, fx.GraphModule))
    return [node for part in parts for node in part.graph.nodes]


def forward_of(module: fx.GraphModule) -> Callable[..., Any]:
    """A lazy module's own forward would call the global module hooks."""
    _LazyGraphModule.force_recompile(module)
    return module.forward


def mark_local(node: fx.Node) -> None:
    """Marks a node of Dynamo's graph, and all that it is traced to, as part of a sharded site."""
    node.meta["custom"] = {**node.meta.get("custom", {}), "nzpass": "local"}


def name_site(node: fx.Node, name: str) -> None:
    """Has the report call the site that a node is traced to by the name of the user's call."""
    node.meta["custom"] = {**node.meta.get("custom", {}), "nzpass_site": name}


def site_name(node: fx.Node) -> str:
    return str(node.meta.get("custom", {}).get("nzpass_site", ""))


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


def named_arguments(op: Any, args: Any, kwargs: Any) -> dict[str, Any]:
    """Every argument of a call of an ATen op, by its name in the schema."""
    named = {a.name: kwargs.get(a.name, a.default_value) for a in op._schema.arguments}
    return named | dict(zip(named, args, strict=False))


def first_argument(args: Sequence[Any], kwargs: Mapping[str, Any]) -> Any:
    """The tensor that a Python call works on, wherever it stands among keywords."""
    named = (kwargs.get("input"), *kwargs.values())
    return args[0] if args else next((t for t in named if isinstance(t, torch.Tensor)), None)
