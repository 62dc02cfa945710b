"""The packed layout, and its rules for the ops that depend on the order of the rows."""
