"""Turns a draft's exits into kernels that walk the bitmap, so that no padding is computed."""

import torch
from torch import fx

from nzpass import ops
from nzpass.graph.builder import Builder
from nzpass.graph.expressions import Expression
from nzpass.graph.sizes import same_shape, same_size, value
from nzpass.graph.values import is_view
from nzpass.ops.predicate import encode
from nzpass.rows.masked import Masked
from nzpass.rows.padded.reductions import Exit

aten = torch.ops.aten


def formulas_of(draft: Masked) -> list[Expression] | None:
    """The formula of each exit, if the draft holds nothing else that runs over all the rows."""
    if draft.other_exits or not draft.exits or any(n < 0 for _, n in draft.sources.values()):
        return None
    # The nodes that compute over the rows. The others are read as they are.
    inside: set[fx.Node] = set()
    rows = set(draft.sources)
    results = {exit.result for exit in draft.exits}
    sized = {new for old, new in draft.new.items() if isinstance(new, fx.Node) and draft.dims(old)}
    for node in draft.added():
        reads_rows = node in sized or not rows.isdisjoint(node.all_input_nodes)
        if reads_rows and node not in results and node not in draft.sources:
            rows.add(node)
            if not is_view(node) or not inside.isdisjoint(node.all_input_nodes):
                inside.add(node)
    formulas = [Expression.formula(exit.values, inside) for exit in draft.exits]
    for exit, formula in zip(draft.exits, formulas, strict=True):
        fake = value(exit.values)
        if fake.dtype == torch.bool or not same_size(fake.shape[0], draft.length):
            return None
        if not inside.isdisjoint(formula.operands):
            return None
    return formulas


def use_bitmap(draft: Masked, formulas: list[Expression]) -> dict[fx.Node, fx.Node]:
    """Replaces each exit's result, and returns what stands for it."""
    replaced: dict[fx.Node, fx.Node] = {}
    for exit, formula in zip(draft.exits, formulas, strict=True):
        build = Builder(exit.result, before=exit.result.next)
        operands = [replaced.get(operand, operand) for operand in formula.operands]
        pairs = [_operand(draft, build, exit, operand) for operand in operands]
        arguments = (
            draft.selection,
            [t for t, _ in pairs],
            [n for _, n in pairs],
            encode(formula.steps),
        )
        if exit.base is None:
            result = build.call(
                ops.REDUCE, *arguments, list(value(exit.values).shape), exit.reduction
            )
            result = build.reshape(result, value(exit.result).shape)
        else:
            result = build.call(ops.MAP, *arguments, replaced.get(exit.base, exit.base), exit.ndim)
        exit.result.replace_all_uses_with(result)
        replaced[exit.result] = result
    return replaced


def _operand(draft: Masked, build: Builder, exit: Exit, operand: fx.Node) -> tuple[fx.Node, int]:
    """A tensor, and how many of its dimensions are under the selection."""
    fake, rank = value(operand), value(exit.values).dim()
    if not isinstance(fake, torch.Tensor):
        return build.full([], operand, torch.int64, exit.values), 0
    if operand in draft.sources and fake.dim() == rank:
        return draft.sources[operand]
    if fake.dim() == rank and not same_size(fake.shape[0], draft.length):
        return build.call(aten.squeeze.dim, operand, 0), 0
    return operand, int(fake.dim() == rank)


def fused_formula(draft: Masked) -> Expression | None:
    """The one exit as a formula that includes the mask's own predicate, if it can be that."""
    if len(draft.exits) != 1 or draft.other_exits or not draft.exits[0].reduction:
        return None
    formula = Expression.formula(
        draft.exits[0].result.all_input_nodes[0],
        {*draft.added(), *draft.predicate.absorbed},
        reshapes=True,
    )
    shape = value(draft.mask).shape
    alike = all(
        isinstance(t, torch.Tensor) and (not t.dim() or same_shape(t.shape, shape))
        for t in map(value, formula.operands)
    )
    whole = same_size(value(draft.exits[0].values).numel(), draft.length)
    return formula if alike and whole and draft.before.issuperset(formula.operands) else None


def use_fused(draft: Masked, formula: Expression) -> dict[fx.Node, fx.Node]:
    """Inductor's own masked reduction takes several times as long as this kernel."""
    (exit,) = draft.exits
    build = Builder(exit.result, before=exit.result.next)
    arguments = (
        formula.operands,
        encode(formula.steps),
        list(value(draft.mask).shape),
        exit.reduction,
    )
    result = build.reshape(build.call(ops.REDUCE_ALL, *arguments), value(exit.result).shape)
    exit.result.replace_all_uses_with(result)
    return {exit.result: result}
