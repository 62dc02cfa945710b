"""Keeps our kernels in a loop that Dynamo leaves to Python.

Dynamo cannot resume inside a loop, so after `for c in labels.unique():` it runs the rest of the
function in eager. There, each site is compiled by itself when it is first reached. Nothing depends
on the loop's length, so no count causes a recompile.
"""

import builtins
import dis
import functools
import operator
import types
from collections.abc import Callable
from typing import Any

import torch
from torch import Tensor

from nzpass._torch import bytecode
from nzpass.graph.indices import MASK_DTYPES
from nzpass.report import Location, Site
from nzpass.sites import registry

# Below this many elements, ATen's kernel is done before a compiled call has started.
LEAST_ELEMENTS = 8192

_UNSIZED = {name for op in registry.OPS if not op.sized for name in op.spellings}
_NAMES = {name for op in registry.OPS if not op.writes for name in op.spellings} - {
    *registry.SUBSCRIPTS
}


@functools.lru_cache(maxsize=256)
def has_loop(code: types.CodeType) -> bool:
    jumps = (
        each for each in dis.get_instructions(code) if each.opcode in dis.hasjrel + dis.hasjabs
    )
    return any(each.argval <= each.offset for each in jumps)


def with_compiled_sites(
    code: types.CodeType,
    compile: Callable[[Any], Any],
    fall_back: Callable[[Site], None],
    least: int,
) -> types.CodeType:
    # These run inside the compiled function, where Dynamo would trace them.
    compile, fall_back = torch.compiler.disable(compile), torch.compiler.disable(fall_back)

    def detour(kind: type) -> Any:
        return lambda where: kind(_Site(where, compile, fall_back, least))

    return bytecode.detoured(code, detour(_Subscript), detour(_Owner), _NAMES)


@bytecode.never_compiled
class _Site:
    def __init__(
        self,
        where: Location,
        compile: Callable[[Any], Any],
        fall_back: Callable[[Site], None],
        least: int,
    ) -> None:
        self.where, self.compile, self.fall_back, self.least = where, compile, fall_back, least
        self.compiled: Any = None
        self.reported = False

    def run(self, op: str, size: int, function: Any, args: Any, kwargs: Any) -> Any:
        if self.least and op in _UNSIZED:
            # Without a count, a graph has no second derivative, and overlooks the negative bit.
            tensors = [each for each in (*args, *kwargs.values()) if isinstance(each, Tensor)]
            if any(t.is_neg() or (t.requires_grad and torch.is_grad_enabled()) for t in tensors):
                return function(*args, **kwargs)
        if size >= self.least:
            self.compiled = self.compiled or self.compile(self._at_its_line())
            return self.compiled(function, args, kwargs)
        if not self.reported:
            reason = f"Python runs this line, and ATen is faster below {self.least} elements"
            self.fall_back(Site(self.where.file, self.where.line, op, "fallback", reason))
            self.reported = True
        return function(*args, **kwargs)

    def _at_its_line(self) -> Any:
        """A function with a cache of its own, which reports and tracebacks place at the site."""
        code = _call.__code__.replace(co_filename=self.where.file, co_firstlineno=self.where.line)
        return types.FunctionType(code, {"__name__": "nzpass_site", "__builtins__": builtins})


_of_call = torch.compiler.disable(registry.of_call)
_call = lambda function, args, kwargs: function(*args, **kwargs)  # noqa: E731 (it has to be one line)


@bytecode.never_compiled
class _Subscript:
    def __init__(self, site: _Site) -> None:
        self.site = site

    def __getitem__(self, pair: tuple[Any, Any]) -> Any:
        source, key = pair
        if isinstance(source, Tensor):
            for part in key if type(key) is tuple else (key,):
                if isinstance(part, Tensor) and part.dtype in MASK_DTYPES:
                    return self.site.run("index", part.numel(), operator.getitem, pair, {})
        return source[key]


@bytecode.never_compiled
class _Owner:
    """Stands in for torch or a tensor, of which one of _NAMES is taken next."""

    def __init__(self, site: _Site, owner: Any = None) -> None:
        self.site, self.owner = site, owner

    def __getitem__(self, owner: Any) -> Any:
        return _Owner(self.site, owner) if owner is torch or isinstance(owner, Tensor) else owner

    def __getattr__(self, name: str) -> Any:
        bound = () if self.owner is torch else (self.owner,)
        return functools.partial(
            self.call, name, getattr(type(*bound) if bound else torch, name), *bound
        )

    def call(self, name: str, function: Any, /, *args: Any, **kwargs: Any) -> Any:
        if "out" in kwargs or not args or not _of_call(name, args, kwargs):
            return function(*args, **kwargs)
        return self.site.run(name, args[0].numel(), function, args, kwargs)
