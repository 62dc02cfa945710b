"""What spelling a site gives."""

from __future__ import annotations

from collections.abc import Sequence
from typing import NamedTuple

from torch import fx

from nzpass.report import Action


class Spelled(NamedTuple):
    first: fx.Node  # the primitive that the site is filed under: its scan, if it has one
    result: fx.Node | Sequence[fx.Node]
    how: str
    action: Action = "lowered"
