"""Compares generated Python functions with their rewritten forms. Nothing is compiled by torch.

python -m tests.rewritten FIRST LAST
"""

import argparse
import ast
import collections
import contextlib
import itertools
import linecache
import random
import re
import types

import torch

from nzpass._torch.bytecode import has_loop
from nzpass.capture.branches.rewriting import with_choices
from nzpass.capture.loops import driver
from nzpass.capture.syntax.source import Unavailable, source_of

OPERATORS = ["+", "-", "*", "/", "//", "%", "**", "<<", ">>", "&", "|", "^", "@"]
_METHODS = [
    "add",
    "sub",
    "mul",
    "truediv",
    "floordiv",
    "mod",
    "pow",
    "lshift",
    "rshift",
    "and",
    "or",
    "xor",
    "matmul",
]
NAMES = ["a", "b", "c", "shared", "outer", "G"]

# E is an expression, N a variable, L a local one, K a new number, O an operator and B a block.
EXPRESSIONS = [
    *("N", "N", "N", "N", "K", "box.value", "len(items)", "items[-1]", "table[E % 3]"),
    *(
        "(E + E)",
        "(E - E * E)",
        "note(K, E)",
        "note(K, E)",
        "note(K, E, other=E)",
        "note(K, E).item()",
    ),
    *("note(K, E).item()", "(L := E)", "(L := E)", "bump()", "read()", "(E if E else E)"),
    *("(E and E)", "(E or E)", "(not E)", "(E < E)", "(E < E <= E)", "fail(E)", "items.pop()"),
    *("note(K, *[E, E])", "note(K, *items, E)", "note(K, **{'x': E}, y=E)", "(E, E)[E % 2]"),
    *(
        "len(f'{N}{items}{bump()}{note(K, N).item()}')",
        "sum({K: E, K: E}.values())",
        "sum(items[E % 2 : E % 3])",
    ),
    *("sum([note(K, i + N) for i in range(E_ % 3) if note(K, i + N)])", "(lambda v: v + N)(E)"),
    *(
        "sum(note(K, a + N).item() for a in rounds(E_))",
        "len({i: N for i in items})",
        "box.swap(E)",
    ),
    *("sum([(L := L + i) for i in range(2)])", "any(note(K, i) for i in rounds(N))"),
    *("len(box.items + box.reset())", "w.sum().item()", "float(E + note(K, E))"),
]
SIMPLE = [
    *("N = E", "N = E", "N = E", "N O= E", "N O= E", "N, N = E, E", "N = N = E", "L: int = E"),
    *("items.append(E)", "items.append(E)", "items += [E]", "items = [*items[-2:], E]", "E"),
    *(
        "table[E % 3] = E",
        "table[E % 3] O= E",
        "items[E % 2] = E",
        "box.value = E",
        "box.value O= E",
    ),
    *(
        "N = table[E % 3] = E",
        "del L",
        "del items[E % 2]",
        "assert E, E",
        "later.append(lambda: N)",
    ),
    *("later.append(lambda v=E: v + N)", "box.items.append(E)", "L, *items = E, E, E", "return E"),
    *("w += 1", "w @= w % 2", "w %= 5", "w = w + 1", "v = w", "w[0] = 3", "raise ValueError(E)"),
    *("first = items", "items = first", "box.pick(E).value = E", "import math as module"),
]
IN_LOOPS = ["break", "continue"]
COMPOUND = [
    *("if E:B", "if E:B\nelse:B", "if E and not E:B\nelif E or E:B", "if 0 < E < 4:B\nelse:B"),
    *(
        "if E:\n    items.append(E)\nelse:\n    items.append(E)",
        "with guard(E):B",
        "with guard(E) as L:B",
    ),
    *("try:B\nexcept ValueError as error:B", "try:B\nexcept (NameError, IndexError):B\nelse:B"),
    *("try:B\nfinally:B", "def read(v=E):\n    return v + N"),
]
LOOPS = [
    *("for L in range(E % 3):B", "for L in rounds(E):B", "for L in rounds(E):B\nelse:B"),
    *(
        "for L, L in enumerate(items[:2]):B",
        "while fuel() and E:B",
        "while fuel() and (L := E):B\nelse:B",
    ),
    *("for L in rounds(E).tolist():B", "for box.value in zip2(rounds(E), rounds(E)):B"),
]


class Number(int):
    """Each of its operators gives another small number, and each augmented one is logged."""

    log = None

    def item(self):
        return self


def _operator(code, logged):
    def method(self, other):
        if logged:
            Number.log.append((code, int(self), int(other)))
        return Number((int(self) * 3 + int(other) + code) % 7)

    return method


for _code, _name in enumerate(_METHODS):
    if _name != "mod":
        setattr(Number, f"__{_name}__", _operator(_code, False))
        setattr(Number, f"__r{_name}__", _operator(_code + 1, False))
    setattr(Number, f"__i{_name}__", _operator(_code, True))


class Generator:
    def __init__(self, seed):
        self.draw, self.numbers = random.Random(seed), itertools.count()

    def filled(self, template, depth, in_loop=False, walrus=True):
        def part(letter, iterable):
            if letter == "E":
                return self.expression(depth - 1, walrus and not iterable)
            if letter == "B":
                return "".join(f"\n    {line}" for line in self.block(depth - 1, in_loop))
            if letter == "K":
                return f"Number({next(self.numbers) % 7})" if self.draw.random() < 0.3 else "one"
            return self.draw.choice({"N": NAMES, "L": NAMES[:4], "O": OPERATORS}[letter])

        return re.sub(r"\b([ENLKO]|B)(_?)\b", lambda found: part(*found.groups()), template)

    def expression(self, depth, walrus):
        choices = [each for each in EXPRESSIONS if walrus or ":=" not in each]
        return self.filled(
            self.draw.choice(choices if depth > 0 else choices[:7]), depth, walrus=walrus
        )

    def block(self, depth, in_loop):
        lines = []
        for _ in range(self.draw.randint(1, 3)):
            kind = self.draw.random() if depth > 0 else 1
            choices = (
                LOOPS
                if kind < 0.15
                else COMPOUND
                if kind < 0.45
                else SIMPLE + IN_LOOPS * 2 * in_loop
            )
            lines += self.statement(self.draw.choice(choices), depth, in_loop)
        return lines

    def statement(self, template, depth, in_loop):
        head, *rest = template.split("\n")
        nested = depth if "B" in template else self.draw.randint(1, 3)
        parts = [self.filled(head, nested, in_loop or template in LOOPS)]
        return "\n".join(parts + [self.filled(each, nested, in_loop) for each in rest]).split("\n")

    def source(self):
        body = [
            *(self.block(1, False) if self.draw.random() < 0.3 else ()),
            *self.statement(self.draw.choice(LOOPS), 2, False),
            *self.block(1, False),
        ]
        text = "".join(f"        {line}\n" for line in body)
        return f"""
def make(outer):
    def program(a, b, items, box, later, w):
        global G
        nonlocal outer
        c = shared = b
        table, first, v = {{0: a, 1: b, 2: a}}, items, w
        def bump():
            nonlocal shared, outer
            global G
            shared, outer, G = shared + 1, outer + 1, G + 1
            return shared
        def read():
            return shared
{text}        return a, b, c, shared, items, table, w, v
    return program, lambda: outer
"""


class Box:
    def __init__(self, log):
        self.value, self.items, self.log = Number(1), [Number(2)], log

    def swap(self, value):
        old, self.value = self.value, value
        return old

    def reset(self):
        self.items = [*self.items[:2], Number(0)]
        return []

    def pick(self, value):
        self.log.append(("pick", value))
        return self


class Rounds(list):
    def tolist(self):
        return self


def scope_for(log):
    def note(*values, **named):
        log.append((values, named))
        return Number(sum(map(int, (*values, *named.values()))) % 7)

    def fail(value):
        if note(value) % 4 == 0:
            raise ValueError(value)
        return value

    @contextlib.contextmanager
    def guard(value):
        try:
            yield note(value)
        except ValueError:
            if value % 2:
                raise
        finally:
            log.append("exit")

    tank = iter(range(6))
    return {
        "note": note,
        "fail": fail,
        "guard": guard,
        "fuel": lambda: next(tank, None) is not None,
        "rounds": lambda n: Rounds(map(Number, range(int(note(n)) % 3 + 1))),
        "zip2": lambda *parts: map(sum, zip(*parts, strict=False)),
        "Number": Number,
        "one": Number(1),
        "G": Number(4),
    }


def outcome(function):
    try:
        return function()
    except NameError:  # a variable that has become a cell is no longer an unbound local
        return NameError
    except (ArithmeticError, AssertionError, LookupError, TypeError, ValueError) as error:
        return type(error), error.args if type(error) in (AssertionError, ValueError) else ()


def run(module, a, b, rewrite):
    """All that the function has done."""
    Number.log = log = []
    exec(module, scope := scope_for(log))
    program, outer = scope["make"](Number(3))
    items, box, later, w = [Number(a), Number(5)], Box(log), [], torch.tensor([[1, 2], [0, 1]])
    given = {"a": Number(a), "b": Number(b), "items": items, "box": box, "later": later, "w": w}
    code = rewrite(program.__code__, scope | given)
    cells = dict(zip(program.__code__.co_freevars, program.__closure__, strict=True))
    function = types.FunctionType(code, scope, closure=tuple(map(cells.get, code.co_freevars)))
    result = outcome(lambda: function(*given.values()))
    state = result, list(map(outcome, later)), items, box.value, box.items, w, outer(), scope["G"]
    return repr([*state, *log])


def outlined(draw, code, values, lines):
    """A part with a loop of its own may be split in turn."""

    def split_again(constant):
        if not isinstance(constant, types.CodeType):
            return constant
        if constant in driver.varying and has_loop(constant) and draw.random() < 0.5:
            own = sorted({line for *_, line in constant.co_lines() if line})
            return outlined(draw, constant, values, own)
        if constant in driver.drivers:
            return constant.replace(co_consts=tuple(map(split_again, constant.co_consts)))
        return constant

    result = driver.outlined(source_of(code), draw.choice(lines), values)
    return result.replace(co_consts=tuple(map(split_again, result.co_consts)))


def check(seed):
    """Returns the kinds of rewriting that took the function."""
    text, name, draw = Generator(seed).source(), f"<rewritten {seed}>", random.Random(seed)
    linecache.cache[name] = len(text), None, text.splitlines(True), name
    module, nodes = compile(text, name, "exec"), list(ast.walk(ast.parse(text)))
    loops = [n for n in nodes if isinstance(n, (ast.For, ast.While))]
    inside = [line for loop in loops for line in range(loop.lineno, loop.end_lineno + 1)]
    branches = [n.lineno for n in nodes if isinstance(n, (ast.If, ast.IfExp))]
    chosen = draw.sample(branches, min(len(branches), draw.randint(1, 3)))
    remedies = ("own_sizes",) * draw.randint(0, 1)
    rewrites = {
        "loops": lambda code, values: outlined(draw, code, values, inside),
        "branches": lambda code, _: with_choices(source_of(code), chosen, remedies),
    }
    taken = []
    for kind in list(rewrites)[: 1 + bool(chosen)]:
        made = {}

        def rewrite(code, values, kind=kind, made=made):
            return made.get(code) or made.setdefault(code, rewrites[kind](code, values))

        with contextlib.suppress(Unavailable):
            for a, b in ((0, 1), (2, 0), (3, 5), (6, 4)):
                got, wanted = run(module, a, b, rewrite), run(module, a, b, lambda code, _: code)
                assert got == wanted, f"seed {seed}, {kind} {chosen}\n{text}\n{got}\n{wanted}"
            taken.append(kind)
    del linecache.cache[name]
    return taken


def main():
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("first", type=int)
    parser.add_argument("last", type=int, help="the seed after the last")
    given, tally = parser.parse_args(), collections.Counter()
    for seed in range(given.first, given.last):
        try:
            tally.update(check(seed))
        except AssertionError as error:
            tally["differ"] += 1
            print(error, end="\n\n", flush=True)
    print(dict(tally))
    raise SystemExit(bool(tally["differ"]))


if __name__ == "__main__":
    main()
