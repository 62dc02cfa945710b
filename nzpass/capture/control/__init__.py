"""Rewrites the source of a function whose loops or branches depend on the data."""
