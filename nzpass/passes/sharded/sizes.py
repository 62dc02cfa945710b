"""Finds the reads of a ragged value's size that nothing needs, so that no count is exchanged."""

import math
import operator
from collections.abc import Mapping
from typing import Any

import torch
from torch import fx
from torch.fx.experimental.symbolic_shapes import statically_known_true

from nzpass._torch.dtensors import FAKE
from nzpass._torch.nodes import SHAPE_READS, assert_scalar, spelling
from nzpass.distributed.plans import Group, Ragged
from nzpass.graph.sizes import same_size
from nzpass.rows.ragged import RaggedCall

_SIZE, _NUMEL = torch.ops.aten.sym_size.int, torch.ops.aten.sym_numel.default


def reads_shape(node: fx.Node) -> bool:
    if node.target is getattr:  # Dynamo reads a DTensor's data-dependent size off its shard
        sizes = all(user.target is _SIZE for user in node.users)
        return node.args[1] == "shape" or (node.args[1] == "_local_tensor" and sizes)
    return node.target in (_SIZE, _NUMEL) or spelling(node) in SHAPE_READS


def _fake(argument: Any) -> Any:
    is_node = isinstance(argument, fx.Node)
    return argument.meta.get(FAKE, argument.meta.get("val")) if is_node else argument


def _counted(size: Any, measures: Mapping[fx.Node, Ragged]) -> Group | None:
    """The group whose count a node reads, as Dynamo does after each selection."""
    ragged = measures.get(size.args[0]) if getattr(size, "target", None) is _SIZE else None
    return ragged.group if ragged and (size.args[1], 1) == (ragged.dim, ragged.times) else None


def _is_obvious(condition: Any, measures: Mapping[fx.Node, Ragged]) -> bool:
    """Whether it is true of any count; a user's own check is not."""
    if len(getattr(condition, "args", ())) != 2:
        return False
    group, other = _counted(condition.args[0], measures), condition.args[1]
    if group and condition.target is operator.eq:
        return _counted(other, measures) is group
    if group and condition.target is operator.le:
        most = math.prod(group.shape), *(group.parent.counts if group.parent else ())
        return any(statically_known_true(_fake(other) >= each) for each in most)
    return bool(group) and condition.target is operator.ge and same_size(_fake(other), 0)


def unused_sizes(
    graph: fx.Graph, measures: Mapping[fx.Node, Ragged], steps: Mapping[fx.Node, RaggedCall]
) -> set[fx.Node]:
    """Those of `measures`, and of what is computed from them, that assert only the obvious, or
    give a step a shape for which it has its own count."""
    numbers, unused = set(measures), set()
    for node in graph.nodes:
        pure = getattr(node.target, "__module__", "") == "_operator" or reads_shape(node)
        scalar = isinstance(_fake(node), (torch.SymInt, torch.SymBool, int))
        if pure and scalar and not numbers.isdisjoint(node.all_input_nodes):
            numbers.add(node)

    def needs(user: fx.Node, number: fx.Node) -> bool:
        step = steps.get(user)
        return bool(step.inputs[step.sources.index(number)].users) if step else user not in unused

    for node in reversed(graph.nodes):
        obvious = node.target is assert_scalar and _is_obvious(node.args[0], measures)
        if obvious or (node in numbers and not any(needs(user, node) for user in node.users)):
            unused.add(node)
    return unused
