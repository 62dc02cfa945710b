"""Reads a function's source, and compiles a changed tree in its place."""
