"""What the program asserts of a count, as checks on the count's tensor."""

import sympy
import torch
from torch import fx

from nzpass._torch import symbols
from nzpass.graph.sizes import find_size, value
from nzpass.ops.checks import MOST, NUMBER
from nzpass.rows.padded.layout import Padded

aten = torch.ops.aten


def _require(layout: Padded, least: int, most: int) -> None:
    needed = f"from {least} to {most}" if most < MOST else f"at least {least}"
    cause = f"The mask selects {NUMBER} places, and the code that uses them needs {needed}."
    layout.build.check(
        layout.build.flat(layout.number(layout.region.symbol)), 0, least, most, cause
    )


def require_any(layout: Padded) -> None:
    """Checks that something is selected. A compile has asserted that, but an export has not."""
    if symbols.range_of(symbols.shape_env_of(layout.counter), layout.region.symbol)[0] == 0:
        _require(layout, 1, MOST)


def write_checks(layout: Padded, count: fx.Node) -> None:
    """Adds a check for each condition that is not true of every count."""
    build, symbol, length = (
        layout.at(count),
        layout.region.symbol,
        symbols.expression(layout.length),
    )
    shape_env = symbols.shape_env_of(layout.counter)

    def holds_from(condition: sympy.Basic, *ends: sympy.Expr) -> bool:
        if not isinstance(condition, (sympy.Le, sympy.Lt, sympy.Ge, sympy.Gt)):
            return condition is sympy.true
        slope = (
            sympy.diff(condition.lhs - condition.rhs, symbol)
            if condition.lhs.is_polynomial(symbol) and condition.rhs.is_polynomial(symbol)
            else symbol
        )
        at_ends = (condition.xreplace({symbol: end}) for end in ends)
        return not slope.has(symbol) and all(symbols.is_known(shape_env, c) for c in at_ends)

    least, most = symbols.range_of(shape_env, symbol)
    # Where the mask's length is dynamic, torch bounds its count by MOST - 1.
    bounded = most < MOST - 1 and not symbols.is_known(shape_env, sympy.Le(length, most))
    if least > 0 or bounded:
        _require(layout, least, most if bounded else MOST)

    asserted = [value(node.args[0]) for node in layout.region.asserts]
    conditions = {c.node.expr for c in asserted if isinstance(c, torch.SymBool)}
    for condition in sorted(conditions | symbols.asserts_on(shape_env, symbol), key=str):
        if holds_from(condition, sympy.Integer(least), sympy.Integer(most) if bounded else length):
            continue
        others = symbols.symbols_of(condition) - {symbol}
        if others and not (layout.compares_counts and all(find_size(s, count) for s in others)):
            raise layout.refuse("its count is compared with another")
        shown = condition.xreplace({symbol: sympy.Symbol("count")})
        holds = build.flat(build.cast(layout.number(condition), torch.int64))
        build.check(holds, 0, 1, 1, f"The code that uses this selection needs {shown} to hold.")
