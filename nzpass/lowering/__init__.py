"""Registers the primitives with Inductor. Each lowering does what all back ends share."""

from nzpass.lowering import numbers, optional, selections  # noqa: F401
