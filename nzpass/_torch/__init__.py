"""The one place that touches torch's private names, and knows how its versions differ."""

import importlib
import warnings

import torch

from nzpass.errors import UnsupportedError

_OLDEST, _NEWEST = (2, 11), (2, 14)
_TESTED = "nzpass works with torch {}.{} to {}.{}".format(*_OLDEST, *_NEWEST)
_MODULES = (
    *("graphs", "shapes", "dynamo", "bytecode", "autograd", "inductor", "overlaps", "ir"),
    *("failures", "cpp_calls", "triton_calls"),
)


def _refusal(cause: object) -> UnsupportedError:
    return UnsupportedError(
        f"{_TESTED}, and does not recognise the internals of torch {torch.__version__}: {cause}.",
        fix="Install one of those versions, or a newer nzpass.",
    )


def _require_known_torch() -> None:
    version = tuple(int(part) for part in str(torch.__version__).split(".")[:2])
    if version < _OLDEST:
        raise _refusal("it is too old")
    try:
        for name in _MODULES:
            for owner, *attributes in getattr(
                importlib.import_module(f"{__name__}.{name}"), "HOOKED", ()
            ):
                for attribute in attributes:
                    getattr(owner, attribute)
    except (ImportError, AttributeError) as error:
        raise _refusal(error) from None
    if version > _NEWEST:
        warnings.warn(f"{_TESTED}, and has not been tested with {torch.__version__}.", stacklevel=2)


_require_known_torch()
