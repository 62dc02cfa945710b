"""Compiles an outlined function to the code that Python runs.

A part becomes a nested function. It shares with the driver, as closure cells, only the variables
that are read later, so that the rest need not be stored. Cells keep the meaning of a variable that
is unbound, or that a closure of the user's has captured.
"""

import ast
import copy
import functools
import traceback
import types
from collections.abc import Callable, Mapping, Sequence
from typing import Any

from nzpass._torch import bytecode
from nzpass.capture.loops.containers import path
from nzpass.capture.loops.indices import AS_NUMBER, as_number
from nzpass.capture.loops.outlining import Deferred, Outliner, Part, Rounds
from nzpass.capture.syntax import dataflow
from nzpass.capture.syntax.dataflow import Names
from nzpass.capture.syntax.source import PREFIX, Source, fresh_name, register_copy, statements
from nzpass.runtime.accounts import LoopAccount

_SWITCH = f"{PREFIX}switch"
_MODES = {f"torch.{name}" for name in ("no_grad", "enable_grad", "inference_mode", "autocast")}

Tell = Callable[[int], None]  # is given the line of code that runs as written from now on

drivers = bytecode.CodeMap()
varying = bytecode.CodeMap()  # for each part, the variables that change from round to round
guarded = bytecode.CodeMap()  # the parts that are inside a `try` or a `with` of the program's


def is_driving() -> bool:
    """Whether the frame that is being compiled was called, directly or not, by a driver."""
    return any(frame.f_code in drivers for frame, _ in traceback.walk_stack(None))


def positional_copy(code: types.CodeType) -> types.CodeType:
    """A copy that takes all its arguments by position. That of a part is a part too."""
    register_copy(code, own := bytecode.positional(code))
    for known in (each for each in (varying, guarded) if code in each):
        known[own] = known[code]
    return own


def accounted(code: types.CodeType, line: int, tell: Tell) -> types.CodeType:
    """Code to run in place of a function that Python runs, and whose loop cannot be outlined."""
    drivers[own := bytecode.never_compiled(bytecode.positional(code))] = True
    account = LoopAccount(False, functools.partial(tell, line))
    return bytecode.calling(code, own, functools.partial(account.call))


def outlined(
    source: Source,
    line: int,
    values: Mapping[str, Any],
    at_calls: bool = False,
    tell: Tell = lambda line: None,
    spans: Sequence[list[ast.stmt]] = (),
) -> types.CodeType:
    """Code to run in place of a function whose graph breaks at `line`. `spans` are not split."""
    variables, function = source.variables, source.function
    globals = _without_declarations(function)
    shared = dataflow.captured(function) | Names(source.code.co_freevars)
    outer = dataflow.writes(*function.body) & {*globals, *source.code.co_freevars}
    outliner, plain = (
        Outliner(function, line, values, outer, at_calls, spans),
        copy.deepcopy(function.body),
    )
    whole = Rounds.of(outliner.block(function.body), function)
    whole.plain = plain

    parameters = sorted(dataflow.parameters(function), key=source.code.co_varnames.index)
    variables |= {name for name in dataflow.writes(whole) if name.startswith(PREFIX)}
    assembler = _Assembler(whole, Names(variables), shared, globals, tell)
    (driver,) = statements(f"def driver({', '.join(parameters)}): pass", function)
    # An annotation makes a variable the driver's own, even if only parts assign it.
    own = sorted(variables - {*parameters, *source.code.co_freevars})
    declared = "".join(f"{name}: None\n" for name in own if name.isidentifier())
    declared += f"{AS_NUMBER} = {AS_NUMBER!r}"
    body = assembler.block([whole], Names(parameters))
    driver.body = [
        *assembler.declarations(source.code.co_freevars, function),
        *statements(declared, function),
        *body,
    ]
    code = _finished(source.compiled(driver), source, assembler, outliner.containers.varying, True)
    return bytecode.calling(source.code, code)


def _finished(
    code: types.CodeType, source: Source, assembler: "_Assembler", changing: Names, drives: bool
) -> types.CodeType:
    """Puts in the constants that have no literal, and tells Dynamo what to leave to Python."""
    if mark := next((name for name in code.co_varnames if name in assembler.parts), None):
        source.register(code := source.named(code), assembler.parts[mark])
        guarded[code] = mark in assembler.guarded or guarded.get(source.code)
        varying[code] = changing | varying.get(source.code, dataflow.NONE)
        return code
    if not drives:
        return code

    def constant(value: Any) -> Any:
        if isinstance(value, types.CodeType):
            repeats = value.co_name in ("<listcomp>", "<setcomp>", "<dictcomp>", "<genexpr>")
            return _finished(value, source, assembler, changing, repeats)
        return assembler.constants.get(value, value) if isinstance(value, str) else value

    code = code.replace(co_consts=tuple(map(constant, code.co_consts)))
    code = source.named(code) if code.co_name.startswith(PREFIX) else code
    drivers[code] = True
    return bytecode.never_compiled(code)


def _without_declarations(function: ast.FunctionDef) -> list[str]:
    """Takes out annotations, and what each generated function declares again. Gives the globals."""
    nodes = [node for node in dataflow.own_nodes(*function.body) if isinstance(node, ast.stmt)]

    def plain(node: ast.stmt) -> ast.stmt:
        if isinstance(node, ast.AnnAssign) and node.value:
            return ast.copy_location(ast.Assign([node.target], node.value), node)
        dropped = isinstance(node, (ast.Global, ast.Nonlocal, ast.AnnAssign))
        return ast.copy_location(ast.Pass(), node) if dropped else node

    for block in (function.body, *(block for node in nodes for block in dataflow.blocks_of(node))):
        block[:] = map(plain, block)
    return [name for node in nodes if isinstance(node, ast.Global) for name in node.names]


def _may_catch(statement: ast.stmt) -> bool:
    managers = (item.context_expr for item in getattr(statement, "items", ()))
    own = any(path(getattr(each, "func", each)) not in _MODES for each in managers)
    return own or bool(getattr(statement, "handlers", ()))


class _Assembler(ast.NodeTransformer):
    """Writes the nodes of `outlining` as Python."""

    def __init__(
        self, whole: Rounds, variables: Names, shared: Names, globals: list[str], tell: Tell
    ) -> None:
        self.tell = tell
        self.variables, self.shared, self.globals = variables, shared, globals
        self.after = dataflow.Liveness([whole], shared).after
        self.unsure = shared | dataflow.deleted(whole)  # these may lose their values
        self.guarded, self._handlers = set[str](), 0
        self.parts: dict[str, Any] = {}  # by the name of an unused parameter, which marks its code
        self.constants: dict[str, Any] = {
            _SWITCH: bytecode.set_frame_compiler,
            AS_NUMBER: as_number,
        }

    def declarations(self, cells: Any, place: ast.AST) -> list[ast.stmt]:
        kinds = {"nonlocal": sorted(cells), "global": self.globals}
        return statements(
            "\n".join(f"{k} {', '.join(names)}" for k, names in kinds.items() if names), place
        )

    def block(self, body: list[Any], bound: Names) -> list[ast.stmt]:
        """`bound` has the variables that are sure to have a value."""
        result: list[ast.stmt] = []
        for node in body:
            later = bound | (
                dataflow.all_bound(node.body) if isinstance(node, Part) else dataflow.binds(node)
            )
            if type(node) in (Part, Rounds):
                result += (self._part if type(node) is Part else self._rounds)(
                    node, bound - self.unsure
                )
            else:
                catches = _may_catch(node)
                self._handlers += catches
                for block in dataflow.blocks_of(node):
                    in_loop = isinstance(node, ast.For) and block is node.body
                    block[:] = self.block(
                        block, bound | dataflow.writes(node.target) if in_loop else bound
                    )
                self._handlers -= catches
                result.append(self.visit(node))
            bound = later
        return result

    def _mark(self) -> str:
        mark = fresh_name()
        if self._handlers:
            self.guarded.add(mark)
        return mark

    def _part(self, node: Part, bound: Names) -> list[ast.stmt]:
        needed, later = dataflow.Liveness(node.body).before, self.after[node]
        written = dataflow.writes(node) & self.variables
        given = ", ".join(sorted((written & needed & bound) - later))
        cells = (written & (later | needed)).difference(given.split(", "))
        mark = self._mark()
        parameters = ", ".join(filter(None, [given, "*", f"{mark}=None"]))
        function, call = statements(
            f"def {PREFIX}run({parameters}): pass\n{PREFIX}run({given})", node
        )
        function.body = [*self.declarations(cells, node), *node.body]
        self.parts[mark] = function
        return [function, call]

    def visit_Deferred(self, node: Deferred) -> ast.expr:
        arguments, mark = list(map(self.visit, node.arguments)), self._mark()
        parameters = ", ".join([*node.parameters, "*", f"{mark}=None"])
        call = statements(f"(lambda {parameters}: None)()", node)[0].value
        call.func.body, call.args, self.parts[mark] = node.value, arguments, call.func
        return call

    def _rounds(self, node: Rounds, bound: Names) -> list[ast.stmt]:
        name, loop = fresh_name(), node.body[0]
        self.constants[name] = LoopAccount(
            isinstance(loop, dataflow.LOOPS), functools.partial(self.tell, node.lineno)
        )
        inputs = ", ".join(sorted(dataflow.Liveness(node.plain).before & bound))
        text = f"""
{name} = {name!r}
{_SWITCH} = {_SWITCH!r}
{name}_compiler = {_SWITCH}(None)
try:
    {name}_run = {name}.start({name}_compiler, {inputs})
    if {name}_run is None: pass
    else:
        {_SWITCH}({name}_compiler)
        try: pass
        finally: {name}_run.stop()
finally: {_SWITCH}({name}_compiler)
"""
        written = statements(text, node)
        choice = written[-1].body[-1]
        choice.body, choice.orelse[-1].body = node.plain, self.block(node.body, bound)
        if isinstance(loop, dataflow.LOOPS):
            turn = f"if {name}_run.on_trial: {_SWITCH}({name}_run.turn())"
            loop.body[:0] = statements(turn, loop)
        return written
