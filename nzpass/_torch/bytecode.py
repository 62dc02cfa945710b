"""Routes some operations of a code object through objects of ours, for frames that Python runs."""

import copy
import types
from collections.abc import Callable, Collection
from typing import Any

from torch._dynamo import bytecode_transformation as bytecode
from torch._dynamo import eval_frame, utils
from torch._dynamo.guards import GuardManagerWrapper
from torch._dynamo.types import GuardedCode, wrap_guarded_code
from torch._guards import CompileId

from nzpass.report import Location

Detour = Callable[[Location], Any]  # makes an object, of which only __getitem__ is used


def detoured(
    code: types.CodeType, subscript: Detour, owner: Detour, names: Collection[str]
) -> types.CodeType:
    """`a[key]` becomes `subscript(line)[a, key]`, and `a.name` becomes `owner(line)[a].name`."""
    read = bytecode.create_binary_subscr()

    def through(detour: Any) -> list[Any]:
        load = bytecode.create_load_const(detour, checked=False)
        return [load, *bytecode.create_swap(2), bytecode.create_binary_subscr()]

    def transform(instructions: list[Any], _: Any) -> None:
        changed: list[Any] = []
        line = code.co_firstlineno
        for each in instructions:
            line = getattr(each.positions, "lineno", None) or each.starts_line or line
            where = Location(code.co_filename, line)
            if each.opname == read.opname and (read.arg is None or each.arg == read.arg):
                new = [
                    bytecode.create_instruction("BUILD_TUPLE", arg=2),
                    *through(subscript(where)),
                ]
            elif each.opname in ("LOAD_ATTR", "LOAD_METHOD") and each.argval in names:
                new = [*through(owner(where)), copy.copy(each)]
            else:
                new = [each]
            changed += new if new[0] is each else bytecode.overwrite_instruction(each, new)
        instructions[:] = changed

    result = bytecode.transform_code_object(code, transform)[0]
    utils.orig_code_map[result] = utils.orig_code_map.get(code, code)
    return result


def always(code: types.CodeType) -> Any:
    """What Dynamo's frame compiler returns to run `code` for every call, with no guard."""
    guards = GuardManagerWrapper()
    guards.diff_guard_root = guards.root
    guards.global_scope, guards.closure_vars = {"G": {}}, {}
    return wrap_guarded_code(GuardedCode(code, guards, CompileId(frame_id=0, frame_compile_id=0)))  # type: ignore[arg-type]


def never_compiled(cls: type) -> type:
    """Has Dynamo leave the methods of a class to Python, and still compile what they call."""
    for method in vars(cls).values():
        if isinstance(method, types.FunctionType):
            eval_frame.skip_code(method.__code__)
    return cls
