"""Rewrites the ATen ops of one call so that each rank runs them on its own rows.

An op stays as it is only if it is known to treat rows apart. The ragged dimension of a value is
the one that has the count in its size.
"""

import math
import operator
import typing
from collections.abc import Sequence
from typing import Any

import torch
from torch import Tensor, fx

from nzpass import ops
from nzpass._torch.fakes import tree_leaves
from nzpass._torch.nodes import location, may_mutate, named_arguments
from nzpass.distributed import costs, reductions
from nzpass.distributed.plans import Group
from nzpass.distributed.ranks import Ranks
from nzpass.graph import any_count
from nzpass.graph.sizes import same_size, value
from nzpass.passes.sharded.steps import Whole, counted_dim, traced
from nzpass.report import Collective

aten = torch.ops.aten


def _ops(names: str) -> set[Any]:
    return {getattr(aten, name) for name in names.split()}


# Besides those that torch tags as pointwise.
_ELEMENTWISE = _ops(
    "_to_copy alias detach clone copy_ fill_ zero_ masked_fill masked_fill_ empty_like zeros_like"
    " ones_like full_like hardswish hardsigmoid"
    " log_sigmoid_forward floor_divide mse_loss smooth_l1_loss huber_loss soft_margin_loss"
    " binary_cross_entropy binary_cross_entropy_with_logits"
)
_DIVISIONS = _ops("div div_ floor_divide remainder remainder_ fmod fmod_")
# These add, drop or reorder dimensions.
_MOVES = _ops("t transpose permute unsqueeze squeeze stack")
_RESHAPES = _ops("view _unsafe_view")
_FILLS = _ops("expand new_empty new_zeros new_ones new_full")
_PRODUCTS = _ops("mm bmm mv dot")
# These work along the dimensions that their `dim` names.
_ALONG = _ops(
    "sum prod mean amax amin aminmax max min argmax argmin any all var std var_mean std_mean"
    " nansum logsumexp linalg_vector_norm count_nonzero _softmax _log_softmax cumsum cumprod"
    " logcumsumexp sort topk kthvalue median select slice split split_with_sizes unbind cat glu"
    " flip roll gather index_select"
) | {ops.LARGEST.overloadpacket}
# These take a batch in the first dimension of the named arguments.
_BATCHED = {
    aten.convolution: ("input",),
    aten.nll_loss_forward: ("self", "target"),
    aten.nll_loss2d_forward: ("self", "target"),
    aten._prelu_kernel: ("self",),
}
_LAST_DIMENSIONS = _ops("native_layer_norm _fused_rms_norm")
_EXTREMES = {aten.amax: True, aten.amin: False, ops.LARGEST.overloadpacket: True}


class Step:
    """One call, on one rank's rows. `graph` takes the `Rows`, and then the call's inputs.

    The ragged inputs' other dimensions may be sharded over `columns`, if it is `elementwise`.
    """

    def __init__(
        self, call: fx.Node, ragged: Sequence[fx.Node], group: Group, columns: Sequence[str]
    ) -> None:
        self.graph = graph = traced(call, group.counts)
        self.group, self.sources, self.at = group, call.all_input_nodes, location(call).quote()
        self.axes = [*group.layout.sharding_axes(), *columns]
        self.collectives: list[Collective] = []
        self.elementwise = self.only_sums = True
        self.writes = self.gathers = self.sized = self.counted = False
        self.inputs = list(graph.find_nodes(op="placeholder"))
        self.ragged = {self.inputs[self.sources.index(source)] for source in ragged}
        graph.eliminate_dead_code()
        nodes = [node for node in graph.nodes if node.op not in ("placeholder", "output")]
        with graph.inserting_before(self.inputs[0]):
            self.rows = graph.placeholder("rows")
        self._ranks = self.rows
        if columns:
            with graph.inserting_before(next(iter(nodes), graph.output_node())):
                self._ranks = graph.call_function(Ranks, (self._of_rows("like"), self.axes))
        for node in nodes:
            with graph.inserting_before(node):
                self._localise(node)
        self.results = [each in self.ragged for each in tree_leaves(graph.output_node().args)]
        for node in reversed([node for node in graph.nodes if node.op == "call_function"]):
            if not (node.users or may_mutate(node) or node.is_impure(impure_random=False)):
                graph.erase_node(node)
        self.sized |= any(user.args[1:] == ("size",) for user in self.rows.users)

    def _of_rows(self, name: str) -> fx.Node:
        return self.graph.call_function(getattr, (self.rows, name))

    def _counted(self, node: Any) -> tuple[int, int] | None:
        return counted_dim(value(node).shape, self.group.counts)

    def _dim(self, node: Any) -> int | None:
        return counted[0] if node in self.ragged and (counted := self._counted(node)) else None

    def _replace(self, node: fx.Node, new: fx.Node) -> None:
        new.meta["val"] = node.meta["val"]
        node.replace_all_uses_with(new, lambda user: user is not new)

    def _localise(self, node: fx.Node) -> None:
        op: Any = node.target
        if node.op != "call_function":
            raise Whole("has a constant tensor")
        tensors, expands = _tensors(node), op is aten.expand.default
        if op is operator.getitem:
            counted = isinstance(node.meta.get("val"), Tensor) and self._counted(node)
            self.ragged |= {node} if node.args[0] in self.ragged and counted else set()
        elif op in (aten.scalar_tensor.default, aten.arange.default):
            self._from_count(node)
        elif self.ragged.isdisjoint(tensors) and not (expands and self._counted(node)):
            if may_mutate(node):
                raise Whole("writes to a tensor that is not ragged")
        elif op in (aten.sym_size.int, aten.sym_numel.default):
            self._size(node)
        elif op.overloadpacket in _FILLS and not (expands or self._counted(node)):
            self.elementwise &= not value(node).dim()
        else:
            self._share(node, [n for n in tensors if n not in self.ragged])
            self._on_rows(node, named_arguments(op, node.args, node.kwargs))

    def _from_count(self, node: fx.Node) -> None:
        number = value(node.args[0])
        counted = isinstance(number, torch.SymInt) and counted_dim([number], self.group.counts)
        if counted and node.target is aten.arange.default:
            places = self.graph.call_method("places", (self.rows, counted[1]))
            places = self.graph.call_method("to", (places, value(node).dtype))
            self._replace(node, places)
            self.ragged.add(places)
            self.gathers, self.elementwise = True, False
        elif counted and value(node).dtype == torch.int64:
            total = self.graph.call_function(operator.mul, (self._of_rows("total"), counted[1]))
            self._replace(node, total)
            self.counted = True

    def _size(self, node: fx.Node) -> None:
        if counted := counted_dim([value(node)], self.group.counts):
            size = self.graph.call_function(operator.mul, (self._of_rows("size"), counted[1]))
            self._replace(node, size)

    def _share(self, node: fx.Node, wholes: list[fx.Node]) -> None:
        for whole in wholes:
            if self._counted(whole):
                raise Whole("pairs the rows with a tensor that is as long, but is not ragged")
            if may_mutate(node) and whole is node.args[0]:
                raise Whole("writes to a tensor that is not ragged")
            self.elementwise &= not value(whole).dim()
            shared = self.graph.call_method("shared", (self._ranks, whole))
            shared.meta["val"] = whole.meta["val"]
            node.replace_input_with(whole, shared)

    def _resized(self, node: fx.Node, input: fx.Node) -> bool:
        """Gives this rank's count to an op that takes the shape of its result, if it may."""
        if not (counted := self._counted(node)):
            return False
        if node.target is aten.expand.default and not self._aligned([input], node):
            return False
        (dim, times), shape = counted, list(node.args[1])  # type: ignore[arg-type]
        if node.target.overloadpacket in _RESHAPES:  # type: ignore[union-attr]
            before = value(input).shape[: self._dim(input)], value(node).shape[:dim]
            if not same_size(*map(math.prod, before)):
                return False
            node.target = aten.reshape.default
        shape[dim] = self.graph.call_function(operator.mul, (self._of_rows("own"), times))
        node.update_arg(1, shape)
        return True

    def _on_rows(self, node: fx.Node, given: dict[str, Any]) -> None:
        op: Any = node.target
        kind, first = op.overloadpacket, tree_leaves(node.args)[0]
        self.writes |= may_mutate(node)
        if kind in (aten.sum, aten.prod, *_EXTREMES) and self._dim(first) in self._dims(given):
            self._reduce(node, given)
            return
        if kind is aten.rand_like:
            noise = self.graph.call_method("uniform", (self.rows, first, value(node).dtype))
            self._replace(node, noise)
            self.ragged.add(noise)
            self.elementwise = False
            return
        if kind in _PRODUCTS and self._contracted(*node.args) == [True, True]:
            self._add_products(node)
            return
        if torch.Tag.pointwise in op.tags or kind in _ELEMENTWISE:
            divisor = given.get("other") if kind in _DIVISIONS else None
            if divisor in self.ragged and not value(node).is_floating_point():
                raise Whole("raises where it divides by zero")
            self._require(not given.get("reduction") and self._aligned(_tensors(node), node), node)
        else:
            self.elementwise = False
            self._require(self._keeps_rows_apart(node, given), node)
            self._check_indices(node, given)
            node.target = any_count.cumsum if kind is aten.cumsum else node.target
        results = tree_leaves(value(node))
        self._require(any(counted_dim(each.shape, self.group.counts) for each in results), node)
        self.ragged.add(node)

    def _aligned(self, operands: list[fx.Node], node: fx.Node) -> bool:
        """Whether broadcasting pairs rows with rows alone. Torch takes on trust that a count
        equals the size that it meets."""
        result = tree_leaves(value(node))[0]
        if not (counted := counted_dim(result.shape, self.group.counts)):
            return False
        for operand in operands:
            dim = counted[0] - result.dim() + value(operand).dim()
            if operand in self.ragged:
                if self._counted(operand) != (dim, counted[1]):
                    return False
            elif dim >= 0 and not same_size(value(operand).shape[dim], 1):
                return False
        return True

    def _alike(self, operands: list[fx.Node]) -> bool:
        """Whether all are ragged, and in the same way."""
        return self.ragged.issuperset(operands) and len({*map(self._counted, operands)}) == 1

    def _contracted(self, left: Any, right: Any) -> list[bool]:
        """For each factor of a matrix product, whether that sums over its rows."""
        inner = (left, value(left).dim() - 1), (right, max(value(right).dim() - 2, 0))
        return [self._dim(factor) == dim for factor, dim in inner]

    def _add_products(self, node: fx.Node) -> None:
        left, right = (self._counted(factor) or () for factor in node.args)
        self._require(left[1:] == right[1:], node)
        self.elementwise = False
        with self.graph.inserting_after(node):
            total = self.graph.call_method("sum", (self._ranks, node))
        self._replace(node, total)
        self._note(costs.reductions, "a matrix product", total, value(node).dtype)

    def _require(self, apart: Any, node: fx.Node) -> None:
        if not apart:
            raise Whole(f"has {node.target}, which may relate a row to others")

    def _dims(self, given: dict[str, Any]) -> list[int]:
        input = value(tree_leaves(list(given.values()))[0])
        named = given.get("dim", given.get("dims"))
        return [dim % max(input.dim(), 1) for dim in any_count.reduced_dims(input, named)]

    def _keeps_rows_apart(self, node: fx.Node, given: dict[str, Any]) -> Any:
        kind, first = node.target.overloadpacket, tree_leaves(node.args)[0]  # type: ignore[union-attr]
        dim, only_first = self._dim(first), self.ragged & {*_tensors(node)} == {first}
        if kind in _FILLS or kind in _RESHAPES:
            return isinstance(node.args[1], (list, tuple)) and self._resized(node, first)
        if kind in _PRODUCTS or kind is aten.addmm:
            *bias, left, right = factors = typing.cast(list[fx.Node], node.args)
            batched = kind is aten.bmm and 0 in map(self._dim, factors)
            fitting = self._alike([left, right]) if batched else self._aligned(bias, node)
            one = batched or (left in self.ragged) != (right in self.ragged)
            return fitting and one and not any(self._contracted(left, right))
        if kind is aten.slice and dim in self._dims(given):
            return not given["start"] and given["step"] == 1 and given["end"] in (None, 2**63 - 1)
        if kind is aten.index_select:
            return dim is None or (only_first and dim not in self._dims(given))
        if kind in _ALONG:
            return self._alike(_tensors(node)) and dim not in self._dims(given)
        if kind is aten.index:
            indices = list(filter(None, given["indices"]))
            if any(value(index).dtype in (torch.bool, torch.uint8) for index in indices):
                return False
            if dim is None:
                return self._alike(indices) and len({value(i).dim() for i in indices}) == 1
            return only_first and not any(given["indices"][dim:][:1])
        if kind in _BATCHED:
            named = [given[name] for name in _BATCHED[kind]]
            return self.ragged & {*_tensors(node)} == {*named} and self._alike(named) and dim == 0
        if kind in _LAST_DIMENSIONS:
            return only_first and dim < value(first).dim() - len(given["normalized_shape"])
        if kind is aten.embedding:
            return dim is None and not (given["scale_grad_by_freq"] or given["sparse"])
        if kind is aten.isin:
            return only_first and given.get("test_elements") is not first
        return kind in _MOVES and self._alike(_tensors(node))

    def _check_indices(self, node: fx.Node, given: dict[str, Any]) -> None:
        """An index that is out of range on one rank has to raise on all."""
        kind = node.target.overloadpacket  # type: ignore[union-attr]
        indexed = []
        if kind in (aten.nll_loss_forward, aten.nll_loss2d_forward):
            indexed = [(given["target"], 1)]
        elif kind in (aten.gather, aten.index_select):
            indexed = [(given["index"], given["dim"])]
        elif kind is aten.embedding:
            indexed = [(given["indices"], 0)]
        elif kind is aten.index:
            indexed = [(index, dim) for dim, index in enumerate(given["indices"]) if index]
        for index, dim in indexed:
            end = self.graph.call_method("size", (node.args[0], dim))
            least = self.graph.call_function(operator.mul, (end, -(kind is aten.index)))
            message = f"An index is out of bounds, on this rank or another.\n\n{self.at}"
            arguments = self._ranks, index, least, end, given.get("ignore_index"), message
            node.replace_input_with(index, self.graph.call_method("inside", arguments))
            what = "a check of the indices"
            self.collectives += costs.reductions(what, self.group.layout, self.axes, 8)

    def _reduce(self, node: fx.Node, given: dict[str, Any]) -> None:
        kind, dtype = node.target.overloadpacket, value(node).dtype  # type: ignore[union-attr]
        input, dims = node.args[0], self._dims(given)
        self.elementwise &= kind is aten.sum and len(dims) == value(input).dim()
        self.only_sums &= kind is aten.sum
        if kind in _EXTREMES:
            if node.target is not ops.LARGEST:
                self.graph.call_method("require_any", (self.rows,))
                self.sized = True
            arguments = self._ranks, input, dims, self._dim(input), _EXTREMES[kind]
            result = self.graph.call_function(reductions.extreme, arguments)
            self._note(costs.gathers, "the extremes", node, dtype)
        elif kind is aten.prod:
            result = self.graph.call_function(reductions.product, (self._ranks, input, dims, dtype))
            self._note(costs.gathers, "the products", node, reductions.widened(dtype))
        else:
            result = self.graph.call_function(reductions.total, (self._ranks, input, dims, dtype))
            self._note(costs.reductions, "a sum", node, reductions.widened(dtype))
        if value(node).dim() < value(input).dim():
            result = self.graph.call_method("squeeze", (result, dims))
        self._replace(node, result)

    def _note(self, collectives: Any, what: str, node: fx.Node, dtype: torch.dtype) -> None:
        size = math.prod(costs.typical(value(node).shape)) * dtype.itemsize
        self.collectives += collectives(what, self.group.layout, self.axes, size)


def _tensors(node: fx.Node) -> list[fx.Node]:
    return [n for n in node.all_input_nodes if isinstance(n.meta.get("val"), Tensor)]
