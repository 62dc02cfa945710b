"""Remove a count that never leaves the graph, with its symbol and its asserts.

    f(x[mask]).sum()      ->  where(mask, f(x), 0).sum(), or _reduce(scan(mask), f, x)
    y[mask] = f(x[mask])  ->  where(mask, f(x), y), or _map(scan(mask), f, x, y)

`f(x) * mask` would be wrong: an unselected NaN would reach the sum. On a joint graph the backward
is rewritten by the same rules, so none reaches a gradient either.
"""

from typing import TypeVar

import torch
from torch import fx

from nzpass import ops
from nzpass._torch import symbols
from nzpass._torch.fakes import fake_call
from nzpass._torch.nodes import read_scalar
from nzpass.graph.builder import Builder, erase_unused
from nzpass.graph.regions import CountRegion
from nzpass.graph.sizes import find_size, value
from nzpass.graph.values import count_reads, epochs
from nzpass.kernels.choice import back_end_for
from nzpass.ops.checks import NUMBER
from nzpass.passes.context import Context
from nzpass.passes.removal import bitmap, costs
from nzpass.rows.interpreter import NoRule
from nzpass.rows.masked import Masked
from nzpass.rows.numbers import host_scalars
from nzpass.rows.packed.layout import Packed
from nzpass.rows.padded.conditions import write_checks
from nzpass.rows.padded.layout import Padded

aten = torch.ops.aten
Layout = TypeVar("Layout", bound=Padded)

_HOW = {
    "dense": "it runs on every row, and the unselected ones are masked",
    "bitmap": "it runs over the bitmap, and skips the empty words",
}
_ESCAPES = "a tensor of that size leaves the graph"
_MOVES = (ops.COMPRESS, ops.EXPAND, ops.COORDINATES)


def remove_counts(graph: fx.Graph, context: Context) -> None:
    scans = [node for node in graph.nodes if node.target in (ops.SCAN, ops.SCAN_RUNS)]
    counts = {count: scan for scan in scans for count in count_reads(scan)}
    packing = context.options.sync_free and context.compiling
    sums = filter(_summed_mask, graph.nodes) if packing else ()
    # A selection of a selection goes first, and leaves ordinary work on the outer one.
    for count in sorted({*counts, *sums}, reverse=True):
        scan = counts.get(count)
        try:
            reason = _remove(scan, count, context, packing)
        except NoRule as refusal:
            context.kept[count] = refusal.node, refusal.reason
            if refusal.reason != _ESCAPES:  # that a returned selection stays needs no saying
                context.declined(refusal.node, refusal.reason)
            built = not scan or any(user.target in _MOVES for user in scan.users)
            reason = None if built else "only its count is used"
        for site in context.sites_of(scan) if reason and scan else ():
            site.action, site.reason = "removed", str(reason)


def _summed_mask(read: fx.Node) -> fx.Node | None:
    """The mask whose count `read` is, as in `int(mask.sum())`."""
    if read.target is not read_scalar or not symbols.bound_symbols(read):
        return None
    total = read.all_input_nodes[0]
    if total.target is not aten.sum.default or value(total).dtype != torch.int64:
        return None
    summed = total.all_input_nodes[0]
    if summed.target is aten.slice.Tensor and summed.args[1:] == (0, -1):  # see Builder.total
        scan = summed.all_input_nodes[0]
        return scan.all_input_nodes[0] if scan.target is ops.SCAN else None
    return summed if value(summed).dtype == torch.bool else None


def _remove(scan: fx.Node | None, count: fx.Node, context: Context, packing: bool) -> str | None:
    """Says how the count was removed; None if its selection is still built."""
    known = not symbols.is_data_dependent(value(count))
    if known or not symbols.defines_its_value(count):
        earlier = all(find_size(s, count) for s in symbols.symbols_of(value(count)))
        if context.options.sync_free and (known or (packing and earlier)):
            _check_known_count(count)
        elif not known:
            raise NoRule(count, "its count has to equal that of another mask")
        return None
    erase_unused(CountRegion.of(count).tensors)
    region, output = CountRegion.of(count), count.graph.output_node()
    if escaping := [n for n in region.tensors if output in n.users and region.is_sized(value(n))]:
        raise NoRule(escaping[0], _ESCAPES)
    epoch = epochs(count.graph)
    if any(epoch[node] != epoch[scan or count] for node in region.tensors):
        raise NoRule(count, "a mutation may change the mask or the rows while they are in use")
    returned = any(output in node.users for node in (count, *region.numbers))
    if scan:
        try:
            return _spread(region, scan, count, context, returned)
        except NoRule:
            if not packing:
                raise
    mask = scan.args[0] if scan else _summed_mask(count)
    draft = Packed(region, count, value(mask).numel())
    _commit(_written(draft, count, returned), count, {}, returned)
    return "it is packed at its largest size, and its count stays on the device"


def _spread(
    region: CountRegion, scan: fx.Node, count: fx.Node, context: Context, returned: bool
) -> str:
    nested = symbols.is_data_dependent(value(scan.args[0]).numel())
    plain = scan.target is ops.SCAN and (nested or not context.compiling)
    if not plain and not context.compiling:
        raise NoRule(count, "a stored program has no operation that unpacks its runs")

    def drafted(direct: bool) -> Masked:
        draft = Masked(region, scan, direct, shielded=not context.compiling)
        return _written(draft, count, returned)

    back_end = back_end_for(context.options, value(scan).device)
    has_formulas = not (plain or nested) and back_end.lowers(ops.REDUCE)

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


def _written(draft: Layout, count: fx.Node, returned: bool) -> Layout:
    try:
        if not returned:
            write_checks(draft, count)
        for node in draft.region.tensors:
            draft.new[node] = draft.rewritten(node)
        draft.require_independence(count)
    except NoRule:
        draft.discard()
        raise
    return draft


def _commit(
    draft: Padded, count: fx.Node, replaced: dict[fx.Node, fx.Node], returned: bool
) -> None:
    region, graph, added = draft.region, count.graph, draft.added()
    for node in region.tensors:
        if isinstance(value(node), torch.Tensor) and not draft.dims(node):
            new = replaced.get(draft.new[node], draft.new[node])
            moved = host_scalars(node) if value(new).device != value(node).device else []
            node.replace_all_uses_with(new)
            for user in moved:
                user.meta["val"] = fake_call(torch.Tensor.to, value(user), value(new).device)
    old = [*region.tensors, *([] if returned else [*region.asserts, *region.numbers, count])]
    for node in region.numbers if returned else ():
        if any(source in region.tensors for source in node.all_input_nodes):  # read off a tensor
            size = Builder(node).expression(symbols.expression(value(node)))
            Builder(node).replace_by_number(size)
    inputs = [source for node in old for source in node.all_input_nodes]
    if not returned:
        symbols.forget_asserts_on(symbols.shape_env_of(draft.counter), region.symbol)
    for node in sorted(old, reverse=True):
        graph.erase_node(node)
    erase_unused({*added, *inputs}.intersection(graph.nodes))


def _check_known_count(count: fx.Node) -> None:
    """The program has fixed the count, so all that is left of it is to check that."""
    build = Builder(count)
    size = build.expression(symbols.expression(value(count)))
    cause = f"The mask selects {NUMBER} places, which is not the size that they are used with."
    build.check(build.flat(count.all_input_nodes[0]), 0, size, size, cause)
    total = count.all_input_nodes
    build.replace_by_number(size)
    erase_unused(total)
