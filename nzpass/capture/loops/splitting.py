"""Decides whether a frame whose graph breaks is outlined."""

import inspect
import types
from collections.abc import Mapping

from nzpass._torch import bytecode
from nzpass.capture.loops import driver, outlining
from nzpass.capture.loops.analysis import may_select
from nzpass.capture.loops.candidates import Candidates
from nzpass.capture.syntax.source import Unavailable, functions_of, source_of


def is_selecting_generator(code: types.CodeType) -> bool:
    found = (
        function
        for function, _ in functions_of(code.co_filename)
        if getattr(function, "name", "") == code.co_name
    )
    return bool(code.co_flags & inspect.CO_GENERATOR) and any(map(may_select, found))


def split(
    code: types.CodeType,
    line: int,
    values: Mapping[str, object],
    on_data: bool,
    at_calls: bool,
    tell: driver.Tell,
    candidates: Candidates,
) -> types.CodeType | None:
    """The code that replaces a function whose graph breaks at `line`, if a loop suffers from that.

    `on_data` says that the trace has met something that depends on the data. With `at_calls` it is
    outlined without a loop too, and Python makes the calls on that line.
    """
    if not (at_calls or bytecode.has_loop(code)):
        return None
    if bytecode.resumed(code) is not code:
        raise Unavailable("its graph has already broken before")
    source = source_of(code)
    whole = candidates.kept_whole(source)
    around = outlining.loops_at(source.function, line)
    later = [
        loop
        for statement in source.function.body
        for loop in outlining.loops_after(statement, line)
    ]
    at_calls = at_calls and not around and bool(outlining.calls_at(source.function, line))
    if at_calls or ((around or later) and on_data) or any(map(may_select, (*around, *later))):
        return driver.outlined(source, line, values, at_calls, tell, whole)
    return None
