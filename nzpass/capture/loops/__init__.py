"""Compiles the body of a loop that Python has to run."""
