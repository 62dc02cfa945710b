"""Renders the entry functions of kernels from their Jinja templates."""

import functools
from collections.abc import Callable, Mapping
from pathlib import Path
from typing import Any

import jinja2


@functools.cache
def _compiled(path: Path, filters: tuple[str, ...]) -> jinja2.Template:
    """Compiling takes far longer than rendering, so the filters are looked up at each rendering."""

    def deferred(name: str) -> Callable[..., Any]:
        return jinja2.pass_context(lambda context, *args: context["filters"][name](*args))

    environment = jinja2.Environment(trim_blocks=True, keep_trailing_newline=True)
    environment.filters.update({name: deferred(name) for name in filters})
    return environment.from_string(path.read_text())


def render(path: Path, filters: Mapping[str, Callable[..., Any]], /, **values: Any) -> str:
    return _compiled(path, tuple(filters)).render(filters=filters, **values)
