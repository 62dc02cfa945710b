"""python -m nzpass audit: what has changed in the installed torch, of all that nzpass relies on.

`reviewed.json` describes each patched function as it was in each torch that has been reviewed. The
audit reads names from there and from source text, so it also runs where nzpass cannot be enabled.
"""

import ast
import hashlib
import inspect
import json
import pkgutil
from collections.abc import Iterator
from pathlib import Path
from typing import Any

import torch

from nzpass import _torch
from nzpass._torch import VERSION, reliances

_RECORD = Path(__file__).with_name("reviewed.json")
_GONE = object()


def _find(name: str) -> Any:
    try:
        return pkgutil.resolve_name(name)
    except (ImportError, AttributeError):
        return _GONE


def _described(target: Any) -> dict[str, str]:
    """Leaves out annotations and defaults, which each version of Python prints in its own way."""
    if not inspect.isfunction(target := inspect.unwrap(target)):
        return {"signature": f"a {type(target).__name__}", "source": ""}
    parameters = inspect.signature(target).parameters.values()
    bare = [each.replace(annotation=each.empty, default=each.empty) for each in parameters]
    digest = hashlib.sha256(inspect.getsource(target).encode()).hexdigest()[:12]
    return {"signature": str(inspect.Signature(bare)), "source": digest}


def _changed_targets(reviewed: dict[str, dict[str, str]]) -> Iterator[str]:
    for name, before in reviewed.items():
        if (target := _find(name)) is _GONE:
            yield f"{name} is patched, and is gone"
        elif (now := _described(target))["signature"] != before["signature"]:
            yield f"{name} is patched, and was {before['signature']} but is {now['signature']}"
        elif now["source"] != before["source"]:
            yield f"{name} is patched, and its source has changed"


def _lost_reliances() -> Iterator[str]:
    for place, text, versions in reliances.TABLE:
        if versions and VERSION[1] not in versions:
            continue
        if (owner := _find(place)) is _GONE:
            yield f"{place} is gone, with {text!r}"
        elif inspect.ismodule(owner):
            if text not in inspect.getsource(owner):
                yield f"{place} no longer says {text!r}"
        elif text not in _variables(inspect.unwrap(owner).__code__):
            yield f"{place} no longer has the local variable {text!r}"


def _variables(code: Any) -> set[str]:
    nested = map(_variables, filter(inspect.iscode, code.co_consts))
    return {*code.co_varnames, *code.co_cellvars}.union(*nested)


def _lost_imports() -> Iterator[str]:
    for path in sorted(Path(_torch.__file__).parent.glob("*.py")):
        for node in ast.parse(path.read_text()).body:
            if isinstance(node, ast.ImportFrom) and str(node.module).startswith("torch"):
                for name in (f"{node.module}.{alias.name}" for alias in node.names):
                    if _find(name) is _GONE and _find(":".join(name.rsplit(".", 1))) is _GONE:
                        yield f"{name} is imported by _torch/{path.name}, and is gone"


def _number(version: str) -> tuple[int, ...]:
    return tuple(map(int, version.split(".")))


def reviewed_versions() -> list[str]:
    return sorted(json.loads(_RECORD.read_text()), key=_number)


def audit(since: str | None = None) -> bool:
    """Prints each change since a reviewed torch, and says whether there was none."""
    since = since or [each for each in reviewed_versions() if _number(each) <= VERSION][-1]
    changed = _changed_targets(json.loads(_RECORD.read_text())[since])
    findings = [*changed, *_lost_reliances(), *_lost_imports()]
    print(f"torch {torch.__version__}, against {since}: {len(findings) or 'nothing'} to review")
    for finding in findings:
        print(f"  {finding}")
    return not findings


def _name_of(owner: Any, attribute: str) -> str:
    if inspect.isclass(owner):
        return f"{owner.__module__}:{owner.__qualname__}.{attribute}"
    return f"{getattr(owner, '__name__', owner)}:{attribute}"


def record() -> None:
    """Notes the installed torch as reviewed."""
    from nzpass._torch import patches, patching  # noqa: F401

    targets = (target for row in patching.TABLE if row.is_needed() for target in row.targets)
    owned = ((o, a) for o, a in targets if isinstance(o, (str, type)) or inspect.ismodule(o))
    names = sorted({_name_of(*target) for target in owned})
    found = {name: _find(name) for name in names if name.startswith("torch")}  # and not sympy's
    every = json.loads(_RECORD.read_text())
    every["{}.{}".format(*VERSION)] = {name: _described(each) for name, each in found.items()}
    lines = (
        f'"{version}": {{\n'
        + ",\n".join(f"  {json.dumps(n)}: {json.dumps(d)}" for n, d in every[version].items())
        + "\n}"
        for version in sorted(every, key=_number)
    )
    _RECORD.write_text("{\n" + ",\n".join(lines) + "\n}\n")
