"""Registers the primitives that only some back ends have, with their arguments as they are."""

import functools
from typing import Any

from torch import fx

from nzpass import ops
from nzpass._torch import ir
from nzpass._torch.fakes import same_storage, tree_leaves
from nzpass.graph.sizes import value
from nzpass.graph.values import is_view
from nzpass.kernels.choice import BACK_ENDS, lowering_of


def _lower(primitive: Any, *args: Any, **kwargs: Any) -> Any:
    return lowering_of(primitive, tree_leaves(args)[0])(*args, **kwargs)


def _reads_each_row_before_writing_it(node: fx.Node) -> bool:
    operands, ndims, _, base, ndim = node.args[1:]
    assert isinstance(base, fx.Node)
    pairs = zip(operands, ndims, strict=True)  # type: ignore[arg-type]
    others = [operand for operand, n in pairs if (operand, n) != (base, ndim)]
    return not is_view(base) and not any(same_storage(value(o), value(base)) for o in others)


for _primitive in (ops.GROUPED_MM, ops.GROUPED_OUTER):
    ir.always_call_eagerly(_primitive)
_TABLES = {name: set(back_end.lowering.TABLE) for name, back_end in BACK_ENDS.items()}
for _primitive in set().union(*_TABLES.values()) - _TABLES["portable"]:
    ir.lowers(_primitive)(functools.partial(_lower, _primitive))
_map = functools.partial(_lower, ops.MAP)
ir.may_run_in_place(ops.MAP, ops.MAP_IN_PLACE, 4, _reads_each_row_before_writing_it, _map)
