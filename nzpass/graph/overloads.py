"""The overloads that the rewrites have rules for.

One name may stand for unrelated operations: `view.dtype` is no reshape, `max.other` no reduction,
`prims::div` rounds integers and `nzpass::expand` writes. So a rule is chosen by `operation`, which
knows only the overloads that are listed here.
"""

from typing import Any

import torch
from torch import fx

from nzpass import ops
from nzpass._torch.inductor import force_stride_order
from nzpass._torch.nodes import OpOverload
from nzpass.graph.sizes import value
from nzpass.ops.predicate import BITWISE, COMPARISONS, CPP_FUNCTIONS, FUNCTIONS

aten, prims = torch.ops.aten, torch.ops.prims

_ONLY_DEFAULT = (
    # Pointwise.
    *(*FUNCTIONS, *CPP_FUNCTIONS, "neg", "abs", "isnan", "isinf", "relu", "sign", "reciprocal"),
    *("rsqrt", "maximum", "minimum", "bitwise_not", "logical_not", "logical_and", "logical_or"),
    *("logical_xor", "_to_copy", "copy", "clone"),
    # Views, copies and factories.
    *("alias", "detach", "view", "reshape", "_unsafe_view", "expand", "permute", "t", "unsqueeze"),
    *("contiguous", "cat", "split_with_sizes", "flip", "select_scatter", "slice_scatter", "repeat"),
    *("constant_pad_nd", "pad", "full", "scalar_tensor", "full_like", "new_full", "zeros", "ones"),
    *("zeros_like", "ones_like", "empty_like", "new_zeros", "new_ones"),
    # Products, and work along a dimension.
    *("mm", "bmm", "addmm", "baddbmm", "matmul", "linear", "mv", "convolution"),
    *("convolution_backward", "cumsum", "cumprod", "topk", "_softmax", "_log_softmax", "logsumexp"),
    *("amax", "amin", "argmax", "argmin", "logcumsumexp"),
    # Gathers and scatters.
    *("gather", "index_select", "embedding", "index_put", "_unsafe_index_put", "scatter_add"),
    *("index_add", "_unsafe_masked_index", "_unsafe_masked_index_put_accumulate", "as_strided"),
)
_OVERLOADS = {
    **dict.fromkeys(_ONLY_DEFAULT, "default"),
    **dict.fromkeys((*COMPARISONS, *BITWISE, "add", "sub", "mul", "fmod"), "Tensor Scalar"),
    **dict.fromkeys(("clamp_min", "clamp_max"), "default Tensor"),
    **dict.fromkeys(("select", "transpose", "unbind", "softmax", "log_softmax"), "int"),
    **dict.fromkeys(("slice", "split", "index", "_unsafe_index"), "Tensor"),
    **dict.fromkeys(("any", "all", "squeeze"), "default dim dims"),
    **dict.fromkeys(("max", "min", "mean"), "default dim"),
    **dict.fromkeys(("var", "var_mean"), "default dim correction"),
    "div": "Tensor Scalar Tensor_mode Scalar_mode",
    "floor_divide": "default Scalar",
    "remainder": "Tensor Scalar Scalar_Tensor",
    "pow": "Tensor_Tensor Tensor_Scalar Scalar",
    "where": "self Scalar ScalarSelf ScalarOther",
    "sum": "default dim_IntList",
    "prod": "default dim_int",
    "sort": "default stable",
    "flatten": "using_ints",
    "empty": "memory_format",
    "scatter": "src value reduce value_reduce",
    "scatter_reduce": "two",
}
_OPERATIONS: dict[Any, str] = {
    **{
        getattr(getattr(aten, name), overload): name
        for name, overloads in _OVERLOADS.items()
        for overload in overloads.split()
    },
    **{
        getattr(getattr(aten, f"__{name}__"), overload): f"bitwise_{name}"
        for name in ("and", "or", "xor")
        for overload in ("Tensor", "Scalar")
    },
    prims.convert_element_type.default: "convert_element_type",
    prims.iota.default: "iota",
    force_stride_order: "alias",
    prims.rev.default: "flip",
    ops.LARGEST: "_largest",
}


def operation(node: fx.Node) -> str:
    """What a node does, or "" if its overload is not listed."""
    return _OPERATIONS.get(node.target, "")


def label(node: fx.Node) -> str:
    """The name of any overload, to show it or to estimate its cost. It proves nothing."""
    return node.target.overloadpacket.__name__ if isinstance(node.target, OpOverload) else ""


def is_pointwise(node: fx.Node) -> bool:
    """Whether each element of its one result comes from the same place of each operand."""
    if not isinstance(fake := value(node), torch.Tensor):
        return False
    # The integer divisions of prims have no rule, and would trap in the padding.
    known = ("aten", "prims") if fake.is_floating_point() else ("aten",)
    tags = (
        getattr(node.target, "tags", ()) if getattr(node.target, "namespace", "") in known else ()
    )
    converts = operation(node) in ("convert_element_type", "_to_copy", "copy")
    return converts or torch.Tag.pointwise in tags
