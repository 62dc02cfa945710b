"""Code objects that Python runs in place of a frame."""

import dis
import functools
import inspect
import sys
import types
from collections.abc import Iterator
from typing import Any

from torch._C._dynamo.eval_frame import set_eval_frame as set_frame_compiler
from torch._dynamo import bytecode_transformation as bytecode
from torch._dynamo import eval_frame, resume_execution, utils
from torch._dynamo.guards import GuardManagerWrapper
from torch._dynamo.resume_execution import ContinueExecutionCache
from torch._dynamo.types import (
    ConvertFrameReturn,
    FrameAction,
    FrameExecStrategy,
    GuardedCode,
    wrap_guarded_code,
)
from torch._guards import CompileId

__all__ = ["set_frame_compiler"]

_STARRED = inspect.CO_VARARGS | inspect.CO_VARKEYWORDS

_LOAD_CELL = "LOAD_FAST" if sys.version_info >= (3, 13) else "LOAD_CLOSURE"

CodeMap = utils.ExactWeakKeyDictionary  # by identity, since equal code may be compiled apart
_originals = CodeMap()


def codes_in(code: types.CodeType) -> Iterator[types.CodeType]:
    yield code
    for constant in code.co_consts:
        if isinstance(constant, types.CodeType):
            yield from codes_in(constant)


@functools.lru_cache(maxsize=256)
def has_loop(code: types.CodeType) -> bool:
    every = (each for part in codes_in(code) for each in dis.get_instructions(part))
    return any(i.opcode in (*dis.hasjrel, *dis.hasjabs) and i.argval <= i.offset for i in every)


def copied(code: types.CodeType) -> types.CodeType:
    utils.orig_code_map[result := code.replace()] = code
    return result


def _parameters(code: types.CodeType) -> tuple[str, ...]:
    starred = bin(code.co_flags & _STARRED).count("1")
    return code.co_varnames[: code.co_argcount + code.co_kwonlyargcount + starred]


def positional(code: types.CodeType) -> types.CodeType:
    """A copy of `code` that takes its keywords, its *args and its **kwargs each by position."""
    count = len(_parameters(code))
    return code.replace(co_argcount=count, co_kwonlyargcount=0, co_flags=code.co_flags & ~_STARRED)


def _call(function: Any, *arguments: list[Any]) -> list[Any]:
    loads = [each for argument in arguments for each in argument]
    constant = bytecode.create_load_const(function, checked=False)
    return [constant, *loads, *bytecode.create_call_function(len(arguments), True)]


def _prefix(instructions: list[Any]) -> list[Any]:
    """The instructions that make the frame's cells, and have to come first."""
    start = next((n + 1 for n, each in enumerate(instructions) if each.opname == "RESUME"), 0)
    return instructions[:start]


def _returning(
    code: types.CodeType, prefix: list[Any], target: types.CodeType, through: Any
) -> list[Any]:
    """The instructions that end the frame of `code` with a call of `target`."""
    make, constant = bytecode.create_instruction, bytecode.create_load_const
    cells = [make(_LOAD_CELL, argval=name) for name in target.co_freevars]
    function = _call(
        types.FunctionType,
        [constant(target, checked=False)],
        _call(globals),
        [constant(None)],
        [constant(None)],
        [*cells, make("BUILD_TUPLE", arg=len(cells))],
    )
    # Later cells are those of a comprehension, whose variable may have a parameter's name.
    made = {each.argval for each in prefix} if prefix else code.co_cellvars
    given = [
        [make("LOAD_DEREF" if name in made else "LOAD_FAST", argval=name)]
        for name in _parameters(code)
    ]
    loads = [each for argument in given for each in argument]
    plain = [*function, *loads, *bytecode.create_call_function(len(given), True)]
    body = [*(_call(through, function, *given) if through else plain), make("RETURN_VALUE")]
    for each in body:
        each.positions, each.starts_line = prefix[-1].positions if prefix else None, None
    return body


def calling(code: types.CodeType, target: types.CodeType, through: Any = None) -> types.CodeType:
    """Code with the frame of `code`, which gives all its arguments to `target` by position.

    The two share their globals and cells. With a function `through`, that gets `target` first.
    """

    def transform(instructions: list[Any], options: dict[str, Any]) -> None:
        prefix = _prefix(instructions)
        instructions[:] = [*prefix, *_returning(code, prefix, target, through)]

    result = bytecode.transform_code_object(code, transform)[0]
    utils.orig_code_map[result] = utils.orig_code_map.get(code, code)
    return result


class Restart(BaseException):
    """Ends a frame's compiled code, before that has changed any variable: see `restartable`."""


def _catching(dummy: Any) -> None:
    try:  # noqa: SIM105
        dummy  # noqa: B018  (the frame's code takes its place)
    except Restart:
        pass


def restartable(result: Any, code: types.CodeType, before: Any, again: Any) -> None:
    """If the compiled form of `code` raises Restart, it returns `again(function, *arguments)`.

    That function has the frame's own code. `before` is called first in any case, unless it is None.
    """
    guarded = result.guarded_code

    def transform(instructions: list[Any], options: dict[str, Any]) -> None:
        prefix = _prefix(instructions)
        body = instructions[len(prefix) :]
        start, handler = resume_execution._bytecode_from_template_with_split(_catching, 0)
        for each in (each for each in handler if each.opname == "LOAD_GLOBAL"):
            bytecode.overwrite_instruction(each, [bytecode.create_load_const(Restart, False)])
        first = [*_call(before), bytecode.create_instruction("POP_TOP")] if before else []
        ending = _returning(code, prefix, positional(code), again)
        instructions[:] = [*prefix, *first, *start, *body, *handler, *ending]

    # Dynamo hashes the code that it transforms, and its own constants may be slices or lists.
    boxes = {id(box): (box, each) for each in guarded.code.co_consts for box in [object()]}
    boxed = guarded.code.replace(co_consts=tuple(box for box, _ in boxes.values()))
    new = bytecode.transform_code_object(boxed, transform)[0]
    new = new.replace(co_consts=tuple(boxes.get(id(c), (c, c))[1] for c in new.co_consts))
    replace_code(result, new)


def replace_code(result: Any, new: types.CodeType) -> None:
    """Puts `new` in the place of the code that Dynamo has compiled for a frame."""
    guarded = result.guarded_code
    utils.orig_code_map[new] = utils.orig_code_map[guarded.code]
    # Dynamo drops the compiled graph when its own code object goes.
    _originals[new], guarded.code = guarded.code, new


def always(code: types.CodeType) -> Any:
    """What Dynamo's frame compiler returns to run `code` for every call, with no guard."""
    guards = GuardManagerWrapper()
    guards.diff_guard_root = guards.root
    guards.global_scope, guards.closure_vars = {"G": {}}, {}
    return wrap_guarded_code(GuardedCode(code, guards, CompileId(frame_id=0, frame_compile_id=0)))  # type: ignore[arg-type]


def this_time_in_python() -> Any:
    """What Dynamo's frame compiler returns to be asked again at the next call."""
    return ConvertFrameReturn(apply_to_code=False)


def from_now_in_python() -> Any:
    """What it returns to keep what it has compiled for a frame, and compile only its callees."""
    strategy = FrameExecStrategy(FrameAction.RUN_ONLY, FrameAction.DEFAULT)
    return ConvertFrameReturn(frame_exec_strategy=strategy)


def never_compiled(code: types.CodeType, callees: bool = True) -> types.CodeType:
    """Has Dynamo leave a function to Python. With `callees`, it still compiles what that calls."""
    strategy = FrameExecStrategy(
        FrameAction.SKIP, FrameAction.DEFAULT if callees else FrameAction.SKIP
    )
    eval_frame.set_code_exec_strategy(code, strategy)
    return code


def resumed(code: types.CodeType) -> types.CodeType:
    """The function whose rest `code` is, after a graph break; or else `code` itself."""
    found = ContinueExecutionCache.generated_code_metadata.get(code)
    return found.code if found else code
