"""How ATen ops treat the rows of a tensor, and the row layouts that rewrite graphs with that.

`table` has a rule for each overload, `interpreter` walks a graph with those rules, and each other
module is a row layout: one way of holding the rows that a selection keeps.
"""
