"""Keeps an `if` on the data in the graph, as a `cond`, where the graph may not break."""
