"""The one place that touches torch's private names, and knows how its versions differ."""

import importlib
import pkgutil
import warnings

import torch

from nzpass.errors import UnsupportedError

VERSION = tuple(int(part) for part in str(torch.__version__).split(".")[:2])
_OLDEST, NEWEST = (2, 11), (2, 14)
_TESTED = "nzpass works with torch {}.{} to {}.{}".format(*_OLDEST, *NEWEST)


def _refusal(cause: object) -> UnsupportedError:
    return UnsupportedError(
        f"{_TESTED}, and does not recognise the internals of torch {torch.__version__}: {cause}.",
        fix="Install one of those versions, or a newer nzpass.",
    )


def _require_known_torch() -> None:
    if VERSION < _OLDEST:
        raise _refusal("it is too old")
    try:
        for module in pkgutil.iter_modules(__path__):
            importlib.import_module(f"{__name__}.{module.name}")
        from nzpass._torch.patching import TABLE

        for owner, name in (target for row in TABLE for target in row.targets):
            if not isinstance(owner, str):
                getattr(owner, name)
    except (ImportError, AttributeError) as error:
        raise _refusal(error) from None
    if VERSION > NEWEST:
        warnings.warn(f"{_TESTED}, and has not been tested with {torch.__version__}.", stacklevel=2)


_require_known_torch()
