"""The edits that a report may suggest. The tests apply each one, and see its graph break go."""

NAMED_SQUEEZE = "Name the dimension to drop, as in mask.nonzero().squeeze(1)."
ONE_MASK = "Select both with one mask, or state with torch._check that they are equal."
NO_WRITE = "Assign a new tensor, as in `x = x + y` or `x = x.index_add(...)`."
NEW_VARIABLE = "Assign the result to a variable instead."
NOT_IN_PLACE = "Use the method without the underscore, and assign its result."
DETACH = "Detach the input."
TENSOR_NUMBER = "Keep the number in a tensor, whose dtype says how it is computed."
CALL_OUTSIDE = "Call it before the compiled function, and pass its result in."
NO_OUT = "Use its result instead."

ALL = frozenset(hint for name, hint in vars().items() if name.isupper())
