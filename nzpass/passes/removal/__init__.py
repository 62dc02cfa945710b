"""Remove a count that never leaves the graph, with its symbol and its asserts.

    f(x[mask]).sum()      ->  where(mask, f(x), 0).sum(), or _reduce(scan(mask), f, x)
    y[mask] = f(x[mask])  ->  where(mask, f(x), y), or _map(scan(mask), f, x, y)

`f(x) * mask` would be wrong: an unselected NaN would reach the sum. On a joint graph the backward
is rewritten by the same rules, so none reaches a gradient either.
"""

import functools

import torch
from torch import fx

from nzpass import ops
from nzpass._torch import symbols
from nzpass.graph.builder import Builder, erase_unused
from nzpass.graph.regions import Region
from nzpass.graph.sizes import value
from nzpass.graph.values import count_reads, epochs
from nzpass.kernels.choice import back_end_for
from nzpass.ops.checks import NUMBER
from nzpass.passes.context import Context
from nzpass.passes.removal import bitmap, costs, rules
from nzpass.passes.removal.conditions import write_checks
from nzpass.passes.removal.draft import Draft
from nzpass.passes.removal.numbers import NoRule

_HOW = {
    "dense": "it runs on every row, and the unselected ones are masked",
    "bitmap": "it runs over the bitmap, and skips the empty words",
}
_ESCAPES = "a tensor of that size leaves the graph"
_MOVES = (ops.COMPRESS, ops.EXPAND, ops.COORDINATES)


def remove_counts(graph: fx.Graph, context: Context) -> None:
    scans = [node for node in graph.nodes if node.target in (ops.SCAN, ops.SCAN_RUNS)]
    # A selection of a selection goes first, and leaves ordinary work on the outer one.
    for scan in reversed(scans):
        for count in count_reads(scan):
            sites = context.sites_of(scan)
            try:
                reason = _remove(scan, count, context)
            except NoRule as refusal:
                context.kept[count] = refusal.node, refusal.reason
                if refusal.reason != _ESCAPES:  # that a returned selection stays needs no saying
                    context.declined(refusal.node, refusal.reason)
                built = any(user.target in _MOVES for user in scan.users)
                reason = None if built else "only its count is used"
            for site in sites if reason else ():
                site.action, site.reason = "removed", str(reason)


def _remove(scan: fx.Node, count: fx.Node, context: Context) -> str | None:
    """Says how the count was removed; None if its selection is still built."""
    if not symbols.is_data_dependent(value(count)):
        if context.options.sync_free:
            _check_known_count(scan, count)
        return None
    if not symbols.defines_its_value(count):
        raise NoRule(count, "its count has to equal that of another mask")
    erase_unused(Region.of(count).tensors)
    region, output = Region.of(count), scan.graph.output_node()
    if escaping := [n for n in region.tensors if output in n.users and region.is_sized(value(n))]:
        raise NoRule(escaping[0], _ESCAPES)
    epoch = epochs(scan.graph)
    if any(epoch[node] != epoch[scan] for node in region.tensors):
        raise NoRule(count, "a mutation may change the mask or the rows while they are in use")
    returned = any(output in node.users for node in (count, *region.numbers))

    nested = symbols.is_data_dependent(value(scan.args[0]).numel())
    plain = scan.target is ops.SCAN and (nested or not context.compiling)
    if not plain and not context.compiling:
        raise NoRule(count, "a stored program has no operation that unpacks its runs")
    drafted = functools.partial(_drafted, region, scan, count, context, returned)
    back_end = back_end_for(context.options, value(scan).device)
    has_formulas = not plain and back_end.formulas

    # The fastest way with no scan at all, if there is one, is weighed as the dense form.
    draft, direct, fused = drafted(plain), plain, None
    if not plain and not returned and draft.needs_no_scan(has_formulas):
        draft.discard()
        draft = drafted(True)
        fused = bitmap.fused_formula(draft) if has_formulas else None
        direct = fused is not None or draft.is_exact()
        draft.discard()
        draft = drafted(False)
    formulas = bitmap.formulas_of(draft) if has_formulas else None
    estimates = costs.estimate(draft, formulas, direct, fused is not None, back_end.tuning.COSTS)
    moved = any(node.target in _MOVES for node in region.tensors)
    choice = estimates.best(context.options.sync_free or not moved)
    if choice == "compress":
        draft.discard()
        raise NoRule(count, f"compress may be faster ({estimates})")

    replaced = bitmap.use_bitmap(draft, formulas or []) if choice == "bitmap" else {}
    if choice == "dense" and direct and not plain:
        draft.discard()
        draft = drafted(True)
        if fused and (formula := bitmap.fused_formula(draft)):
            replaced = bitmap.use_fused(draft, formula)
    _commit(draft, count, replaced, returned)
    return f"{_HOW[choice]} ({estimates})" if moved else "only its count is used"


def _drafted(
    region: Region, scan: fx.Node, count: fx.Node, context: Context, returned: bool, direct: bool
) -> Draft:
    draft = Draft(region, scan, direct, shielded=not context.compiling)
    try:
        if not returned:
            write_checks(draft, count)
        for node in region.tensors:
            draft.new[node] = rules.rewritten(draft, node)
        draft.require_independence(count)
    except NoRule:
        draft.discard()
        raise
    return draft


def _commit(draft: Draft, count: fx.Node, replaced: dict[fx.Node, fx.Node], returned: bool) -> None:
    region, graph, added = draft.region, count.graph, draft.added()
    for node in region.tensors:
        if isinstance(value(node), torch.Tensor) and not draft.dims(node):
            node.replace_all_uses_with(replaced.get(draft.new[node], draft.new[node]))
    old = [*region.tensors, *([] if returned else [*region.asserts, *region.numbers, count])]
    for node in region.numbers if returned else ():
        if any(source in region.tensors for source in node.all_input_nodes):  # read off a tensor
            size = Builder(node).expression(symbols.expression(value(node)))
            Builder(node).replace_by_number(size)
    inputs = [source for node in old for source in node.all_input_nodes]
    if not returned:
        symbols.forget_asserts_on(symbols.shape_env_of(draft.selection), region.symbol)
    for node in sorted(old, reverse=True):
        graph.erase_node(node)
    erase_unused({*added, *inputs}.intersection(graph.nodes))


def _check_known_count(scan: fx.Node, count: fx.Node) -> None:
    """The program has fixed the count, so all that is left of it is to check that."""
    build = Builder(count)
    size = build.expression(symbols.expression(value(count)))
    cause = f"The mask selects {NUMBER} places, which is not the size that they are used with."
    build.check(scan, -1, size, size, cause)
    total = count.all_input_nodes
    build.replace_by_number(size)
    erase_unused(total)
