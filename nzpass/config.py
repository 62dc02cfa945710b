"""nzpass's options, and their separation from Inductor's."""

import difflib
from collections.abc import Collection, Iterable, Mapping
from dataclasses import dataclass, fields
from typing import Any

from nzpass.errors import OptionError, UnsupportedError
from nzpass.report import Site

_CHOICES: dict[str, tuple[object, ...]] = {
    "sharding": ("auto", "replicate", "forbid"),
    "strict": (False, True),
    "sync_free": (False, True),
    "regions": (False, True),
    "assume_finite": (False, True),
}

USE_AUTO = 'Use kernels="auto" to choose by device.'
SYNC_FREE_FIX = (
    "Give the selection a fixed size with torch.nonzero_static, or end it in a reduction or a "
    'write through its mask. Without the option "sync_free", the host reads the count.'
)


@dataclass(frozen=True)
class Options:
    kernels: str = "auto"
    sharding: str = "auto"
    strict: bool = False
    disable: tuple[str, ...] = ()
    sync_free: bool = False
    budget: float | None = None
    regions: bool = False
    assume_finite: bool = False

    def permit(self, site: Site) -> None:
        """Raises if `site` falls back and these options forbid that."""
        if site.action == "fallback" and (self.strict or self.sync_free):
            fix = 'Remove the option "strict" to leave this operation to stock PyTorch.'
            cause = f"nzpass cannot lower {site.op}: {site.reason}."
            raise UnsupportedError(cause, site, SYNC_FREE_FIX if self.sync_free else fix)


def unknown(what: str, given: object, valid: Iterable[object]) -> OptionError:
    """The error for a name or value that is not among `valid`, with the nearest one that is."""
    by_text = {str(choice): choice for choice in valid}
    (nearest,) = difflib.get_close_matches(str(given), by_text, n=1, cutoff=0)
    return OptionError(f"{given!r} is not {what}. Did you mean {by_text[nearest]!r}?")


def split_options(
    given: Mapping[str, Any],
    pass_names: Collection[str],
    kernel_names: Collection[str],
    inductor_names: Collection[str],
) -> tuple[Options, dict[str, Any]]:
    """Checks the user's options, and returns nzpass's and Inductor's."""
    own_names = [option.name for option in fields(Options)]
    own, inductor = {}, {}
    for key, value in given.items():
        name = str(key).replace("-", "_")
        if name in own_names:
            own[name] = value
        elif name in inductor_names:
            inductor[name] = value
        else:
            raise unknown("an option of nzpass or Inductor", key, [*own_names, *inductor_names])

    for name, choices in (_CHOICES | {"kernels": ("auto", *kernel_names)}).items():
        if name in own and own[name] not in choices:
            raise unknown(f"a value of the option {name!r}", own[name], choices)

    budget = own.get("budget")
    if budget is not None and not (type(budget) in (int, float) and budget > 0):
        raise OptionError(
            f"The option 'budget' takes a positive number of seconds, not {budget!r}."
        )

    disable = own.get("disable", ())
    if not isinstance(disable, (list, tuple, set, frozenset)):
        raise OptionError(f"The option 'disable' takes a list of pass names, not {disable!r}.")
    for name in disable:
        if name not in pass_names:
            raise unknown("the name of a pass", name, pass_names)
    own["disable"] = tuple(sorted(set(disable)))
    return Options(**own), inductor
