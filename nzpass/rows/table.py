"""The table of how each ATen overload treats dimensions. To add an op, add its name to a row.

A rewrite has to go by overloads, since one name may stand for unrelated operations: `view.dtype` is
no reshape, `max.other` no reduction, and `prims::div` rounds integers. A bare name below is the
overload `default`. An op that torch tags as pointwise needs no row, unless a rewrite asks its name.
"""

import enum
from dataclasses import dataclass
from typing import Any

import torch
from torch import Tensor, fx

from nzpass import ops
from nzpass._torch.fakes import tree_leaves
from nzpass._torch.inductor import force_stride_order
from nzpass._torch.nodes import OpOverload, named_arguments
from nzpass.graph.sizes import value
from nzpass.ops.predicate import BITWISE, COMPARISONS, CPP_FUNCTIONS, FUNCTIONS
from nzpass.rows import flows
from nzpass.rows.flows import Flow, FlowRule

aten, prims = torch.ops.aten, torch.ops.prims


class Kind(enum.Enum):
    POINTWISE = enum.auto()
    MOVE = enum.auto()  # it copies or views elements, and computes nothing
    RESHAPE = enum.auto()  # the same, and the elements keep their row-major order
    EXPAND = enum.auto()
    FILL = enum.auto()
    REDUCTION = enum.auto()
    PRODUCT = enum.auto()
    GATHER = enum.auto()
    SCATTER = enum.auto()
    OTHER = enum.auto()


@dataclass(frozen=True)
class Rule:
    name: str
    kind: Kind
    flow: FlowRule
    monoid: str = ""  # of a reduction: "sum", "prod", "amax" or "amin", whose identity it ignores


TABLE: dict[Any, Rule] = {}


def _row(kind: Kind, flow: FlowRule, names: str, monoid: str = "") -> None:
    """Each word is a name, or a name and overloads, as in `sum:default,dim_IntList`."""
    for name, _, overloads in (word.partition(":") for word in names.split()):
        for overload in (overloads or "default").split(","):
            TABLE[getattr(getattr(aten, name), overload)] = Rule(name, kind, flow, monoid)


_BINARY = (*COMPARISONS, *BITWISE, "add", "sub", "mul", "fmod")
_row(Kind.POINTWISE, flows.pointwise, " ".join(f"{name}:Tensor,Scalar" for name in _BINARY))
_row(Kind.POINTWISE, flows.pointwise, " ".join((*FUNCTIONS, *CPP_FUNCTIONS)))
_row(
    Kind.POINTWISE,
    flows.pointwise,
    """neg abs isnan isinf relu sign reciprocal rsqrt maximum minimum bitwise_not logical_not
    logical_and logical_or logical_xor clamp_min:default,Tensor clamp_max:default,Tensor
    div:Tensor,Scalar,Tensor_mode,Scalar_mode floor_divide:default,Scalar
    remainder:Tensor,Scalar,Scalar_Tensor pow:Tensor_Tensor,Tensor_Scalar,Scalar
    where:self,Scalar,ScalarSelf,ScalarOther masked_fill:Scalar,Tensor masked_fill_:Scalar,Tensor
    _to_copy clone copy copy_ fill_:Scalar,Tensor zero_ hardswish hardsigmoid log_sigmoid_forward
    _prelu_kernel log1p""",
)
_row(Kind.POINTWISE, flows.loss, "mse_loss smooth_l1_loss huber_loss soft_margin_loss")
_row(Kind.POINTWISE, flows.loss, "binary_cross_entropy binary_cross_entropy_with_logits")
_row(Kind.MOVE, flows.pointwise, "alias detach contiguous")
_row(Kind.MOVE, flows.permuted, "permute t transpose:int")
_row(Kind.MOVE, flows.along, "unsqueeze select:int unbind:int split:Tensor split_with_sizes")
_row(Kind.MOVE, flows.along, "cat stack flip roll select_scatter slice_scatter")
_row(Kind.MOVE, flows.sliced, "slice:Tensor")
_row(Kind.MOVE, flows.squeezed, "squeeze:default,dim,dims")
_row(Kind.MOVE, flows.padded, "constant_pad_nd pad")
_row(Kind.MOVE, flows.repeated, "repeat")
_row(Kind.MOVE, flows.opaque, "as_strided")
_row(Kind.RESHAPE, flows.reshaped, "view reshape _unsafe_view flatten:using_ints")
_row(Kind.EXPAND, flows.pointwise, "expand")
_row(Kind.FILL, flows.pointwise, "empty_like zeros_like ones_like full_like rand_like")
_row(Kind.FILL, flows.factory, "empty:memory_format zeros ones full scalar_tensor")
_row(Kind.FILL, flows.factory, "new_empty new_zeros new_ones new_full")
_row(Kind.REDUCTION, flows.reduction, "sum:default,dim_IntList mean:default,dim", "sum")
_row(Kind.REDUCTION, flows.reduction, "var:default,dim,correction", "sum")
_row(Kind.REDUCTION, flows.reduction, "var_mean:default,dim,correction", "sum")
_row(Kind.REDUCTION, flows.truth, "any:default,dim,dims all:default,dim,dims", "sum")
_row(Kind.REDUCTION, flows.reduction, "prod:default,dim_int", "prod")
_row(Kind.REDUCTION, flows.reduction, "amax max:default,dim argmax", "amax")
_row(Kind.REDUCTION, flows.reduction, "amin min:default,dim argmin", "amin")
_row(Kind.REDUCTION, flows.reduction, "std:correction std_mean:correction nansum logsumexp aminmax")
_row(Kind.REDUCTION, flows.reduction, "linalg_vector_norm count_nonzero:default,dim_IntList")
_row(Kind.REDUCTION, flows.reduction, "median:default,dim kthvalue")
_row(Kind.PRODUCT, flows.product, "mm bmm mv dot matmul addmm baddbmm addmv")
_row(Kind.PRODUCT, flows.linear, "linear")
_row(Kind.PRODUCT, flows.convolution, "convolution convolution_backward")
_row(Kind.GATHER, flows.index, "index:Tensor _unsafe_index:Tensor _unsafe_masked_index")
_row(Kind.GATHER, flows.gather, "gather index_select")
_row(Kind.GATHER, flows.embedding, "embedding")
_row(Kind.GATHER, flows.nll_loss, "nll_loss_forward nll_loss2d_forward")
_row(Kind.SCATTER, flows.index_put, "index_put _unsafe_index_put")
_row(Kind.SCATTER, flows.index_put, "_unsafe_masked_index_put_accumulate")
_row(Kind.SCATTER, flows.scatter, "scatter:src,value,reduce,value_reduce scatter_add index_add")
_row(Kind.SCATTER, flows.scatter, "scatter_reduce:two")
_row(Kind.OTHER, flows.along, "cumsum cumprod logcumsumexp sort:default,stable topk glu")
_row(Kind.OTHER, flows.along, "_softmax _log_softmax softmax:int log_softmax:int")
_row(Kind.OTHER, flows.normalized, "native_layer_norm _fused_rms_norm")
_row(Kind.OTHER, flows.membership, "isin:Tensor_Tensor,Tensor_Scalar")
TABLE |= {
    **{
        getattr(getattr(aten, f"__{name}__"), overload): TABLE[
            getattr(aten, f"bitwise_{name}").Tensor
        ]
        for name in ("and", "or", "xor")
        for overload in ("Tensor", "Scalar")
    },
    prims.convert_element_type.default: Rule("_to_copy", Kind.POINTWISE, flows.pointwise),
    prims.iota.default: Rule("iota", Kind.OTHER, flows.opaque),
    prims.rev.default: TABLE[aten.flip.default],
    force_stride_order: TABLE[aten.alias.default],
    ops.STORED: TABLE[aten.alias.default],
    ops.ISIN: TABLE[aten.isin.Tensor_Tensor],
    ops.LARGEST: Rule("_largest", Kind.REDUCTION, flows.reduction, "amax"),
}
_TAGGED = Rule("", Kind.POINTWISE, flows.pointwise)
_DIVISIONS = {"div", "floor_divide", "remainder", "fmod"}


def rule_of(node: fx.Node) -> Rule | None:
    op = node.target
    if op in TABLE or not isinstance(op, OpOverload) or torch.Tag.pointwise not in op.tags:
        return TABLE.get(op)
    # The integer divisions of prims round, and trap, in a way of their own.
    floating = getattr(getattr(value(node), "dtype", None), "is_floating_point", False)
    known = op.namespace == "aten" or (op.namespace == "prims" and floating)
    return _TAGGED if known and not any(a.is_out for a in op._schema.arguments) else None


def operation(node: fx.Node) -> str:
    """The name of a node's operation, or "" if its overload has no row."""
    return TABLE.get(node.target, _TAGGED).name


def kind_of(node: fx.Node) -> Kind | None:
    return rule.kind if (rule := rule_of(node)) else None


def operands_of(node: fx.Node) -> list[fx.Node]:
    """The tensors among a node's arguments, in the order of `Flow.operands`."""
    leaves = tree_leaves(named_arguments(node.target, node.args, node.kwargs))
    return [leaf for leaf in leaves if isinstance(value(leaf), Tensor)]


def results_of(node: fx.Node) -> list[Tensor]:
    return [leaf for leaf in tree_leaves(value(node)) if isinstance(leaf, Tensor)]


def flow_of(node: fx.Node) -> Flow | None:
    if not (rule := rule_of(node)):
        return None
    given = named_arguments(node.target, *fx.map_arg((node.args, node.kwargs), value))
    return rule.flow(flows.Call(given, list(map(value, operands_of(node))), results_of(node)))


def is_pointwise(node: fx.Node) -> bool:
    """Whether each element of the node's one result comes from the same place of each operand."""
    rule = rule_of(node) if isinstance(value(node), Tensor) else None
    return bool(rule and (rule.kind, rule.flow) == (Kind.POINTWISE, flows.pointwise))


def is_random(node: fx.Node) -> bool:
    tags, name = getattr(node.target, "tags", ()), getattr(node.target, "__name__", "")
    return torch.Tag.nondeterministic_seeded in tags or "rand" in name  # Inductor's have no tag


def integer_divisor(node: fx.Node) -> Any:
    """The argument of a pointwise node at whose zeros eager raises, or else None."""
    divides = getattr(node.target, "_opname", "").removesuffix("_") in _DIVISIONS
    return node.args[1] if divides and not value(node).is_floating_point() else None


def checks_values(node: fx.Node) -> bool:
    """Whether eager raises for some floating-point operands, of which 0 is not one."""
    return node.target is aten.binary_cross_entropy.default
