"""The segmented layout: the values of all rounds of a loop at once.

Its rules compute with tensors, fake or real, where those of the other layouts add nodes to a graph.
"""
